"""The default head. On whitened features, a token's error has three terms:

- local: what its nearest good tokens cannot reconstruct;
- layout: what a linear model of the whole tile cannot reconstruct;
- hue: how far its colour is from that of its nearest good tokens.

The MRFT reconstructs the error map that a good part would have in the same pose and lighting. The
first two terms are divided by a power of that map, so a glint or an edge does not hide a defect.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from faultline.models.encoder import CHROMA_CHANNELS
from faultline.models.mrft import memory_bank
from faultline.models.mrft.layout import compute_layout_residuals
from faultline.models.mrft.network import MRFT
from faultline.recipe import MrftSettings

MEMORY_DIMENSIONS = 256  # the leading components; the others count as residual
_FORMAT_2_LAYOUT_WIDTH = 24
_DIFFICULTY_EXPONENT = 0.3
_SATURATION_WEIGHT = 0.15  # relative to hue: edges and exposure change the saturation
_HUE_TAPER = 0.01
_MAX_HUE_ERROR = 5.0
_MAX_LOG_EXPECTED_ERROR = 2.0
_MARKED_CHROMA_SCALE = 50.0  # a 20° hue shift is then about a good token's residual


class Memory(NamedTuple):
    tokens: Tensor  # (size, MEMORY_DIMENSIONS)
    chroma: Tensor  # (size, CHROMA_CHANNELS)
    residuals: Tensor  # (size,): each token's own, from the other images


class Terms(NamedTuple):
    """Each is (batch, rows, columns); `layout` is on the coarse grid."""

    local: Tensor
    hue: Tensor
    layout: Tensor


class SlimHead(nn.Module):
    def __init__(self, settings: MrftSettings, shape: Sequence[int], member_count: int) -> None:
        super().__init__()
        rows, columns, channel_count = shape
        feature_count = channel_count - CHROMA_CHANNELS
        self.width = settings.width
        self.mean: Tensor = nn.Buffer(torch.zeros(feature_count))
        self.whitening: Tensor = nn.Buffer(torch.zeros(feature_count, feature_count))
        self.memory: Tensor = nn.Buffer(torch.zeros(0))
        self.memory_chroma: Tensor = nn.Buffer(torch.zeros(0))
        self.memory_residuals: Tensor = nn.Buffer(torch.zeros(0))
        # A model in format 2 stores no projection, and gets this one.
        self.layout_projection: Tensor = nn.Buffer(
            torch.eye(self.width, min(self.width, _FORMAT_2_LAYOUT_WIDTH))
        )
        self.layout_mean: Tensor = nn.Buffer(torch.zeros(0))
        self.layout_basis: Tensor = nn.Buffer(torch.zeros(0))
        self.coarse_scale: Tensor = nn.Buffer(torch.ones(()))
        self.local_weight: Tensor = nn.Buffer(torch.ones(()))
        self.layout_weights: Tensor = nn.Buffer(torch.zeros(0))  # for each coarse token
        self.mrft_weight: Tensor = nn.Buffer(torch.ones(()))
        self.hue_weight: Tensor = nn.Buffer(torch.ones(()))
        self.hue_limit: Tensor = nn.Buffer(torch.ones(()))
        self.marked_tokens: Tensor = nn.Buffer(torch.zeros(0))  # from images marked good
        coarse_grid = math.ceil(rows / 2), math.ceil(columns / 2)
        self.members = nn.ModuleList(
            MRFT(settings, coarse_grid, settings.width, 1) for _ in range(member_count)
        )

    def forward(self, features: Tensor) -> Tensor:  # (batch, rows, columns, channels)
        whitened, chroma = self.whiten(features), features[..., -CHROMA_CHANNELS:]
        residuals, local, hue = compare_with_memory(
            whitened[..., :MEMORY_DIMENSIONS],
            whitened[..., MEMORY_DIMENSIONS:].square().sum(-1),
            chroma,
            Memory(self.memory, self.memory_chroma, self.memory_residuals),
        )
        coarse = self.pool_tokens(whitened)
        layout = self.compute_layout_errors(coarse, self.layout_mean, self.layout_basis)
        errors = self.fuse_terms(Terms(local, hue, layout), self.members[0](coarse)[..., 0])
        if not len(self.marked_tokens):
            return errors
        # Only a token that a marked one explains better than the memory does is discounted.
        distances = memory_bank.compute_nearest_distances(
            join_chroma(whitened, chroma), self.marked_tokens
        )
        return errors * (distances / (residuals + 1e-6)).clamp(max=1)

    def whiten(self, features: Tensor, dimension_count: int | None = None) -> Tensor:
        return (features[..., :-CHROMA_CHANNELS] - self.mean) @ self.whitening[:, :dimension_count]

    def pool_tokens(self, whitened: Tensor) -> Tensor:
        """Returns the coarse grid: half the resolution, and the first `width` components."""
        pooled = downsample(whitened[..., : self.width].permute(0, 3, 1, 2))
        return pooled.permute(0, 2, 3, 1) * self.coarse_scale

    def compute_layout_errors(self, coarse: Tensor, mean: Tensor, basis: Tensor) -> Tensor:
        """Returns each coarse token's squared residual from the layout of `mean` and `basis`."""
        residuals = compute_layout_residuals(coarse @ self.layout_projection, mean, basis)
        return residuals.square().sum(-1)

    def compute_error(self, member: nn.Module, inputs: Tensor, target: Tensor) -> Tensor:
        return (member(inputs)[..., 0] - target).square()

    def sum_residual_terms(self, terms: Terms) -> Tensor:
        layout = _upsample(self.layout_weights * terms.layout, terms.local.shape)
        return self.local_weight * terms.local + layout

    def fuse_terms(self, terms: Terms, log_expected_errors: Tensor | None = None) -> Tensor:
        """`log_expected_errors` is the MRFT's output, on the coarse grid."""
        errors = self.sum_residual_terms(terms)
        if log_expected_errors is not None:
            bounded = log_expected_errors.clamp(-_MAX_LOG_EXPECTED_ERROR, _MAX_LOG_EXPECTED_ERROR)
            errors = errors * torch.exp(-self.mrft_weight * _upsample(bounded, errors.shape))
        return errors + self.hue_weight * (terms.hue / self.hue_limit - 1).clamp(0, _MAX_HUE_ERROR)


