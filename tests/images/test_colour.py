import numpy as np
import pytest

from faultline.images.colour import ColourBaseline, describe_colour_mismatch, measure_colour
from faultline.images.decode import decode_image
from faultline.images.metadata import read_metadata
from tests.helpers import make_image

FRAME = make_image("board", "x", "foreign body")


def describe_frame(training_images, frame):
    baseline = ColourBaseline.from_statistics([read_metadata(i).colour for i in training_images])
    return describe_colour_mismatch(baseline, measure_colour(decode_image(frame).pixels))


def make_bayer_mosaic(pixels):
    rows, columns = np.indices(pixels.shape[:2])
    return pixels[rows, columns, rows % 2 + columns % 2]


@pytest.mark.parametrize(
    ("frame", "expected_message"),
    [(FRAME[..., 1], "monochrome"), (make_bayer_mosaic(FRAME), "Bayer"), (FRAME[..., ::-1], "BGR")],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_pixel_format_is_named(frame, expected_message):
    assert expected_message in describe_frame([make_image("board", n) for n in range(5)], frame)


def test_matching_pixel_format_is_not_reported():
    training_images = [make_image("board", n) for n in range(5)]
    for frame in (FRAME, FRAME // 2):
        assert describe_frame(training_images, frame) is None
    assert describe_frame([image[..., 1] for image in training_images], FRAME[..., 1]) is None
