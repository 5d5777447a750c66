from functools import cache

import numpy as np
import onnx_ir as ir
from hypothesis import example, given
from hypothesis import strategies as st
from onnx_ir.passes.common import NameFixPass
from onnxscript import GraphBuilder

from faultline.images.decode import decode_image
from faultline.inspection.onnx_export.resize import add_resize
from faultline.models.onnx_graph import ONNX_OPSET, create_session

SIZE = 56, 42


@cache
def get_session():
    builder = GraphBuilder(ir.Graph([], [], nodes=[], opset_imports={"": ONNX_OPSET}, name="test"))
    image = builder.input("image", ir.DataType.UINT8, ["height", "width", 3])
    resized = add_resize(builder.op, image, SIZE)
    resized.dtype = ir.DataType.UINT8
    builder.add_output(resized, "resized")
    model = NameFixPass()(ir.Model(builder.graph, ir_version=10)).model
    return create_session(ir.to_proto(model).SerializeToString(), 1)


@given(st.integers(1, 900), st.integers(1, 900))
@example(42, 56)
@example(85, 113)
@example(337, 455)
def test_resize_matches_the_decoder_within_rounding(height, width):
    image = np.random.default_rng(height * width).integers(0, 256, (height, width, 3), np.uint8)
    (resized,) = get_session().run(None, {"image": image})
    differences = np.abs(resized.astype(int) - decode_image(image, SIZE).pixels)
    assert differences.max() <= 2
    assert differences.mean() < 0.05
