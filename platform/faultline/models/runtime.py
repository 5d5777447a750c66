"""Runs a frozen network on the fastest engine: OpenVINO on a CPU, torch in bf16 on CUDA.

Where torch is not installed, ONNX Runtime runs the graphs of an exported model.
"""

import importlib.util
import os
import shutil
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from faultline import filesystem
from faultline.errors import ModelError, UsageError
from faultline.hashing import compute_sha256, hash_values
from faultline.locks import acquire_lock
from faultline.models.onnx_graph import OnnxGraph, find_exported_graph, write_graph_file
from faultline.models.openvino_graph import OpenVinoGraph, load_openvino_model
from faultline.models.tensors import serialize_tensors

Array = NDArray[Any]
Batch = Any  # an array or, on CUDA, a tensor that stays on the device until `to_host`
Graph = Callable[[Batch], Batch]  # (batch, …) to (batch, …); each item is computed on its own
Engine = Literal["auto", "openvino", "onnx", "torch", "cuda"]

CUDA_BATCH = 32
_GRAPH_REVISION = 5  # part of every cached graph's key: increment it when a network changes


@dataclass(frozen=True)
class Runtime:
    engine: Engine = "auto"
    threads: int = 0  # 0 for every core
    float32: bool = False  # never use bf16
    compile: bool = False  # torch.compile on CUDA: slower to start, faster for long jobs

    def __post_init__(self) -> None:
        if self.engine not in get_args(Engine):
            raise UsageError(
                f"engine must be one of {', '.join(get_args(Engine))}, got {self.engine!r}"
            )
        if type(self.threads) is not int or self.threads < 0:
            raise UsageError(f"threads must be an integer of at least 0, got {self.threads!r}")
        for name in ("float32", "compile"):
            if not isinstance(value := getattr(self, name), bool):
                raise UsageError(f"{name} must be true or false, got {value!r}")

    def resolve_engine(self) -> Engine:
        if self.engine == "cuda" and not _has_cuda():
            raise UsageError("runtime.engine is 'cuda', but torch finds no CUDA device.")
        if self.engine != "auto":
            return self.engine
        if not is_installed("torch"):
            return "onnx"
        if _has_cuda():
            return "cuda"
        return "openvino" if is_installed("openvino") else "torch"

    @property
    def device(self) -> str:
        return "cuda" if self.resolve_engine() == "cuda" else "cpu"

    def uses_bf16(self) -> bool:
        """Whether torch should autocast. Emulated bf16 is slower than float32."""
        import torch

        if self.device == "cuda":
            return not self.float32 and torch.cuda.is_bf16_supported(including_emulation=False)
        return not self.float32 and bool(torch.cpu._is_avx512_bf16_supported())


def compile_graph(
    runtime: Runtime,
    key: tuple[object, ...],
    build: Callable[[], Any],
    example: Array,
    weights: Mapping[str, Array] | None = None,
) -> Graph:
    """Compiles the torch module that `build()` returns, for inputs of `example`'s shape and type.

    `weights` are entries of the module's state, and the JSON value `key` identifies all else. The
    module's code may depend on whether a weight is empty, but not on its number of rows.
    """
    engine = runtime.resolve_engine()
    if engine == "onnx":
        if weights:
            key = (compute_sha256(serialize_tensors(weights)), *key)
        name = hash_values(key, example.shape)
        return OnnxGraph(
            name,
            lambda: find_exported_graph(name) or _convert_to_cached_onnx(name, build, example),
            runtime.threads,
        )
    if engine == "openvino":
        model = load_openvino_model((key, _GRAPH_REVISION), build, example, weights or {})
        return OpenVinoGraph(model, runtime.threads, runtime.float32)
    return _TorchGraph(runtime, build())


def to_host(values: Batch) -> Array:
    return values if isinstance(values, np.ndarray) else np.asarray(values.cpu())


class _TorchGraph:
    def __init__(self, runtime: Runtime, module: Any) -> None:
        import torch

        self._device, self._bf16 = runtime.device, runtime.uses_bf16()
        self._module = module.to(self._device).eval()
        self._full_batch_module = self._module  # any other batch size would recompile
        if self._device == "cuda" and runtime.compile:
            self._full_batch_module = torch.compile(self._module, dynamic=False)
        self._lock = threading.Lock()

    def __call__(self, batch: Batch) -> Batch:
        import torch

        if isinstance(batch, np.ndarray):
            batch = torch.from_numpy(np.require(batch, requirements="W"))
        if self._device == "cpu":
            return torch.cat([self._run_chunk(item) for item in batch.split(1)]).numpy()
        return torch.cat([self._run_chunk(chunk.cuda()) for chunk in batch.split(CUDA_BATCH)])

    def _run_chunk(self, chunk: Any) -> Any:
        import torch

        forward = self._full_batch_module if len(chunk) == CUDA_BATCH else self._module
        with self._lock, torch.no_grad(), torch.autocast(self._device, torch.bfloat16, self._bf16):
            return forward(chunk).float()


@cache
def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


@cache
def _has_cuda() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or not is_installed("torch"):
        return False
    if not (shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()):
        return False  # without importing torch
    import torch

    return torch.cuda.is_available()


def _convert_to_cached_onnx(name: str, build: Callable[[], Any], example: Array) -> str:
    """Returns the path of the graph's ONNX file in the node cache, converting it if absent."""
    if not is_installed("torch"):
        raise ModelError(
            f"The model directory has no ONNX graph {name}, and torch is not installed. Write the "
            "directory with `faultline export`, using the same Faultline version as this machine."
        )
    directory = filesystem.get_node_cache_directory() / "graphs" / f"onnx-{_GRAPH_REVISION}"
    with acquire_lock(str(directory / f"{name}.lock")):
        if cached_path := next(directory.glob(f"{name}-*.onnx"), None):
            return str(cached_path)
        from faultline.models.torch_export import convert_to_onnx

        return write_graph_file(str(directory), name, convert_to_onnx(build, example))
