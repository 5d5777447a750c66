import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import faultline
from faultline.linear_algebra import solve_positive_definite
from faultline.models.mrft.memory_bank import compute_local_residuals, find_neighbours
from tests.helpers import SMALL_RECIPE, make_image

COLOURS = [(200, 60, 50), (60, 170, 70)]


def draw_bottle(seed, content, label):
    """In a good part, `content` equals `label`: a square for red, and a disc for green."""
    rng = np.random.default_rng(seed)
    pixels = make_image("board", f"bottle{seed % 4}")[:, 64:448].copy()
    cv2.rectangle(pixels, (20, 20), (180, 360), COLOURS[content], -1)
    cv2.rectangle(pixels, (270, 250), (370, 350), (235,) * 3, -1)
    if label:
        cv2.circle(pixels, (320, 300), 30, (20,) * 3, -1)
    else:
        cv2.rectangle(pixels, (292, 272), (348, 328), (20,) * 3, 6)
    pixels = np.roll(pixels, rng.integers(-2, 3, 2), (0, 1)) * rng.normal(1, 0.03)
    return (pixels + rng.normal(0, 2, pixels.shape)).clip(0, 255).astype(np.uint8)


def shift_hue(pixels, degrees):
    hsv = cv2.cvtColor(pixels / np.float32(255), cv2.COLOR_RGB2HSV)
    hsv[..., 0] = (hsv[..., 0] + degrees) % 360
    return cv2.convertScaleAbs(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB), alpha=255)


@pytest.fixture(scope="module")
def bottle():
    return faultline.fit([draw_bottle(n, n % 2, n % 2) for n in range(32)], **SMALL_RECIPE)


@given(st.integers(0, 2**32), st.integers(1, 12))
def test_the_solver_agrees_with_lapack(seed, size):
    factor, right_side = np.split(np.random.default_rng(seed).normal(size=(size, 22)), [20], 1)
    matrix = factor @ factor.T
    actual = solve_positive_definite(matrix, right_side, np.eye(size))
    np.testing.assert_allclose(actual, np.linalg.solve(matrix, right_side), atol=1e-8)


def test_the_residual_is_the_distance_from_the_neighbours_plane():
    memory = torch.tensor([[0.0, 0, 0], [4, 0, 0], [0, 4, 0], [99, 99, 99]])
    token = torch.tensor([[1.0, 1, 3]])
    residuals = compute_local_residuals(token, memory, find_neighbours(token, memory))
    assert residuals.item() == pytest.approx(9, rel=0.01)


def test_the_residual_is_continuous_where_neighbours_change():
    generator = torch.Generator().manual_seed(0)
    memory, (start, end) = torch.randn(302, 32, generator=generator).split([300, 2])
    tokens = torch.lerp(start, end, torch.linspace(0, 1, 4000)[:, None])
    residuals = compute_local_residuals(tokens, memory, find_neighbours(tokens, memory))
    assert residuals.log().diff().abs().max() < 0.02


@pytest.mark.parametrize("degrees", [-20, 20])
def test_a_hue_shift_never_passes_whole_or_local(bottle, degrees):
    good = draw_bottle(100, 0, 0)
    shifted, local = shift_hue(good, degrees), good.copy()
    local[140:240, 50:150] = shifted[140:240, 50:150]
    assert bottle.inspect(shifted).verdict == "reject"
    (region, *_) = bottle.inspect(local).regions
    assert region.x < 100 < region.x + region.width and region.y < 190 < region.y + region.height


@pytest.mark.parametrize("gain", [0.9, 1.1])
def test_a_change_of_exposure_stays_far_below_a_hue_shift(bottle, gain):
    good = draw_bottle(100, 0, 0)
    relit = bottle.inspect(cv2.convertScaleAbs(good, alpha=gain))
    assert relit.score < bottle.inspect(shift_hue(good, 20)).score / 5


def test_normal_components_in_a_wrong_combination_are_rejected(bottle):
    for content in (0, 1):
        assert bottle.inspect(draw_bottle(100 + content, content, 1 - content)).verdict == "reject"
