"""From an image to a verdict: the inspector, its thresholds and its serialization."""
