"""The frozen networks from a tile's pixels to its features, each compiled as one graph."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from faultline.errors import UsageError
from faultline.models.views import WindowLayout

_DARK_LEVEL = 20.0  # added to the brightness, since a dark pixel's colour is mostly noise
_NEUTRAL_CHROMA = 0.15  # a colour much weaker than this counts as grey


class Normalise(nn.Module):
    """Normalises 8-bit pixels with the statistics of the backbone's pretraining."""

    def __init__(self, vit: Any) -> None:
        super().__init__()
        mean, deviation = (255 * torch.tensor(vit.pretrained_cfg[key]) for key in ("mean", "std"))
        self.mean = nn.Buffer(mean.view(3, 1, 1))
        self.deviation = nn.Buffer(deviation.view(3, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:  # (batch, height, width, 3)
        return (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.deviation


class Float32(nn.Module):
    """Keeps a layer out of bf16. OpenVINO's conversion finds it by the name `in_float32`."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.in_float32 = layer

    def forward(self, values: Tensor, **options: Any) -> Any:
        if not torch.is_autocast_enabled(values.device.type):  # OpenVINO misreads an autocast block
            return self.in_float32(values, **options)
        with torch.autocast(values.device.type, enabled=False):
            return self.in_float32(values, **options)


class StitchedViews(nn.Module):
    """MVPI: F = Σ wᵢ φ(viewᵢ) for each layer, pooled with its neighbours and normalised."""

    def __init__(
        self,
        vit: Any,
        layers: tuple[int, ...],
        views: WindowLayout,
        pooling: float,
        has_chroma: bool,
    ) -> None:
        super().__init__()
        self.vit, self.layers, self.views, self.pooling = vit, list(layers), views, pooling
        self.normalise, self.has_chroma = Normalise(vit), has_chroma
        self.view_weights = nn.Buffer(torch.from_numpy(views.compute_weights())[..., None])
        vit.blocks = vit.blocks[: layers[-1] + 1]
        # In these layers bf16 loses a smooth part's texture, and changes its score by up to 6%.
        vit.patch_embed.proj = Float32(vit.patch_embed.proj)
        vit.blocks[0].attn = Float32(vit.blocks[0].attn)

    def forward(self, pixels: Tensor) -> Tensor:
        image = self.normalise(pixels)
        patch = self.vit.patch_embed.patch_size[0]
        views = torch.cat(
            [image[..., rows, columns] for rows, columns in self.views.list_windows(patch)]
        )
        layers = self.vit.forward_intermediates(
            views,
            indices=self.layers,
            norm=True,
            stop_early=True,
            intermediates_only=True,
            output_fmt="NLC",
        )
        tokens = torch.cat(layers, -1)  # (views × batch, tokens, channels)
        tokens = tokens.reshape(len(self.view_weights), -1, *self.views.window, tokens.shape[-1])
        height, width = self.views.grid
        weighted_views = [
            F.pad(
                view * weight,
                (0, 0, columns.start, width - columns.stop, rows.start, height - rows.stop),
            )
            for view, weight, (rows, columns) in zip(
                tokens, self.view_weights, self.views.list_windows(), strict=True
            )
        ]
        grid = sum(weighted_views[1:], weighted_views[0])  # (batch, rows, columns, channels)
        pooled = F.avg_pool2d(grid.permute(0, 3, 1, 2), 3, 1, 1, count_include_pad=False)
        grid = (1 - self.pooling) * grid + self.pooling * pooled.permute(0, 2, 3, 1)
        features = F.normalize(grid.unflatten(-1, (len(self.layers), -1)), dim=-1).flatten(-2)
        if not self.has_chroma:
            return features
        return torch.cat([features, compute_chroma(pixels, patch)], -1)


def compute_chroma(pixels: Tensor, patch: int) -> Tensor:
    """Returns each patch's colour as a 2-vector that does not depend on the exposure.

    Its angle is the hue. Its length is 0 for grey and nearly 1 for any clear colour.
    """
    red, green, blue = F.avg_pool2d(pixels.permute(0, 3, 1, 2).float(), patch).unbind(1)
    opponents = torch.stack([(red - green) / 2**0.5, (red + green - 2 * blue) / 6**0.5], -1)
    chroma = opponents / ((red + green + blue)[..., None] / 3 + _DARK_LEVEL)
    return chroma / (chroma.square().sum(-1, keepdim=True) + _NEUTRAL_CHROMA**2).sqrt()


class ClassToken(nn.Module):
    def __init__(self, vit: Any) -> None:
        super().__init__()
        if getattr(vit, "cls_token", None) is None:
            raise UsageError("method 'ocformer' needs a backbone.name with a class token.")
        self.vit, self.normalise = vit, Normalise(vit)

    def forward(self, pixels: Tensor) -> Tensor:
        tokens: Tensor = self.vit.forward_features(self.normalise(pixels))
        return tokens[:, 0, None, None]  # (batch, 1, 1, channels)
