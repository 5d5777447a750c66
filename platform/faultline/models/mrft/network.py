"""The multi-scale reconstruction fusion transformer (MRFT), and the published head."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from faultline.models.views import Shape
from faultline.recipe import MrftSettings


class Stage(nn.Module):
    def __init__(self, settings: MrftSettings) -> None:
        super().__init__()
        width, hidden = settings.width, settings.width * settings.feed_forward
        self.heads, self.is_slim = settings.heads, settings.variant == "slim"
        self.norm, self.qkv, self.mix = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        last = nn.Linear(hidden, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width) if self.is_slim else nn.Identity(),
            nn.Linear(width, hidden),
            nn.GELU(),
            last,
        )
        if self.is_slim:  # a stage that starts as the identity trains in a few hundred steps
            for parameter in (*self.mix.parameters(), *last.parameters()):
                nn.init.zeros_(parameter)

    def apply_attention(self, z: Tensor) -> Tensor:
        q, k, v = self.qkv(z).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v)
        return self.mix(attended.transpose(1, 2).flatten(2))

    def forward(self, z: Tensor) -> Tensor:  # (batch, tokens, width)
        if not self.is_slim:
            return self.norm(z + self.apply_attention(z)) + self.feed_forward(z)
        z = z + self.apply_attention(self.norm(z))
        return z + self.feed_forward(z)


class MRFT(nn.Module):
    """ẑ = Σ αᵢ zᵢ over three stages, with zᵢ = fᵢ(zᵢ₋₁) and Σ αᵢ = 1."""

    def __init__(
        self, settings: MrftSettings, grid: Shape, channels: int, output_channels: int | None = None
    ) -> None:
        super().__init__()
        self.is_slim = settings.variant == "slim"
        self.into = nn.Identity() if self.is_slim else nn.Linear(channels, settings.width)
        self.positions = nn.Parameter(
            _build_sine_positions(grid, settings.width), requires_grad=self.is_slim
        )
        self.stages = nn.ModuleList(Stage(settings) for _ in range(3))
        self.fusion = nn.Parameter(torch.zeros(3))
        self.out = nn.Linear(settings.width, output_channels or channels)
        if self.is_slim:
            nn.init.constant_(self.out.weight, 1 / settings.width)
            nn.init.zeros_(self.out.bias)

    def forward(self, tokens: Tensor) -> Tensor:  # (batch, rows, columns, channels)
        z = self.into(tokens.flatten(1, 2)) + self.positions
        fused = -self.positions if self.is_slim else 0
        for alpha, stage in zip(self.fusion.softmax(0), self.stages, strict=True):
            z = stage(z)
            fused = fused + alpha * z
        return self.out(fused).reshape(*tokens.shape[:3], -1)


class PublishedHead(nn.Module):
    """The paper's head: one MRFT for each layer, and a weighted sum of 1 − cos(z, ẑ)."""

    def __init__(
        self, settings: MrftSettings, shape: Sequence[int], member_count: int, layer_count: int
    ) -> None:
        super().__init__()
        rows, columns, channels = shape
        self.weights = settings.layer_weights or (1 / layer_count,) * layer_count
        self.members = nn.ModuleList(
            nn.ModuleList(
                MRFT(settings, (rows, columns), channels // layer_count) for _ in range(layer_count)
            )
            for _ in range(member_count)
        )

    def scale_features(self, features: Tensor) -> Tensor:
        return features * (features.shape[-1] / len(self.weights)) ** 0.5  # to a variance of one

    def compute_error(self, member: nn.Module, corrupted: Tensor, target: Tensor) -> Tensor:
        inputs, targets = (tokens.chunk(len(self.weights), -1) for tokens in (corrupted, target))
        # 1 − cos, as half a squared distance: the direct form loses precision in bf16.
        errors = [
            weight
            / 2
            * (F.normalize(mrft(x).float(), dim=-1) - F.normalize(y, dim=-1)).square().sum(-1)
            for weight, mrft, x, y in zip(
                self.weights, member.children(), inputs, targets, strict=True
            )
        ]
        return torch.stack(errors).sum(0)

    def forward(self, features: Tensor, member_index: int | None = None) -> Tensor:
        z = self.scale_features(features)
        members = self.members if member_index is None else [self.members[member_index]]
        return torch.stack([self.compute_error(m, z, z) for m in members]).mean(0)


def _build_sine_positions(grid: Shape, width: int) -> Tensor:
    rates = 1.5 * torch.exp(-torch.linspace(0, 3.2, width // 4))  # periods of 4 to 100 tokens
    rows, columns = torch.meshgrid(torch.arange(grid[0]), torch.arange(grid[1]), indexing="ij")
    waves = [
        wave(axis.reshape(-1, 1) * rates)
        for axis in (rows, columns)
        for wave in (torch.sin, torch.cos)
    ]
    return 1.5 * torch.cat(waves, 1)[:, torch.randperm(width)]
