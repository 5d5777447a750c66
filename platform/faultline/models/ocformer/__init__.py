"""The OCFormer method: one-class classification of the whole image."""
