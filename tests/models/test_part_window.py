import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import faultline
from faultline.images.metadata import read_metadata
from faultline.images.pose import (
    build_thumbnail_grid,
    estimate_pose,
    make_thumbnail,
    segment_foreground,
)
from faultline.models.part_window import plan_part_window
from tests.helpers import SMALL_RECIPE, make_image

SIDE = 320
DEFECT_POSITION = (160, 190)  # on the upright bolt


def draw_bolt(degrees, seed=0, shift=(0, 0), has_defect=False):
    """Returns a bolt on an unevenly lit background, and the position of DEFECT_POSITION."""
    layer = np.zeros((SIDE, SIDE, 3), np.float32)
    cv2.rectangle(layer, (146, 70), (174, 255), (-110,) * 3, -1)
    cv2.rectangle(layer, (128, 60), (192, 92), (-130,) * 3, -1)
    if has_defect:
        cv2.circle(layer, DEFECT_POSITION, 8, (10,) * 3, -1)
    transform = cv2.getRotationMatrix2D((SIDE / 2, SIDE / 2), degrees, 1.0)
    transform[:, 2] += shift
    background = np.linspace(170, 215, SIDE)[:, None, None]
    noise = np.random.default_rng(seed).normal(0, 2, layer.shape)
    pixels = background + noise + cv2.warpAffine(layer, transform, (SIDE, SIDE))
    return pixels.clip(0, 255).astype(np.uint8), transform @ (*DEFECT_POSITION, 1)


def plan_window(images):
    return plan_part_window([read_metadata(image) for image in images], 1.0)


def contains(region, x, y):
    return region.x <= x <= region.x + region.width and region.y <= y <= region.y + region.height


@pytest.fixture(scope="module")
def bolt():
    return faultline.fit([draw_bolt(n * 137, n)[0] for n in range(24)], **SMALL_RECIPE)


@given(st.floats(0, 360), st.tuples(st.integers(-30, 30), st.integers(-30, 30)))
def test_the_direction_points_from_the_head_to_the_tip(degrees, shift):
    grid = build_thumbnail_grid((SIDE, SIDE))
    contrast = segment_foreground(make_thumbnail(draw_bolt(degrees, shift=shift)[0]), grid)
    expected = np.sin(np.radians(degrees)), np.cos(np.radians(degrees))
    assert estimate_pose(contrast, grid).direction @ expected > np.cos(np.radians(2))


def test_the_window_follows_only_the_motion_of_good_parts():
    assert plan_window(draw_bolt(0, n)[0] for n in range(12)).motion == "fixed"
    shifted = (draw_bolt(0, n, (14 * n - 77, 0))[0] for n in range(12))
    assert plan_window(shifted).motion == "translation"
    assert plan_window(draw_bolt(50 * n, n)[0] for n in range(4)).motion == "rotation"


def test_a_large_part_or_a_small_set_has_no_window():
    assert plan_window(make_image(seed=f"train{n}") for n in range(12)) is None
    assert plan_window(draw_bolt(0, n)[0] for n in range(4)) is None


def test_a_defect_is_located_in_the_frame_at_any_pose(bolt):
    assert bolt.card.encoding.part_window.motion == "rotation"
    for degrees in (20, 115, 250):
        pixels, position = draw_bolt(degrees, 99, (25, -15), has_defect=True)
        inspection = bolt.inspect(pixels)
        assert inspection.verdict == "reject" and contains(inspection.regions[0], *position)
        assert inspection.score > 2 * bolt.inspect(draw_bolt(degrees, 99, (25, -15))[0]).score


def test_an_object_outside_the_window_is_rejected(bolt):
    inspection = bolt.inspect(cv2.circle(draw_bolt(0, 99)[0], (30, 280), 9, (60,) * 3, -1))
    assert inspection.verdict == "reject" and contains(inspection.regions[0], 30, 280)


def test_a_frame_without_the_part_is_rejected(bolt):
    assert bolt.inspect(draw_bolt(0, 99, (999, 0))[0]).verdict == "reject"


def test_a_saved_model_keeps_its_window(bolt, tmp_path):
    bolt.save(tmp_path)
    pixels = draw_bolt(70, 99, has_defect=True)[0]
    assert faultline.load(tmp_path).inspect(pixels) == bolt.inspect(pixels)
