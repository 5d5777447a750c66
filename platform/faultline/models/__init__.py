"""The backbone, the views (MVPI), and the two methods with their training loops."""
