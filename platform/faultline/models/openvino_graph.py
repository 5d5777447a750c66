"""Runs a network in OpenVINO. Converted graphs are cached on disk, so a warm start needs no torch.

A conversion takes seconds. So a head's weights are inputs of its cached graph, and all heads of one
structure share it.
"""

import tempfile
import threading
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from faultline import filesystem
from faultline.hashing import hash_values
from faultline.locks import acquire_lock
from faultline.telemetry import disable_telemetry


class OpenVinoGraph:
    def __init__(self, model: Any, thread_count: int, float32: bool) -> None:
        core = _get_core()
        options: dict[str, Any] = {"INFERENCE_NUM_THREADS": thread_count}
        if thread_count:  # actors would all pin to the same first cores
            options["ENABLE_CPU_PINNING"] = False
        if float32 or "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            options["INFERENCE_PRECISION_HINT"] = "f32"
        self._request = core.compile_model(model, "CPU", options).create_infer_request()
        self._output_shape = tuple(self._request.get_output_tensor().shape)[1:]
        self._lock = threading.Lock()  # a request serves one thread at a time

    def __call__(self, batch: NDArray[Any]) -> NDArray[Any]:
        outputs = np.empty((len(batch), *self._output_shape), np.float32)
        with self._lock:
            for index, item in enumerate(batch):
                self._request.get_input_tensor().data[0] = item
                self._request.infer(share_outputs=True)
                outputs[index] = self._request.get_output_tensor().data[0]
        return outputs


def load_openvino_model(
    key: object,
    build: Callable[[], Any],
    example: NDArray[Any],
    weights: Mapping[str, NDArray[Any]],
) -> Any:
    """Takes the arguments of `compile_graph`."""
    disable_telemetry("openvino")
    import openvino
    import openvino.opset13

    weights = {name: value for name, value in sorted(weights.items()) if value.size}
    row_shapes = {name: value.shape[1:] for name, value in weights.items()}
    name = hash_values(key, example.shape, row_shapes, openvino.__version__)
    path = filesystem.get_node_cache_directory() / "graphs" / name
    with acquire_lock(f"{path}.lock"):  # one actor converts while the others on its node wait
        if not (model := _read_model(path)):
            from faultline.models.torch_export import convert_to_openvino

            _write_model(path, convert_to_openvino(build, example, list(weights)))
            model = _read_model(path)
    for parameter, value in zip(model.get_parameters()[1:], weights.values(), strict=True):
        constant = openvino.opset13.constant(value.astype(np.float32))
        parameter.output(0).replace(constant.output(0))
        model.remove_parameter(parameter)
    model.validate_nodes_and_infer_types()
    return model


@cache
def _get_core() -> Any:
    disable_telemetry("openvino")
    import openvino

    return openvino.Core()


def _read_model(path: Path) -> Any:
    try:
        return _get_core().read_model(f"{path}.xml")
    except RuntimeError:  # missing or corrupt
        return None


def _write_model(path: Path, model: Any) -> None:
    import openvino

    with tempfile.TemporaryDirectory() as temporary_directory:
        openvino.save_model(model, f"{temporary_directory}/graph.xml", compress_to_fp16=False)
        for suffix in (".bin", ".xml"):  # the .xml file marks the pair as complete
            filesystem.write_bytes(
                f"{path}{suffix}", Path(f"{temporary_directory}/graph{suffix}").read_bytes()
            )
