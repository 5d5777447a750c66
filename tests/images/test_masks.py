import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from faultline.images.decode import to_jpeg, to_png
from faultline.images.masks import decode_mask, is_mask_image
from tests.helpers import make_image

CLASSES = np.zeros((64, 64), np.uint8)
CLASSES[8:24, 8:24], CLASSES[8:24, 24:36], CLASSES[40:56, 30:50] = 1, 2, 3
COLOURS = st.tuples(*[st.integers(0, 255)] * 3)


def test_every_value_encoding_gives_the_same_mask():
    mask = np.zeros((40, 40), np.uint8)
    mask[10:30, 10:30] = 1
    transparent_layer = np.dstack([mask * 0] * 3 + [mask * 255])
    for values in (
        mask,
        mask * 5,
        mask * 255,
        mask.astype(np.uint16) * 65535,
        np.dstack([mask * 128, mask * 0, mask * 0]),
        transparent_layer,
    ):
        assert np.array_equal(decode_mask(to_png(values)), mask)
    assert (decode_mask(to_png(cv2.GaussianBlur(mask * 255, (0, 0), 1))) != mask).sum() <= 4


@given(st.lists(COLOURS, min_size=4, max_size=4, unique=True), st.booleans())
def test_class_colours_on_any_background_give_the_binary_mask(palette, is_background_black):
    if is_background_black and (0, 0, 0) not in palette:
        palette[0] = (0, 0, 0)
    if 0 < max(palette[0]) <= 8:
        palette[0] = (68, 1, 84)  # a nearly black background is read as black
    data = to_png(np.array(palette, np.uint8)[CLASSES])
    assert np.array_equal(decode_mask(data, may_be_inverted=True), CLASSES > 0)


@pytest.mark.parametrize("encode", [to_jpeg, lambda v: to_png(cv2.GaussianBlur(v, (0, 0), 1))])
def test_dark_class_survives_compression_and_soft_edges(encode):
    values = np.array([0, 255, 255, 60], np.uint8)[CLASSES]
    assert (decode_mask(encode(values)) != (CLASSES > 0)).sum() <= 12


def test_white_is_set_unless_the_mask_may_be_inverted():
    data = to_png(CLASSES == 0)
    assert np.array_equal(decode_mask(data), CLASSES == 0)
    assert np.array_equal(decode_mask(data, may_be_inverted=True), CLASSES > 0)


@pytest.mark.parametrize(
    ("colour", "expected"), [((0, 0, 0), False), ((255, 255, 255), True), ((68, 1, 84), False)]
)
def test_uniform_mask_is_set_only_if_white(colour, expected):
    data = to_png(np.full((8, 8, 3), colour, np.uint8))
    assert (decode_mask(data, may_be_inverted=True) == expected).all()


def test_photograph_is_not_a_mask_image():
    assert is_mask_image(to_png(CLASSES * 80)) and not is_mask_image(to_png(make_image()))
