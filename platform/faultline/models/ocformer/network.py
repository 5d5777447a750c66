"""OCFormer: one-class classification of the whole image, from a frozen ViT's class token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from faultline.models.feature_extractors import ClassToken
from faultline.recipe import OcformerSettings

_GOOD_ERROR_DEVIATION = 0.2  # a good image's error is about 1, give or take this share


def instance_norm(latent: Tensor) -> Tensor:
    return F.layer_norm(latent, latent.shape[-1:])


class Member(nn.Module):
    """The trainable last layer, an instance norm, and one of the paper's three classifiers."""

    def __init__(self, settings: OcformerSettings, width: int) -> None:
        super().__init__()
        latent = settings.latent
        self.last_layer = nn.Linear(width, latent)
        self.two_way = None
        if settings.classifier == "mlp":
            self.two_way = nn.Sequential(nn.Linear(latent, latent), nn.ReLU(), nn.Linear(latent, 2))
        # The SVM and the KDE are both a weighted sum of Gaussian kernels.
        self.centres: Tensor = nn.Buffer(torch.zeros(0, latent))
        self.log_weights: Tensor = nn.Buffer(torch.zeros(0))
        self.gamma: Tensor = nn.Buffer(torch.ones(()))
        self.usual: Tensor = nn.Buffer(torch.tensor([0.0, 1.0]))  # held-out mean, deviation

    def compute_latent(self, token: Tensor) -> Tensor:
        return instance_norm(self.last_layer(token))

    def forward(self, token: Tensor) -> Tensor:
        """How far an image is from the good ones, in their own deviations."""
        latent = self.compute_latent(token)
        if self.two_way is not None:
            good, noise = self.two_way(latent).unbind(-1)
            anomaly_score = noise - good
        else:
            # Latents and centres both have a variance of one.
            distances = 2 * (latent.shape[-1] - latent @ self.centres.T)
            anomaly_score = -torch.logsumexp(self.log_weights - self.gamma * distances, -1)
        return (anomaly_score - self.usual[0]) / self.usual[1]


class OCFormer(nn.Module):
    def __init__(self, settings: OcformerSettings, width: int, members: int) -> None:
        super().__init__()
        self.members = nn.ModuleList(Member(settings, width) for _ in range(members))

    def forward(self, token: Tensor, member: int | None = None) -> Tensor:  # (batch, 1, 1, width)
        members = self.members if member is None else [self.members[member]]
        anomaly_score = torch.stack([m(token) for m in members]).mean(0)
        # Positive, as a score must be. OpenVINO would ignore softplus's own `beta`.
        return F.softplus(4 * (1 + _GOOD_ERROR_DEVIATION * anomaly_score)) / 4


class GradCam(nn.Module):
    """Attributes the anomaly score to the patch tokens at the last block's input."""

    def __init__(self, vit: Any, head: nn.Module) -> None:
        super().__init__()
        self._encode, self._head = ClassToken(vit), head
        self._prefix_count, self._grid = vit.num_prefix_tokens, vit.patch_embed.grid_size
        vit.blocks[-1].norm1.register_forward_hook(self._capture_tokens)

    def _capture_tokens(self, _module: nn.Module, _inputs: object, tokens: Tensor) -> Tensor:
        self._tokens = tokens.detach().requires_grad_()
        return self._tokens

    def forward(self, pixels: Tensor) -> Tensor:
        """From a batch of one image to (1, rows, columns), with a maximum of one."""
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(self._head(self._encode(pixels)).sum(), self._tokens)
        tokens, gradient = (
            values[0, self._prefix_count :].detach() for values in (self._tokens, gradient)
        )
        cam = (tokens * gradient.mean(0)).sum(-1)
        cam = torch.where(cam.max() > 0, cam.relu(), cam - cam.min())
        return ((cam + 1e-12) / (cam.max() + 1e-12)).reshape(1, *self._grid)
