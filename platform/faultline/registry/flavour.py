"""The MLflow pyfunc flavour. Every registered MLmodel names this module as its loader."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import faultline
from faultline import filesystem
from faultline.inspection.inspector import Inspector, load
from faultline.inspection.serialization import MODEL_FILES


class _Predictor:
    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector

    def predict(self, model_input: Any, params: object = None) -> Any:
        """A DataFrame with a row for each image.

        The input is one image or a list of them (paths, bytes, PIL images or arrays), or a
        DataFrame whose `image` column, or only column, holds them.
        """
        import pandas  # MLflow's own dependency

        if isinstance(model_input, pandas.DataFrame):
            model_input = model_input["image"] if "image" in model_input else model_input.iloc[:, 0]
        is_batch = isinstance(model_input, list | tuple | pandas.Series) or (
            isinstance(model_input, np.ndarray) and model_input.ndim in (1, 4)
        )
        inspections = self._inspector.inspect_many(model_input if is_batch else [model_input])
        return pandas.DataFrame([inspection.to_dict() for inspection in inspections])


def _load_pyfunc(data_path: str) -> _Predictor:
    return _Predictor(load(data_path))


def save_pyfunc_model(model_directory: str, destination: Path) -> None:
    """Writes an MLflow model that holds the files of `model_directory` as data, and no code."""
    import mlflow.pyfunc

    requirements = [f"faultline=={faultline.__version__}", f"mlflow=={mlflow.__version__}"]
    with tempfile.TemporaryDirectory() as scratch:
        for name in MODEL_FILES:
            data = filesystem.read_bytes(f"{model_directory}/{name}")
            filesystem.write_bytes(f"{scratch}/inspector/{name}", data, durable=False)
        mlflow.pyfunc.save_model(
            str(destination),
            loader_module=__name__,
            data_path=f"{scratch}/inspector",
            pip_requirements=requirements,
        )
