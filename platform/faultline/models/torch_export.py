"""Converts a torch module to an OpenVINO or ONNX graph with a fixed input shape."""

import logging
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from faultline.models.onnx_graph import ONNX_OPSET
from faultline.telemetry import disable_telemetry

_EXPORT_LOCK = threading.Lock()  # torch.export patches torch for the whole process


class _WeightsAsInputs(nn.Module):
    def __init__(self, module: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.module, self.names = module, names

    def forward(self, values: Tensor, *weights: Tensor) -> Tensor:
        state = dict(zip(self.names, weights, strict=True))
        return torch.func.functional_call(self.module, state, values)


def convert_to_openvino(
    build: Callable[[], Any], example: NDArray[Any], weight_names: Sequence[str] = ()
) -> Any:
    """The weights in `weight_names` become further inputs, with any number of rows."""
    disable_telemetry("openvino")
    import openvino

    with _EXPORT_LOCK, warnings.catch_warnings(action="ignore"), torch.no_grad():
        state = (module := build().eval()).state_dict()
        weights = [state[name].clone() for name in weight_names]
        program = torch.export.export(
            _WeightsAsInputs(module, weight_names), (torch.tensor(example), *weights)
        )
        shapes = [[-1, *weight.shape[1:]][: weight.ndim] for weight in weights]
        inputs = list(map(openvino.PartialShape, [example.shape, *shapes]))
        model = openvino.convert_model(program, input=inputs)
        _mark_float32_operations(program, model.get_ordered_ops())
    return model


def convert_to_onnx(build: Callable[[], Any], *examples: NDArray[Any]) -> bytes:
    """Returns a serialized float32 model, with its weights embedded."""
    disable_telemetry("onnxruntime")
    for logger_name in ("torch.onnx", "onnx_ir"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with _EXPORT_LOCK, warnings.catch_warnings(action="ignore"), torch.no_grad():
        exported = torch.export.export(build().eval(), tuple(map(torch.tensor, examples)))
        _unify_clamp_bounds(exported)
        program = torch.onnx.export(exported, opset_version=ONNX_OPSET, verbose=False)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which name paths on this machine
    program.model.graph.metadata_props.clear()
    return program.model_proto.SerializeToString()


def trace_with_gradients(module: Any, example: NDArray[Any]) -> Any:
    """Returns a module that records `module`'s calls to autograd as ordinary operators."""
    with sdpa_kernel(SDPBackend.MATH):  # the fused kernels' gradients have no ONNX form
        return make_fx(module)(torch.tensor(example))


def _unify_clamp_bounds(program: Any) -> None:
    """The ONNX exporter fails on a clamp with one int bound and one float bound."""
    for node in program.graph.nodes:
        is_clamp = node.target in (torch.ops.aten.clamp.default, torch.ops.aten.clip.default)
        if is_clamp and set(map(type, node.args[1:])) == {int, float}:
            node.args = (node.args[0], *map(float, node.args[1:]))
    program.graph_module.recompile()


def _mark_float32_operations(program: Any, operations: list[Any]) -> None:
    """Disables bf16 for `operations` up to the last `Float32` layer.

    The attribute takes effect after the graph is saved and read again. OpenVINO 2027 is to remove
    it, and the Python API of 2026 has no alternative.
    """
    float32_prefixes = tuple(
        f"{node.name}/"
        for node in program.graph.nodes
        if any("in_float32" in path for path, _ in node.meta.get("nn_module_stack", {}).values())
    )
    end_indices = (
        index + 1
        for index, operation in enumerate(operations)
        if operation.get_friendly_name().startswith(float32_prefixes)
    )
    for operation in operations[: max(end_indices, default=0)]:
        operation.get_rt_info()["precise_0"] = ""
