"""Inspection beside the camera, without Ray, MLflow or torch: a hot folder and result sinks."""
