"""The slim head of models stored in format 1. It only scores; nothing trains it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from faultline.models.mrft.memory_bank import compute_nearest_distances
from faultline.models.mrft.network import MRFT
from faultline.recipe import MrftSettings

_MEMORY_WEIGHT = 1 / 3


class Format1Head(nn.Module):
    def __init__(self, settings: MrftSettings, shape: Sequence[int], member_count: int) -> None:
        super().__init__()
        rows, columns, channel_count = shape
        self.mean: Tensor = nn.Buffer(torch.zeros(channel_count))
        self.scale: Tensor = nn.Buffer(torch.ones(()))
        self.trust: Tensor = nn.Buffer(torch.ones(()))  # below 1 for a small training set
        self.basis: Tensor = nn.Buffer(torch.zeros(channel_count, settings.width))
        self.memory: Tensor = nn.Buffer(torch.zeros(0, settings.width))
        self.pardoned: Tensor = nn.Buffer(torch.zeros(0, channel_count))  # from images marked good
        self.members = nn.ModuleList(
            MRFT(settings, (rows, columns), settings.width) for _ in range(member_count)
        )

    def forward(self, features: Tensor) -> Tensor:
        """PCA residual + trust × (reconstruction error + weighted nearest-neighbour distance)."""
        centred = (features - self.mean) * self.scale
        z = centred @ self.basis
        errors = torch.stack([(m(z).float() - z).square().sum(-1) for m in self.members]).mean(0)
        if len(self.memory):
            errors = errors + _MEMORY_WEIGHT * compute_nearest_distances(z, self.memory)
        errors = self.trust * errors + (centred - z @ self.basis.T).square().sum(-1)
        if len(self.pardoned):
            errors = torch.minimum(errors, compute_nearest_distances(centred, self.pardoned))
        return errors
