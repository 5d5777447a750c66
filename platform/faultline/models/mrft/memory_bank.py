"""A memory bank of good tokens, and the locally linear reconstruction of a token from it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from faultline.linear_algebra import solve_positive_definite

_NEIGHBOUR_COUNT = 15
SEARCH_DIMENSIONS = 128  # the leading components, in which neighbours are searched
_RIDGE = 0.02  # of the mean squared distance to the neighbours
_TAPER_SLOPE = 3.0  # the taper covers the last third of the range of distances
_TAPER_RIDGE = 0.5
_CORESET_ROUNDS = 16


class Neighbours(NamedTuple):
    indices: Tensor  # (tokens, count), in the memory bank
    # From 1 down to 0 for a neighbour that is about to be replaced by the next nearest. Without
    # this taper, the rounding of bf16 features can swap neighbours and change a score by 5%.
    memberships: Tensor

    def compute_mean(self, values: Tensor) -> Tensor:
        """Returns the weighted mean of `values`, which is (tokens, count)."""
        return (self.memberships * values).sum(-1) / self.memberships.sum(-1)


def compute_nearest_distances(tokens: Tensor, memory: Tensor) -> Tensor:
    """Returns each token's squared distance to its nearest neighbour in `memory`."""
    nearest = _compute_relative_distances(tokens, memory).amin(-1)
    return (nearest.float() + tokens.float().square().sum(-1)).clamp(min=0)


def find_neighbours(tokens: Tensor, memory: Tensor) -> Neighbours:
    """`tokens` is (tokens, dimensions)."""
    all_distances = _compute_relative_distances(
        tokens[:, :SEARCH_DIMENSIONS], memory[:, :SEARCH_DIMENSIONS]
    )
    distances, indices = all_distances.topk(min(_NEIGHBOUR_COUNT + 1, len(memory)), largest=False)
    margins = distances[:, -1:] - distances[:, :-1]
    memberships = _TAPER_SLOPE * (margins + 1e-6) / (margins[:, :1] + 1e-6)
    return Neighbours(indices[:, :-1], memberships.clamp(1e-4, 1.0))


def compute_local_residuals(tokens: Tensor, memory: Tensor, neighbours: Neighbours) -> Tensor:
    """Returns min ‖z − Σ wᵢ nᵢ‖² over Σ wᵢ = 1, for each token z and its neighbours nᵢ."""
    offsets = memory[neighbours.indices] - tokens[:, None]
    gram = offsets @ offsets.transpose(1, 2)
    identity = torch.eye(gram.shape[-1], device=gram.device)
    mean_distances = neighbours.compute_mean((gram * identity).sum(-1))[:, None] + 1e-6
    ridges = mean_distances * (_RIDGE + _TAPER_RIDGE * (1 / neighbours.memberships - 1))
    weights = solve_positive_definite(
        gram + ridges[..., None] * identity, torch.ones_like(gram[..., :1]), identity
    )
    weights = weights / weights.sum(-2, keepdim=True)
    return (weights * (gram @ weights)).sum((-2, -1)).clamp(min=0)


def select_coreset(candidates: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """Returns the indices of up to `size` tokens that cover the rest: batched k-means++ seeding."""
    if len(candidates) <= size:
        return torch.arange(len(candidates))
    distances, selections = torch.full((len(candidates),), 1e9), []
    for count in map(len, torch.arange(size).chunk(_CORESET_ROUNDS)):
        selections.append(torch.multinomial(distances + 1e-9, count, generator=generator))
        new_distances = compute_nearest_distances(candidates, candidates[selections[-1]])
        distances = torch.minimum(distances, new_distances.cpu())
    return torch.cat(selections)


def _compute_relative_distances(tokens: Tensor, memory: Tensor) -> Tensor:
    """Squared distances, less each token's own squared length."""
    return F.linear(tokens, -2 * memory, memory.square().sum(-1))
