"""A linear model of a whole tile, which detects normal components in a wrong arrangement."""

import torch
from torch import Tensor

from faultline.models.whitening import fit_whitening

_MAX_RANK = 192
_RIDGE = 0.03  # of a tile's mean squared distance from the mean tile


def fit_layout(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean tile and a basis B, such that BᵀB is the ridge regression on `tiles`."""
    mean = tiles.mean(0)
    centred = (tiles - mean).flatten(1)
    variances, mixtures = torch.linalg.eigh(centred @ centred.T)
    scales = (variances.clamp(min=0) + _RIDGE * variances.mean() + 1e-9).rsqrt()
    return mean, (mixtures * scales)[:, -_MAX_RANK:].T @ centred


def fit_layout_projection(tiles: Tensor, folds: Tensor) -> Tensor:
    """Returns the whitening of the held-out residuals. `folds` has each tile's fold.

    The leading components of a token mostly encode its position, which the layout explains. What
    is left of them is small, so without whitening a deviation in them would count for little.
    """
    residuals = compute_held_out_residuals(tiles, folds).flatten(0, 2)
    variance = residuals.square().mean().clamp(min=1e-12)
    return fit_whitening(residuals.T @ residuals / (len(residuals) * variance))


def compute_held_out_residuals(tiles: Tensor, folds: Tensor) -> Tensor:
    """Returns each tile's residuals from the layout of the tiles in the other `folds`."""
    residuals = torch.empty_like(tiles)
    for fold in folds.unique():
        layout = fit_layout(tiles[folds != fold])
        residuals[folds == fold] = compute_layout_residuals(tiles[folds == fold], *layout)
    return residuals


def compute_layout_residuals(tiles: Tensor, mean: Tensor, basis: Tensor) -> Tensor:
    """`tiles` is (batch, rows, columns, dimensions)."""
    centred = tiles - mean
    return centred - (centred.flatten(1) @ basis.T @ basis).reshape(centred.shape)
