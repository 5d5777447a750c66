"""Queries over results, drift by camera, and HTML and CSV reports."""
