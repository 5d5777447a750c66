"""Stores a network as an ONNX file, and runs it in ONNX Runtime.

A file is named `<graph name>-<SHA-256>.onnx`. The graph name is a hash of the network's structure
and weights, so the files of all exported directories can share one index.
"""

from collections.abc import Callable
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from faultline import filesystem
from faultline.errors import ModelError
from faultline.hashing import compute_sha256
from faultline.telemetry import disable_telemetry

ONNX_OPSET = 20
GRAPH_DIRECTORY = "graphs"  # within an exported model directory
_exported_graph_uris: dict[str, str] = {}  # by graph name


class OnnxGraph:
    def __init__(self, name: str, find_file: Callable[[], str], thread_count: int) -> None:
        self.name, self._find_file, self._thread_count = name, find_file, thread_count

    def __call__(self, batch: NDArray[Any]) -> NDArray[Any]:
        input_name = self.session.get_inputs()[0].name
        return np.concatenate(
            [self.session.run(None, {input_name: item[None]})[0] for item in batch]
        )

    @cached_property
    def session(self) -> Any:
        return create_session(self.read_bytes(), self._thread_count)

    def read_bytes(self) -> bytes:
        data = filesystem.read_bytes(uri := self._find_file())
        if PurePath(uri).stem != f"{self.name}-{compute_sha256(data)}":
            raise ModelError(
                f"{filesystem.redact_credentials(uri)} is corrupt: its SHA-256 differs from "
                "the one in its name. Delete it, and export the model again."
            )
        return data


def create_session(model: bytes | str, thread_count: int = 0) -> Any:
    """Returns a CPU session for a serialized model or a path. `thread_count=0` uses every core."""
    disable_telemetry("onnxruntime")
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # if the host program initialised it first
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    # An idle session's threads would spin on the cores that the next session needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def write_graph_file(directory: str, name: str, data: bytes) -> str:
    """Returns the file's URI."""
    uri = f"{directory}/{name}-{compute_sha256(data)}.onnx"
    filesystem.write_bytes(uri, data)
    return uri


def register_exported_graphs(model_directory: str) -> None:
    """Makes the graphs of `model_directory` available to `find_exported_graph`."""
    files = filesystem.walk_files(f"{model_directory}/{GRAPH_DIRECTORY}")
    for file in sorted(files, key=lambda file: file.modified):
        if file.uri.endswith(".onnx"):
            _exported_graph_uris[PurePath(file.uri).stem.partition("-")[0]] = file.uri


def find_exported_graph(name: str) -> str | None:
    uri = _exported_graph_uris.get(name)
    return uri if uri and filesystem.stat_file(uri) else None
