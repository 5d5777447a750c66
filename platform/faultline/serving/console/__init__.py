"""The review console: its routes, templates and scripts."""
