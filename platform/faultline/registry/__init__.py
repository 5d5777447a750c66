"""Tracking, versions and aliases. Only this package imports MLflow."""

import os

from faultline.telemetry import disable_telemetry

disable_telemetry("mlflow")

os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
