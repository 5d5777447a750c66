import cv2
import numpy as np
import torch

import faultline
from faultline.models.mrft.layout import compute_held_out_residuals, fit_layout_projection
from faultline.models.mrft.token_screening import find_anomalous_tokens, inpaint_tiles
from tests.helpers import SMALL_RECIPE, make_image


def draw_spotted_board(seed):
    centre = np.random.default_rng(seed).integers(100, 280, 2).tolist()
    return cv2.circle(make_image("board", f"spot{seed}").copy(), centre, 14, (90, 90, 90), -1)


def make_tiles(count=40):
    """Coarse tiles of rank 2, with noise that is 10 times larger in the first channel."""
    generator = torch.Generator().manual_seed(0)
    weights, basis, noise = (
        torch.randn(shape, generator=generator) for shape in ((count, 2), (2, 256), (count, 256))
    )
    noise = noise.reshape(count, 8, 8, 4) * torch.tensor([0.1, 0.01, 0.01, 0.01])
    return (weights @ basis).reshape(count, 8, 8, 4) + noise, torch.arange(count) % 4


def test_defects_in_images_that_are_not_set_aside_do_not_hide_their_kind(monkeypatch):
    images = [make_image("board", f"train{n}") for n in range(24)]
    images += map(draw_spotted_board, range(7))

    def compute_raw_score():
        inspector = faultline.fit(images, **SMALL_RECIPE, training={"set_aside": 0.01})
        scores = [inspector.inspect(draw_spotted_board(seed)).score for seed in range(20, 24)]
        return np.median(scores) * inspector.card.thresholds.reject

    screened_score = compute_raw_score()
    monkeypatch.setattr("faultline.models.mrft.token_screening._ERROR_LIMIT", np.inf)
    assert screened_score > 1.5 * compute_raw_score()


def test_only_a_peak_above_the_usual_one_and_its_neighbours_are_masked():
    errors = {image: torch.ones(1, 6, 6) for image in range(5)}
    errors[3][0, 2, 4] = 2
    masks = find_anomalous_tokens(errors)
    assert [int(mask.sum()) for mask in masks.values()] == [0, 0, 0, 9, 0]
    assert masks[3][0, 1:4, 3:6].all()


def test_inpainting_removes_a_defect_and_changes_nothing_else():
    tiles, folds = make_tiles()
    defective, masks = tiles.clone(), torch.zeros(40, 16, 16, dtype=torch.bool)
    defective[5, 3, 3] += 3
    masks[5, 5:8, 5:8] = True
    inpainted = inpaint_tiles(defective, defective, masks, folds)
    assert (inpainted - tiles)[5, 3, 3].abs().max() < 0.5
    assert torch.equal(inpainted[6:], tiles[6:])


def test_the_projection_weights_a_steady_channel_more():
    tiles, folds = make_tiles()
    gains = fit_layout_projection(tiles, folds).norm(dim=1)
    assert gains[1:].min() > 3 * gains[0]
    assert compute_held_out_residuals(tiles, folds).std() < 0.1 * tiles.std()
