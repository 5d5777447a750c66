"""The MRFT method's entry points, and the training of its published variant."""

import math

import torch
from torch import Tensor, nn

from faultline.models.encoder import EncoderSpec
from faultline.models.mrft.denoising import train_member
from faultline.models.mrft.format_1_head import Format1Head
from faultline.models.mrft.network import PublishedHead
from faultline.models.mrft.slim_head import SlimHead
from faultline.models.mrft.slim_training import train_slim_head
from faultline.models.training_data import TrainingData, TrainingResult
from faultline.recipe import Recipe


def build_head(recipe: Recipe, encoding: EncoderSpec, member_count: int) -> nn.Module:
    if recipe.mrft.variant == "published":
        return PublishedHead(recipe.mrft, encoding.tile_shape, member_count, len(encoding.layers))
    head_class = SlimHead if encoding.has_chroma else Format1Head
    return head_class(recipe.mrft, encoding.tile_shape, member_count)


def train_head(training_data: TrainingData) -> TrainingResult:
    if training_data.recipe.mrft.variant == "published":
        return _train_published_head(training_data)
    return train_slim_head(training_data)


def _train_published_head(training_data: TrainingData) -> TrainingResult:
    settings, encoding = training_data.recipe.mrft, training_data.encoding
    folds = training_data.split_folds(settings.members)
    head = PublishedHead(settings, encoding.tile_shape, len(folds), len(encoding.layers))
    head.to(training_data.runtime.device)

    def read_tile(key: tuple[int, int]) -> Tensor:
        return head.scale_features(training_data.read_tensor(key[0])[key[1]])

    losses, errors = [], {}
    for index, (train_indices, held_out_indices) in enumerate(folds):
        keys = [(i, tile) for i in train_indices for tile in range(math.prod(encoding.tiles.count))]
        losses += train_member(head, index, keys, read_tile, read_tile, training_data)
        with torch.no_grad():
            for image in held_out_indices:
                tiles = training_data.read_tensor(image).split(1)
                errors[image] = torch.cat([head(tile, index) for tile in tiles]).cpu().numpy()
    weights = {name: value.cpu().numpy() for name, value in head.state_dict().items()}
    return TrainingResult(weights, errors, training_data.screen_images(errors).outliers, losses)
