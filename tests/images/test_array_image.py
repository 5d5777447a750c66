import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from faultline.errors import ImageError
from faultline.images.decode import decode_image


def to_bmp(image):
    image.save(buffer := io.BytesIO(), "BMP")
    return buffer.getvalue()


@given(
    st.integers(1, 700), st.integers(1, 90), st.integers(1, 40), st.sampled_from(["RGB", "RGBA"])
)
def test_strips_give_the_pixels_of_a_whole_image(height, width, side, mode):
    pixels = np.random.default_rng(height).integers(256, size=(height, width, 3), dtype=np.uint8)
    image = Image.fromarray(pixels)
    for size in (None, (side, side)):
        expected = decode_image(image, size).pixels
        for source in (pixels, to_bmp(image.convert(mode))):
            np.testing.assert_array_equal(decode_image(source, size).pixels, expected)


def test_a_truncated_bmp_is_an_error():
    with pytest.raises(ImageError, match="cut short"):
        decode_image(to_bmp(Image.new("RGB", (64, 64)))[:-100], (8, 8))
