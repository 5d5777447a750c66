"""Faultline trains on good images of a product, and classifies new ones: pass, review or reject."""

import importlib
from typing import TYPE_CHECKING, Any

from faultline.errors import FaultlineError

__version__ = "0.1.0"
__all__ = ["FaultlineError", "Inspection", "Inspector", "Recipe", "Runtime", "fit", "load"]

if TYPE_CHECKING:
    from faultline.inspection.fit import fit
    from faultline.inspection.inspector import Inspector, load
    from faultline.inspection.result import Inspection
    from faultline.models.runtime import Runtime
    from faultline.recipe import Recipe

_LAZY_IMPORTS = {
    "fit": "inspection.fit",
    "load": "inspection.inspector",
    "Inspection": "inspection.result",
    "Inspector": "inspection.inspector",
    "Recipe": "recipe",
    "Runtime": "models.runtime",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `faultline --help` does not import numpy."""
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'faultline' has no attribute {name!r}")
    return getattr(importlib.import_module(f"faultline.{_LAZY_IMPORTS[name]}"), name)
