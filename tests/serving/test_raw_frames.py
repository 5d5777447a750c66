import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from faultline.errors import ImageError, TooLargeError
from faultline.images.decode import decode_image
from faultline.serving.raw_frames import PIXEL_FORMATS, FrameFormat, encode_raw_frame
from tests.serving.helpers import make_raw_frame


@pytest.mark.parametrize("pixel_format", PIXEL_FORMATS)
def test_raw_frame_decodes_to_its_colour(pixel_format):
    colour = (200,) * 3 if pixel_format.startswith("Mono") else (200, 120, 40)
    pixels = np.full((10, 14, 3), colour, np.uint8)
    tiff = encode_raw_frame(make_raw_frame(pixels, pixel_format), FrameFormat(14, 10, pixel_format))
    assert np.array_equal(decode_image(tiff).pixels, pixels)


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from(list(PIXEL_FORMATS)), st.randoms())
def test_any_small_frame_keeps_its_size(width, height, pixel_format, random):
    pixels = np.frombuffer(random.randbytes(width * height * 3), np.uint8).reshape(height, width, 3)
    data = make_raw_frame(pixels, pixel_format)
    decoded = decode_image(encode_raw_frame(data, FrameFormat(width, height, pixel_format)))
    assert decoded.size == (width, height)
    if pixel_format in ("RGB8", "BGR8"):
        assert np.array_equal(decoded.pixels, pixels)


def test_12_bit_values_in_16_bit_words_use_the_training_scale():
    tiff = encode_raw_frame(b"\xff\x0f\x00\x08", FrameFormat(2, 1, "Mono16"))
    assert decode_image(tiff, None, 12).pixels[0, :, 0].tolist() == [255, 128]


def test_wrong_length_and_oversized_frames_are_errors():
    with pytest.raises(ImageError, match="4×2 RGB16 frame has 48 bytes, got 47"):
        encode_raw_frame(bytes(47), FrameFormat(4, 2, "RGB16"))
    with pytest.raises(TooLargeError, match="limit of 150,000,000 pixels"):
        encode_raw_frame(b"", FrameFormat(20_000, 20_000, "Mono8"))
