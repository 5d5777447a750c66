"""Inlines the graphs that Python runs, and applies them to each tile of a frame."""

from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike
from onnxscript import OpBuilder

from faultline.models.onnx_graph import OnnxGraph
from faultline.models.runtime import Graph
from faultline.models.views import WindowLayout


def add_constant(op: OpBuilder, values: ArrayLike, dtype: type = np.float32) -> ir.Value:
    return op.Constant(value=ir.tensor(np.ascontiguousarray(values, dtype)))


def inline_graph(op: OpBuilder, graph: Graph, argument: ir.Value) -> ir.Value:
    """Copies a graph from `compile_graph` into `op`'s graph. `argument` is a batch of one."""
    assert isinstance(graph, OnnxGraph)
    return inline_model(op, graph.name, graph.read_bytes(), argument)[0]


def inline_model(op: OpBuilder, prefix: str, model: bytes, *arguments: ir.Value) -> list[ir.Value]:
    """Copies a serialized model into `op`'s graph, and returns its outputs."""
    source = ir.from_proto(onnx.load_from_string(model)).graph
    for parameter, argument in zip(source.inputs, arguments, strict=True):
        parameter.replace_all_uses_with(argument)
    outputs, nodes = list(source.outputs), list(source)
    source.outputs.clear()
    source.remove(nodes)
    for name in list(source.initializers):
        weights = source.initializers.pop(name)
        weights.name = f"{prefix}/{name}"
        op.builder.root.graph.register_initializer(weights)
    op.builder.graph.extend(nodes)
    return outputs


def map_tiles(
    op: OpBuilder,
    pixels: ir.Value,
    tiles: WindowLayout,
    patch_size: int,
    add_network: Callable[[OpBuilder, ir.Value], ir.Value],
) -> ir.Value:
    """Returns the stitched (rows, columns) outputs of `add_network` on the tiles of `pixels`."""
    if tiles.count == (1, 1):
        return op.Squeeze(add_network(op, op.Unsqueeze(pixels, [0])), [0])

    def add_tile(op: OpBuilder, start: ir.Value, stop: ir.Value) -> ir.Value:
        return add_network(op, op.Unsqueeze(op.Slice(pixels, start, stop, [0, 1]), [0]))

    windows = tiles.list_windows(patch_size)
    starts = add_constant(op, [(rows.start, columns.start) for rows, columns in windows], np.int64)
    stops = add_constant(op, [(rows.stop, columns.stop) for rows, columns in windows], np.int64)
    bounds = [ir.val(name, ir.DataType.INT64, [2]) for name in ("tile_start", "tile_stop")]
    body = op.builder.subgraph(add_tile, bounds, [ir.val("tile_output", ir.DataType.FLOAT)])
    outputs = op.Scan(starts, stops, body=body, num_scan_inputs=2)

    token_indices = np.arange(np.prod(tiles.grid)).reshape(tiles.grid)
    indices = np.concatenate([token_indices[window].ravel() for window in tiles.list_windows()])
    stitched = op.ScatterElements(
        add_constant(op, np.zeros(token_indices.size)),
        add_constant(op, indices, np.int64),
        op.Mul(op.Reshape(outputs, [-1]), add_constant(op, tiles.compute_weights().ravel())),
        reduction="add",
    )
    return op.Reshape(stitched, list(tiles.grid))
