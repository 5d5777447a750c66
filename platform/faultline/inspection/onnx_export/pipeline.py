"""Assembles the ONNX model, in the order of `Inspector.inspect`."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, get_args

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import GraphBuilder, OpBuilder

import faultline
from faultline.images.value_range import ValueRange
from faultline.inspection.card import BAD_EXPOSURE_SCORE, Baseline
from faultline.inspection.onnx_export.maps import (
    add_anomaly_map,
    add_area_cap,
    add_halo_suppression,
    add_top_k_mean,
)
from faultline.inspection.onnx_export.networks import add_constant, inline_graph, map_tiles
from faultline.inspection.onnx_export.part_window import add_frame_errors, add_window_crop
from faultline.inspection.onnx_export.resize import add_resize
from faultline.inspection.result import Verdict
from faultline.models.encoder import EncoderSpec
from faultline.models.onnx_graph import ONNX_OPSET
from faultline.models.runtime import Graph

if TYPE_CHECKING:
    from faultline.inspection.inspector import Inspector

VERDICTS = get_args(Verdict)  # the output `verdict` is an index into these
_FLOAT = ir.DataType.FLOAT
_IR_VERSION = 10
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def build_onnx_model(inspector: "Inspector", metadata: Mapping[str, object]) -> bytes:
    """Returns the serialized model. `inspector` must use the engine "onnx"."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": ONNX_OPSET}, name="faultline")
    builder = GraphBuilder(graph)
    image = builder.input("image", ir.DataType.UINT8, ["height", "width", 3])
    score, verdict, anomaly_map = _add_inspection(builder.op, image, inspector)
    for name, value, data_type, shape in (
        ("score", score, _FLOAT, ir.Shape([])),
        ("verdict", verdict, ir.DataType.INT64, ir.Shape([])),
        ("anomaly_map", anomaly_map, _FLOAT, ir.Shape(["height", "width"])),
    ):
        value.dtype, value.shape = data_type, shape
        builder.add_output(value, name)

    encoding = inspector.card.encoding
    model = ir.Model(
        graph,
        ir_version=_IR_VERSION,
        producer_name="faultline",
        producer_version=faultline.__version__,
        metadata_props={
            "verdicts": json.dumps(VERDICTS),
            "reject_threshold": "1.0",
            "review_threshold": str(inspector.card.thresholds.review_score),
            "input_scale": str(encoding.value_range or ValueRange.from_bits(encoding.bits)),
            "thresholds": json.dumps(asdict(inspector.card.thresholds)),
            **{name: str(value) for name, value in metadata.items() if value is not None},
        },
    )
    passes.DeduplicateHashedInitializersPass()(model)
    passes.NameFixPass()(model)
    return bytes(ir.to_proto(model).SerializeToString())


def _add_inspection(
    op: OpBuilder, image: ir.Value, inspector: "Inspector"
) -> tuple[ir.Value, ir.Value, ir.Value]:
    card, graphs, roi = inspector.card, inspector.get_graphs(), inspector.tensors.get("roi")
    encoding, map_settings = card.encoding, card.recipe.maps
    image_shape = op.Shape(image, end=2)
    height, width = (op.Cast(op.Gather(image_shape, axis), to=_FLOAT) for axis in (0, 1))
    pixels = add_resize(op, image, encoding.size)

    errors = _add_token_errors(op, pixels, encoding, graphs)
    grid = encoding.map_grid if encoding.layers else (1, 1)
    map_shape = grid[0] * map_settings.upsample, grid[1] * map_settings.upsample
    score_map = op.Div(add_anomaly_map(op, errors, grid, map_settings, roi), card.thresholds.reject)
    cell_count = math.prod(map_shape)
    top_k = min(map_settings.top_k, cell_count if roi is None else int(roi.sum()))
    score = op.Min(add_top_k_mean(op, score_map, top_k), op.ReduceMax(score_map, keepdims=0))
    is_finite = op.Less(op.ReduceSum(score_map, keepdims=0), math.inf)
    if min_area := card.recipe.decision.min_defect_area:
        min_cell_count = op.Div(float(min_area * cell_count), op.Mul(height, width))
        region_map = add_halo_suppression(op, score_map, map_settings)
        score = add_area_cap(op, score, region_map, map_shape, min_cell_count)

    is_exposed = _add_exposure_check(op, pixels, card.baseline)
    score = op.Where(is_exposed, score, op.Max(score, BAD_EXPOSURE_SCORE))
    rejected_map = op.Max(score_map, BAD_EXPOSURE_SCORE)
    if "grad_cam" in graphs:
        attribution = inline_graph(op, graphs["grad_cam"], op.Unsqueeze(pixels, [0]))
        settings = inspector.grad_cam_map_settings
        score_map = op.Sqrt(
            add_anomaly_map(op, op.Squeeze(attribution, [0]), encoding.tiles.grid, settings)
        )
        score_map = op.Mul(op.Div(score_map, op.ReduceMax(score_map)), score)
        rejected_map = op.ReduceMax(rejected_map)
    score_map = op.Where(is_exposed, score_map, rejected_map)

    is_in_aspect_range = _add_range_check(op, op.Div(width, height), *card.baseline.aspect_range)
    is_valid = op.And(is_finite, is_in_aspect_range)
    verdict = op.Constant(value_int=VERDICTS.index("pass"))
    for name, condition in (
        ("review", op.GreaterOrEqual(score, card.thresholds.review_score)),
        ("reject", op.GreaterOrEqual(score, 1.0)),
        ("error", op.Not(is_valid)),
    ):
        verdict = op.Where(condition, VERDICTS.index(name), verdict)
    sizes = op.Concat(op.Constant(value_ints=[1, 1]), image_shape, axis=0)
    anomaly_map = op.Resize(op.Unsqueeze(score_map, [0, 1]), None, None, sizes, mode="linear")
    # Infinity and not NaN, so that a caller that compares only the score rejects the frame.
    return op.Where(is_valid, score, math.inf), verdict, op.Squeeze(anomaly_map, [0, 1])


def _add_token_errors(
    op: OpBuilder, pixels: ir.Value, encoding: EncoderSpec, graphs: Mapping[str, Graph]
) -> ir.Value:
    def add_networks(op: OpBuilder, tile: ir.Value) -> ir.Value:
        return inline_graph(op, graphs["head"], inline_graph(op, graphs["encoder"], tile))

    if window := encoding.part_window:
        pixels, *placement = add_window_crop(op, pixels, encoding, window)
    errors = map_tiles(op, pixels, encoding.tiles, encoding.backbone.patch, add_networks)
    return add_frame_errors(op, errors, placement, encoding, window) if window else errors


def _add_exposure_check(op: OpBuilder, pixels: ir.Value, baseline: Baseline) -> ir.Value:
    """True where `Baseline.get_exposure_warning` returns None."""
    colours = op.Cast(op.Reshape(pixels, [-1, 3]), to=_FLOAT)
    grey = op.MatMul(colours, add_constant(op, np.array(_LUMA_WEIGHTS)[:, None] / 255))
    brightness = op.ReduceMean(grey, keepdims=0)
    deviations = op.Sub(grey, brightness)
    contrast = op.Sqrt(op.ReduceMean(op.Mul(deviations, deviations), keepdims=0))
    return op.And(
        op.GreaterOrEqual(contrast, baseline.min_contrast),
        _add_range_check(op, brightness, *baseline.brightness_range),
    )


def _add_range_check(op: OpBuilder, value: ir.Value, low: float, high: float) -> ir.Value:
    return op.And(op.GreaterOrEqual(value, low), op.LessOrEqual(value, high))
