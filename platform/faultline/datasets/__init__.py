"""Data sets: directory layouts, manifests, path patterns and validation."""
