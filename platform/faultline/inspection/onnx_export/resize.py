"""`images.decode`'s resize as ONNX operators, for an input whose size is known only at run time.

ONNX's own Resize has neither Pillow's fractional source box nor its order of passes.
"""

import numpy as np
import onnx_ir as ir
from onnxscript import OpBuilder

from faultline.images.decode import Size

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_REDUCTION_FACTORS = [1, 2, 4, 8]


def add_resize(op: OpBuilder, image: ir.Value, size: Size) -> ir.Value:
    """Resizes uint8 (height, width, 3) to `size`: a block average, then a bicubic filter."""
    shape = op.Shape(image, end=2)
    max_factor = op.ReduceMin(op.Div(shape, [size[1], size[0]]))
    factors = op.Constant(value_ints=_REDUCTION_FACTORS)
    factor = op.ReduceMax(op.Where(op.LessOrEqual(factors, max_factor), factors, 1))
    pixels = _add_block_average(op, image, factor)
    extents = op.Div(op.Cast(shape, to=_FLOAT), op.Cast(factor, to=_FLOAT))

    def build_passes(*axes: int) -> ir.Graph:
        def add_passes(op: OpBuilder) -> ir.Value:
            result = pixels
            for axis in axes:
                order = [axis, 1 - axis, 2]  # its own inverse
                result = op.Transpose(result, perm=order)
                result = _add_bicubic_pass(op, result, op.Gather(extents, axis), size[1 - axis])
                result = op.Transpose(result, perm=order)
            return result

        output = ir.val(f"resized_axis_{axes[0]}_first", ir.DataType.UINT8)
        return op.builder.subgraph(add_passes, [], [output], name=f"axis_{axes[0]}_first")

    # Each pass rounds, so their order matters. This is Pillow's rule for it.
    excess = op.Sub(op.Shape(pixels, end=2), [size[1], size[0]])
    excess_rows, excess_columns = op.Gather(excess, 0), op.Gather(excess, 1)
    is_vertical_first = op.Greater(excess_rows, op.Max(op.Mul(excess_columns, 2), 0))
    resized = op.If(
        is_vertical_first, then_branch=build_passes(0, 1), else_branch=build_passes(1, 0)
    )
    return op.Reshape(resized, [size[1], size[0], 3])


def _add_block_average(op: OpBuilder, image: ir.Value, factor: ir.Value) -> ir.Value:
    """As Pillow's `reduce`: the mean of each block of `factor` × `factor` pixels."""
    shape = op.Shape(image, end=2)
    padding = op.Mod(op.Neg(shape), factor)
    pads = op.Concat(op.Constant(value_ints=[0, 0]), padding, axis=0)
    sums = op.Cast(op.Pad(image, pads, None, [0, 1]), to=_FLOAT)
    rows, columns = op.Split(op.Div(op.Add(shape, padding), factor), num_outputs=2, _outputs=2)
    inferred, channels = op.Constant(value_ints=[-1]), op.Constant(value_ints=[3])
    sums = op.ReduceSum(op.Reshape(sums, op.Concat(rows, factor, inferred, axis=0)), [1])
    # A product with stacked identity matrices, since ReduceSum is slow on a short axis.
    identity = op.Constant(value=ir.tensor(np.eye(3, dtype=np.float32)))
    identities = op.Tile(identity, op.Concat(factor, op.Constant(value_ints=[1]), axis=0))
    blocks = op.Reshape(sums, op.Concat(inferred, op.Mul(factor, 3), axis=0))
    sums = op.MatMul(blocks, identities)

    # The last block of a row or column may be partial.
    step = op.Neg(op.Squeeze(factor))
    heights, widths = (op.Min(op.Range(op.Gather(shape, axis), 0, step), factor) for axis in (0, 1))
    widths = op.Reshape(op.Expand(op.Unsqueeze(widths, [1]), [1, 3]), [-1])
    counts = op.Mul(op.Cast(op.Unsqueeze(heights, [1]), to=_FLOAT), op.Cast(widths, to=_FLOAT))
    means = op.Div(op.Reshape(sums, op.Shape(counts)), counts)
    return op.Reshape(_add_rounding(op, means), op.Concat(rows, columns, channels, axis=0))


def _add_bicubic_pass(op: OpBuilder, pixels: ir.Value, extent: ir.Value, length: int) -> ir.Value:
    """Resamples the interval [0, `extent`) of the first axis to `length` pixels."""
    scale = op.Div(extent, float(length))
    filter_scale = op.Max(scale, 1.0)
    radius = op.Mul(filter_scale, 2.0)
    output_centres = op.Constant(value_floats=[index + 0.5 for index in range(length)])
    centres = op.Unsqueeze(op.Mul(output_centres, scale), [1])
    offsets = op.Range(0.0, op.Ceil(op.Mul(radius, 2.0)), 1.0)
    taps = op.Add(op.Floor(op.Add(op.Sub(centres, radius), 0.5)), offsets)  # (length, tap count)
    indices = op.Clip(taps, 0.0, op.Sub(op.Ceil(extent), 1.0))
    weights = _add_cubic_kernel(op, op.Div(op.Sub(op.Add(taps, 0.5), centres), filter_scale))
    weights = op.Where(op.Equal(taps, indices), weights, 0.0)
    weights = op.Div(weights, op.ReduceSum(weights, [1]))

    samples = op.Gather(op.Flatten(pixels), op.Cast(indices, to=_INT64))
    filtered = op.MatMul(op.Unsqueeze(weights, [1]), op.Cast(samples, to=_FLOAT))
    return op.Reshape(_add_rounding(op, op.Clip(filtered, 0.0, 255.0)), [length, -1, 3])


def _add_cubic_kernel(op: OpBuilder, offsets: ir.Value) -> ir.Value:
    """Keys' kernel with a = −0.5."""
    distance = op.Min(op.Abs(offsets), 2.0)

    def add_polynomial(highest: float, *coefficients: float) -> ir.Value:
        value = op.Constant(value_float=highest)
        for coefficient in coefficients:
            value = op.Add(op.Mul(distance, value), coefficient)
        return value

    near, far = add_polynomial(1.5, -2.5, 0.0, 1.0), add_polynomial(-0.5, 2.5, -4.0, 2.0)
    return op.Where(op.Less(distance, 1.0), near, far)


def _add_rounding(op: OpBuilder, values: ir.Value) -> ir.Value:
    return op.Cast(op.Add(values, 0.5), to=ir.DataType.UINT8)
