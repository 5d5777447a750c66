"""The parts of `inspection.maps` and `.regions` that affect the score, as ONNX operators."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
from onnxscript import OpBuilder

from faultline.images.masks import Mask
from faultline.inspection.maps import Map, compute_anomaly_map
from faultline.inspection.onnx_export.filters import measure_filter
from faultline.inspection.onnx_export.networks import add_constant
from faultline.inspection.regions import BISECTION_STEPS, HALO_LIMITS
from faultline.models.views import Shape
from faultline.recipe import MapSettings

_BOOL, _FLOAT, _INT64 = ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.INT64


def add_anomaly_map(
    op: OpBuilder, errors: ir.Value, grid: Shape, settings: MapSettings, roi: Mask | None = None
) -> ir.Value:
    """`compute_anomaly_map`, whose filters are measured from that function itself."""
    if roi is not None:
        inside = roi.reshape(grid[0], settings.upsample, grid[1], settings.upsample).any((1, 3))
        count = int(inside.sum())
        selected = op.Gather(op.Reshape(errors, [-1]), np.flatnonzero(inside).tolist())
        ranked, _ = op.TopK(selected, [count], _outputs=2)
        median = op.ReduceMean(op.Gather(ranked, [(count - 1) // 2, count // 2]))
        errors = op.Where(add_constant(op, inside, np.bool_), errors, median)

    def measure_map_filter(context: float) -> tuple[Map, Map]:
        changed = replace(settings, context=context)
        return measure_filter(lambda values: np.sqrt(compute_anomaly_map(values, changed)), grid)

    def apply_filter(left: Map, right: Map) -> ir.Value:
        return op.MatMul(op.MatMul(add_constant(op, left), errors), add_constant(op, right))

    # The map is the sum of two separable filters: a local one and a wide one.
    local = measure_map_filter(0)
    wide = map(np.subtract, measure_map_filter(1), local)
    filtered = op.Add(apply_filter(*local), op.Mul(apply_filter(*wide), float(settings.context)))
    squared = op.Mul(filtered, filtered)
    return squared if roi is None else op.Mul(squared, add_constant(op, roi))


def add_halo_suppression(op: OpBuilder, score_map: ir.Value, settings: MapSettings) -> ir.Value:
    if not settings.region_fraction:
        return score_map
    suppressed = score_map
    for radius_in_tokens, exponent in HALO_LIMITS:
        radius, peaks = radius_in_tokens * settings.upsample, op.Unsqueeze(score_map, [0, 1])
        peaks = op.MaxPool(peaks, kernel_shape=[2 * radius + 1, 1], pads=[radius, 0] * 2)
        peaks = op.MaxPool(peaks, kernel_shape=[1, 2 * radius + 1], pads=[0, radius] * 2)
        limits = op.Mul(op.Squeeze(peaks, [0, 1]), float(settings.region_fraction**exponent))
        suppressed = op.Where(op.GreaterOrEqual(score_map, limits), suppressed, 0.0)
    return suppressed


def add_top_k_mean(op: OpBuilder, score_map: ir.Value, k: int) -> ir.Value:
    highest, _ = op.TopK(op.Reshape(score_map, [-1]), [k], sorted=0, _outputs=2)
    return op.ReduceMean(highest, keepdims=0)


def add_area_cap(
    op: OpBuilder, score: ir.Value, score_map: ir.Value, shape: Shape, min_cell_count: ir.Value
) -> ir.Value:
    """Lowers `score` to the highest level at which a region has `min_cell_count` map cells."""

    def add_step(
        op: OpBuilder, step: ir.Value, _: ir.Value, low: ir.Value, high: ir.Value
    ) -> list[ir.Value]:
        level = op.Where(op.Equal(step, 0), high, op.Mul(op.Add(low, high), 0.5))
        mask = op.GreaterOrEqual(score_map, level)
        is_found = _add_region_search(op, mask, shape, min_cell_count)
        low, high = op.Where(is_found, level, low), op.Where(is_found, high, level)
        return [op.Less(low, high), low, high]

    body = op.builder.subgraph(
        add_step,
        _declare_values("level_in", [_INT64, _BOOL, _FLOAT, _FLOAT]),
        _declare_values("level_out", [_BOOL, _FLOAT, _FLOAT]),
    )
    step_count, zero = op.Constant(value_int=1 + BISECTION_STEPS), op.Constant(value_float=0.0)
    low, _ = op.Loop(step_count, op.Equal(zero, zero), zero, score, body=body, _outputs=2)
    return low


def _add_region_search(
    op: OpBuilder, mask: ir.Value, shape: Shape, min_cell_count: ir.Value
) -> ir.Value:
    """Whether `mask` has an 8-connected region of `min_cell_count` cells.

    Each cell takes its neighbours' highest label, until one is that frequent or none changes.
    """
    cell_count = shape[0] * shape[1]
    mask = op.Cast(op.Reshape(mask, [1, 1, *shape]), to=_FLOAT)
    labels = op.Mul(mask, add_constant(op, np.arange(1, cell_count + 1).reshape(shape)))

    def add_step(
        op: OpBuilder, _step: ir.Value, _: ir.Value, previous: ir.Value, _found: ir.Value
    ) -> list[ir.Value]:
        labels = op.Mul(op.MaxPool(previous, kernel_shape=[3, 3], pads=[1, 1, 1, 1]), mask)
        counts = op.ScatterElements(
            op.ConstantOfShape([cell_count + 1]),
            op.Cast(op.Reshape(labels, [-1]), to=_INT64),
            op.Reshape(mask, [-1]),
            reduction="add",
        )
        is_found = op.GreaterOrEqual(op.ReduceMax(counts, keepdims=0), min_cell_count)
        has_changed = op.Greater(op.ReduceMax(op.Sub(labels, previous), keepdims=0), 0.0)
        return [op.And(has_changed, op.Not(is_found)), labels, is_found]

    body = op.builder.subgraph(
        add_step,
        _declare_values("label_in", [_INT64, _BOOL, _FLOAT, _BOOL], tensor_index=2),
        _declare_values("label_out", [_BOOL, _FLOAT, _BOOL], tensor_index=1),
    )
    true = op.Constant(value=ir.tensor(np.array(True)))
    max_steps = op.Constant(value_int=cell_count)
    _, is_found = op.Loop(max_steps, true, labels, true, body=body, _outputs=2)
    return is_found


def _declare_values(
    prefix: str, types: list[ir.DataType], tensor_index: int | None = None
) -> list[ir.Value]:
    """Inputs or outputs of a loop body: scalars, but for one 4-D tensor at `tensor_index`."""
    return [
        ir.val(f"{prefix}_{index}", data_type, [None] * 4 if index == tensor_index else [])
        for index, data_type in enumerate(types)
    ]
