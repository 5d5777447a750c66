"""The training pipeline: scan, plan, extract features, fit and register."""
