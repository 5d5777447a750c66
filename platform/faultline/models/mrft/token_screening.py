"""Keeps anomalous tokens of the "good" images out of the head.

A faint defect does not make its image an outlier, but it would still hide every defect like it. So
the tokens with the highest held-out errors are not learned, whichever image they are in.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from faultline.models.mrft.layout import compute_held_out_residuals
from faultline.models.mrft.slim_head import downsample

_ERROR_LIMIT = 1.2  # relative to the median image's highest error


def find_anomalous_tokens(errors: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """From each image's held-out errors to a mask, which includes the adjacent tokens."""
    limit = _ERROR_LIMIT * torch.stack([values.max() for values in errors.values()]).quantile(0.5)
    return {image: F.max_pool2d(values, 3, 1, 1) > limit for image, values in errors.items()}


def inpaint_tiles(tiles: Tensor, previous_tiles: Tensor, masks: Tensor, folds: Tensor) -> Tensor:
    """Replaces the masked tokens of coarse `tiles` with their held-out layout reconstruction.

    `previous_tiles` is the last result, or `tiles`. `masks` is on the fine grid.
    """
    reconstructions = previous_tiles - compute_held_out_residuals(previous_tiles, folds)
    return torch.lerp(tiles, reconstructions, downsample(masks.float())[..., None])