def downsample(values: Tensor) -> Tensor:
    """From (batch, channels, rows, columns) to the coarse grid, whose token i is at token 2i."""
    return F.avg_pool2d(values, 3, 2, 1, count_include_pad=False)


def _upsample(coarse: Tensor, shape: Sequence[int]) -> Tensor:
    padded = F.pad(coarse[:, None], (0, 1, 0, 1), mode="replicate")
    size = 2 * coarse.shape[1] + 1, 2 * coarse.shape[2] + 1
    upsampled = F.interpolate(padded, size, mode="bilinear", align_corners=True)
    return upsampled[:, 0, : shape[1], : shape[2]]


def compare_with_memory(
    tokens: Tensor, outer_residuals: Tensor, chroma: Tensor, memory: Memory
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the residuals, the local term and the hue term, each (batch, rows, columns).

    `outer_residuals` are the squared lengths in the components that `tokens` lacks.
    """
    shape = outer_residuals.shape
    tokens, chroma = tokens.flatten(0, 2), chroma.flatten(0, 2)[:, None]
    neighbours = memory_bank.find_neighbours(tokens, memory.tokens)
    inner_residuals = memory_bank.compute_local_residuals(tokens, memory.tokens, neighbours)
    residuals = inner_residuals.reshape(shape) + outer_residuals
    # Where good tokens have high residuals, a high residual is weaker evidence.
    difficulty = neighbours.compute_mean(memory.residuals[neighbours.indices]).reshape(shape) + 1e-6
    neighbour_chroma = memory.chroma[neighbours.indices]
    saturation = (chroma.norm(dim=-1) - neighbour_chroma.norm(dim=-1)).square()
    hue = (chroma - neighbour_chroma).square().sum(-1) - (1 - _SATURATION_WEIGHT) * saturation
    hue = hue + _HUE_TAPER * (1 / neighbours.memberships - 1)
    hue = _remove_thin_features(hue.amin(-1).clamp(min=0).reshape(shape))
    return residuals, residuals / difficulty**_DIFFICULTY_EXPONENT, hue


def join_chroma(whitened: Tensor, chroma: Tensor) -> Tensor:
    return torch.cat([whitened, _MARKED_CHROMA_SCALE * chroma], -1)


def _remove_thin_features(values: Tensor) -> Tensor:
    """A 2×2 morphological opening. A token on an edge mixes two colours into a third."""
    eroded = -F.max_pool2d(-values[:, None], 2, 1)
    return F.max_pool2d(F.pad(eroded, (1, 1, 1, 1)), 2, 1)[:, 0]
