"""Disables the telemetry of our dependencies, each just before its first use."""

import os
import sys
from typing import Literal

Library = Literal["huggingface_hub", "mlflow", "onnxruntime", "openvino", "ray"]

_OPT_OUT_VARIABLES: dict[Library, dict[str, str]] = {
    "huggingface_hub": {"HF_HUB_DISABLE_TELEMETRY": "1"},
    "mlflow": {"MLFLOW_DISABLE_TELEMETRY": "true"},
    "onnxruntime": {"ORT_DISABLE_TELEMETRY": "1"},
    "openvino": {"OPENVINO_TELEMETRY_OPTOUT": "1"},
    "ray": {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"},
}
NO_TELEMETRY = {
    name: value for variables in _OPT_OUT_VARIABLES.values() for name, value in variables.items()
}


def disable_telemetry(library: Library | None = None) -> None:
    """Sets the opt-out variables of `library`, or of all. Call it before importing the library."""
    os.environ.update(_OPT_OUT_VARIABLES[library] if library else NO_TELEMETRY)
    # huggingface_hub reads its variable on import, and the host program may have imported it.
    hub_constants = sys.modules.get("huggingface_hub.constants")
    if hub_constants and library in (None, "huggingface_hub"):
        vars(hub_constants)["HF_HUB_DISABLE_TELEMETRY"] = True
