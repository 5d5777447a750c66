import io
import json
from dataclasses import asdict

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from faultline.errors import ImageError
from faultline.images.decode import decode_image, to_png
from faultline.images.metadata import estimate_value_range, read_metadata
from faultline.images.value_range import ValueRange
from tests.helpers import make_image

FRAMES = [make_image(seed=seed)[::2, ::2, 1] for seed in range(5)]


def scale_frame(frame, low, high, dtype=np.uint16):
    values = low + frame / 255 * (high - low)
    return (values if np.dtype(dtype).kind == "f" else np.rint(values)).astype(dtype)


def encode_tiff(values):
    tifffile.imwrite(buffer := io.BytesIO(), values)
    return buffer.getvalue()


def estimate_range(frames):
    return estimate_value_range([read_metadata(encode_tiff(frame)) for frame in frames])


def add_outlier_pixels(frame, value, count=20):
    frame = frame.copy()
    frame.flat[np.random.default_rng(0).choice(frame.size, count)] = value
    return frame


@pytest.mark.parametrize(
    ("low", "high", "dtype", "invalid_value"),
    [
        (29_500, 30_010, np.uint16, 0),
        (7_800, 8_400, np.uint16, 65535),
        (-400, 900, np.int16, 0),
        (1e6, 2e6, np.uint32, 0),
        (0.51, 0.53, np.float32, np.nan),
        (20, 36.5, np.float32, np.inf),
        (-2, 2, np.float16, np.nan),
        (480, 520, np.float64, 3.4e38),
    ],
)
def test_learned_range_keeps_the_contrast(low, high, dtype, invalid_value):
    frames = [scale_frame(frame, low, high, dtype) for frame in FRAMES]
    value_range = estimate_range([add_outlier_pixels(f, invalid_value, 2000) for f in frames])
    assert ValueRange(**json.loads(json.dumps(asdict(value_range)))) == value_range

    pixels = decode_image(encode_tiff(frames[0]), scale=value_range).pixels[..., 0]
    assert np.ptp(pixels) > 150
    assert np.corrcoef(pixels.ravel(), FRAMES[0].ravel())[0, 1] > 0.999
    with_holes = add_outlier_pixels(frames[0], invalid_value)
    assert (decode_image(with_holes, scale=value_range).pixels[..., 0] != pixels).sum() <= 20


def test_learned_range_is_fixed_and_refuses_other_scales():
    value_range = estimate_range([scale_frame(frame, 29_500, 30_010) for frame in FRAMES])
    usual, warm = (
        decode_image(scale_frame(FRAMES[0], low, low + 510), scale=value_range).pixels.mean()
        for low in (29_500, 29_550)
    )
    assert warm - usual == pytest.approx(50 * 255 / (value_range.high - value_range.low), abs=1)
    for other in (scale_frame(FRAMES[0], 20, 30, np.float32), to_png(FRAMES[0])):
        with pytest.raises(ImageError, match=f"another scale than the {value_range} of training"):
            decode_image(other, scale=value_range)


@given(bits=st.sampled_from([10, 12, 14]), outlier=st.sampled_from([20_000, 65_535]))
def test_outlier_pixels_and_one_full_range_file_do_not_change_the_bit_depth(bits, outlier):
    frames = [add_outlier_pixels(scale_frame(f, 0, 2**bits - 1), outlier) for f in FRAMES]
    full_range = scale_frame(FRAMES[0], 0, 65535)
    value_range = estimate_range([*frames, full_range])
    assert value_range.bits == bits
    for frame in (frames[0], full_range, FRAMES[0], FRAMES[0] / 255):
        assert (decode_image(frame, scale=value_range).pixels[..., 0] != FRAMES[0]).sum() <= 20


def test_outlier_pixels_do_not_hide_a_lower_bit_depth():
    frame = add_outlier_pixels(scale_frame(FRAMES[0], 0, 4095), 65535)
    with pytest.raises(ImageError, match="another scale than the 16 bits"):
        decode_image(frame, scale=ValueRange.from_bits(16))


def test_small_defect_above_the_bit_depth_saturates():
    frame = scale_frame(FRAMES[0], 0, 1023)
    frame[:20, :20] = 4000
    pixels = decode_image(frame, scale=ValueRange.from_bits(10)).pixels[..., 0]
    assert (pixels[:20, :20] == 255).all() and np.array_equal(pixels[20:], FRAMES[0][20:])


def test_ordinary_images_have_an_8_bit_range():
    assert estimate_range(FRAMES).bits == 8
    assert estimate_range([frame / np.float32(255) for frame in FRAMES]).bits == 8
