"""Trains OCFormer to tell good images' latents from Gaussian pseudo-negatives."""

from collections.abc import Set

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor

from faultline.models.backbone import Backbone, fetch_weights
from faultline.models.encoder import EncoderSpec
from faultline.models.ocformer.network import Member, OCFormer, instance_norm
from faultline.models.runtime import Array
from faultline.models.training_data import TrainingData, TrainingResult
from faultline.recipe import OcformerSettings, Recipe

_MIN_IMAGES_FOR_SCALE = 30  # held-out images; with fewer, the members share one scale
_KERNEL_SHARPNESS = {"svm": 1.0, "kde": 8.0}  # γ, in units of one over the latent's width


def build_head(recipe: Recipe, encoding: EncoderSpec, member_count: int) -> OCFormer:
    return OCFormer(recipe.ocformer, encoding.backbone.width, member_count)


def train_head(training_data: TrainingData) -> TrainingResult:
    """Trains again without the images that the first fit finds to be outliers."""
    result = _train_members(training_data, frozenset())
    if set_aside := training_data.screen_images(result.errors).outliers:
        result = _train_members(training_data, set_aside)
    return result


def _train_members(training_data: TrainingData, set_aside: Set[int]) -> TrainingResult:
    settings, backbone = training_data.recipe.ocformer, training_data.encoding.backbone
    tokens = torch.tensor(
        np.stack(
            [training_data.read_features(i).ravel() for i in range(len(training_data.group_ids))]
        )
    ).float()
    folds = training_data.split_folds(settings.members)
    head = build_head(training_data.recipe, training_data.encoding, len(folds))
    loss = []
    for member, (fold_indices, _) in zip(head.members, folds, strict=True):
        train_indices = [index for index in fold_indices if index not in set_aside]
        assert isinstance(member, Member)
        _initialize_last_layer(member, backbone)
        if member.two_way is None:
            fit_kernels(member, tokens[train_indices], settings)
        else:
            loss += _train_member(member, tokens[train_indices], settings)
    errors = _compute_held_out_errors(
        head, tokens, [validation_indices for _, validation_indices in folds], set_aside
    )
    weights = {name: value.numpy() for name, value in head.state_dict().items()}
    return TrainingResult(weights, errors, set_aside, loss)


@torch.no_grad()
def _compute_held_out_errors(
    head: OCFormer, tokens: Tensor, validation_indices: list[list[int]], set_aside: Set[int]
) -> dict[int, Array]:
    """Sets each member's scale from its held-out images, and then scores those."""
    anomaly_scores = [
        member(tokens[[i for i in indices if i not in set_aside]])
        for member, indices in zip(head.members, validation_indices, strict=True)
    ]
    errors: dict[int, Array] = {}
    for index, indices in enumerate(validation_indices):
        reference_scores = (
            anomaly_scores[index]
            if len(indices) >= _MIN_IMAGES_FOR_SCALE
            else torch.cat(anomaly_scores)
        )
        head.members[index].usual = torch.stack(
            [reference_scores.mean(), reference_scores.std(correction=0).clamp(min=0.05)]
        )
        errors |= zip(indices, head(tokens[indices], index).view(-1, 1, 1, 1).numpy(), strict=True)
    return errors


@torch.no_grad()
def _initialize_last_layer(member: Member, backbone: Backbone) -> None:
    """From the backbone's own classifier if it has one that fits, or else as a rotation."""
    layer = member.last_layer
    torch.nn.init.orthogonal_(layer.weight)
    torch.nn.init.zeros_(layer.bias)
    path = fetch_weights(backbone.name, backbone.weights, backbone.sha256)
    if path.name.endswith(".safetensors"):
        with safe_open(path, "pt") as checkpoint:
            names = checkpoint.keys()
            if (
                "head.weight" in names
                and checkpoint.get_tensor("head.weight").shape == layer.weight.shape
            ):
                layer.load_state_dict(
                    {name: checkpoint.get_tensor(f"head.{name}") for name in ("weight", "bias")}
                )


def _train_member(member: Member, tokens: Tensor, settings: OcformerSettings) -> list[float]:
    assert member.two_way is not None
    optimiser = torch.optim.Adam(
        member.parameters(), settings.learning_rate, weight_decay=settings.weight_decay, fused=True
    )
    losses = []
    for _ in range(settings.epochs):
        for batch in tokens[torch.randperm(len(tokens))].split(settings.batch):
            noise = instance_norm(
                torch.randn(len(batch), settings.latent) * settings.noise_variance**0.5
            )
            labels = torch.arange(2).repeat_interleave(len(batch))
            loss = F.cross_entropy(
                member.two_way(torch.cat([member.compute_latent(batch), noise])), labels
            )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
    return losses


@torch.no_grad()
def fit_kernels(member: Member, tokens: Tensor, settings: OcformerSettings) -> None:
    """Only the kernels' centres and weights are kept, so nothing is pickled."""
    latents = member.compute_latent(tokens).numpy()
    gamma = _KERNEL_SHARPNESS[settings.classifier] / settings.latent
    if settings.classifier == "svm":
        from sklearn.svm import OneClassSVM

        svm = OneClassSVM(gamma=gamma).fit(latents)
        centres, weights = svm.support_vectors_, svm.dual_coef_[0]
    else:
        from sklearn.neighbors import KernelDensity

        kde = KernelDensity(bandwidth=(2 * gamma) ** -0.5).fit(latents)
        centres, weights = np.asarray(kde.tree_.data), np.ones(len(latents))
    member.centres = torch.tensor(centres).float()
    member.log_weights = torch.tensor(weights / weights.sum()).log().float()
    member.gamma = torch.tensor(gamma)
