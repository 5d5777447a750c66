"""Fits the default head, and scores each good image as if it had not been trained on.

A group of near-duplicate images is excluded from the memory bank exactly, and from the whitening,
the layout model and the MRFT by cross-fitting. Images marked good affect none of these.
"""

import math
from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from faultline.errors import UsageError
from faultline.models.encoder import CHROMA_CHANNELS
from faultline.models.mrft import memory_bank
from faultline.models.mrft.denoising import train_member
from faultline.models.mrft.layout import fit_layout, fit_layout_projection
from faultline.models.mrft.slim_head import (
    MEMORY_DIMENSIONS,
    Memory,
    SlimHead,
    Terms,
    compare_with_memory,
    downsample,
    join_chroma,
)
from faultline.models.mrft.token_screening import find_anomalous_tokens, inpaint_tiles
from faultline.models.runtime import Array
from faultline.models.training_data import (
    MIN_SCREENING_IMAGES,
    Screening,
    TrainingData,
    TrainingResult,
)
from faultline.models.whitening import fit_whitening

_MAX_SAMPLED_TILES = 600
_SAMPLED_TOKEN_COUNT = 40_000
_MIN_MEMORY_SIZE = 256
_WHITENING_FOLDS = 4
_LAYOUT_FOLDS = 12
_MAX_SCREENING_ROUNDS = 3
_FULL_MRFT_WEIGHT_IMAGES = 64  # an MRFT overfits fewer, so its weight is reduced
_PRIOR_TILE_COUNT = 8  # shrinks each position's mean layout error toward the overall mean
_HUE_MARGIN = 2.0
_MIN_HUE_LIMIT = 0.008  # about 6° on a saturated colour
_MAX_MARKED_TOKENS = 4096
_HALF_PRECISION_WEIGHTS = ("whitening", "memory", "layout_basis", "marked_tokens")

_TileKey = tuple[int, int]  # image index, tile index


class _TokenSample(NamedTuple):
    features: Tensor  # (tokens, channels)
    images: Tensor  # (tokens,): each token's image index
    groups: Tensor  # (tokens,)
    positions: Tensor  # (tokens,): each token's index within its image


def train_slim_head(training_data: TrainingData) -> TrainingResult:
    settings, encoding = training_data.recipe.mrft, training_data.encoding
    feature_count = encoding.tile_shape[-1] - CHROMA_CHANNELS
    if settings.width > feature_count:
        raise UsageError(
            f"mrft.width must be at most the {feature_count} channels, got {settings.width}."
        )
    group_ids = training_data.group_ids
    images = [index for index in range(len(group_ids)) if index not in training_data.marked_good]
    fold_count = min(max(2, settings.members), len({group_ids[index] for index in images}))
    head = SlimHead(settings, encoding.tile_shape, fold_count).to(training_data.runtime.device)
    rng = np.random.default_rng(training_data.recipe.training.seed)

    with torch.no_grad():
        keys = _sample_tiles(images, math.prod(encoding.tiles.count), rng)
        sample = _sample_tokens(training_data, keys, rng)
        fold_whitenings = _fit_whitenings(head, sample)
        coarse_tiles = _pool_tiles(head, training_data, keys)
        coreset = _select_coreset(head, sample, max(_MIN_MEMORY_SIZE, settings.memory), rng)
        outer_residuals = {
            image: _compute_outer_residuals(head, training_data, image, fold_whitenings)
            for image in images
        }
        terms, coarse_grids, outliers, masks = _fit_screened_terms(
            head, training_data, outer_residuals, coreset, coarse_tiles
        )

    losses = _train_members(
        head, training_data, _exclude_images(coarse_tiles, outliers), terms, masks
    )
    errors = {}
    with torch.no_grad():
        for image in images:
            member = head.members[group_ids[image] % fold_count]
            log_expected_errors = member(coarse_grids[image].float())[..., 0]
            errors[image] = head.fuse_terms(terms[image], log_expected_errors).cpu().numpy()
        _store_marked_tokens(head, training_data, [errors[i] for i in images if i not in outliers])
    # The held-out errors come from one member each, so one member is deployed.
    del head.members[1:]
    weights = {
        name: (value.half() if name in _HALF_PRECISION_WEIGHTS else value).cpu().numpy()
        for name, value in head.state_dict().items()
    }
    return TrainingResult(weights, errors, outliers, losses)


def _fit_screened_terms(
    head: SlimHead,
    training_data: TrainingData,
    outer_residuals: Mapping[int, Tensor],
    coreset: _TokenSample,
    coarse_tiles: Mapping[_TileKey, Tensor],
) -> tuple[dict[int, Terms], dict[int, Tensor], Set[int], dict[int, Tensor]]:
    """Sets the head's memory bank, layout and term weights, without the likely defects.

    Returns the results of `_compute_terms`, the outlier images, and each image's excluded tokens.
    """
    screens_tokens = (
        training_data.recipe.training.set_aside > 0
        and training_data.original_image_count >= MIN_SCREENING_IMAGES
    )
    folds = torch.tensor([training_data.group_ids[i] % _LAYOUT_FOLDS for i, _ in coarse_tiles])
    tiles = torch.stack(list(coarse_tiles.values()))
    head.layout_projection = fit_layout_projection(tiles, folds)
    inpainted = tiles = tiles @ head.layout_projection
    excluded = Screening()
    masks = {i: torch.zeros_like(outer, dtype=torch.bool) for i, outer in outer_residuals.items()}
    for round_number in range(1, _MAX_SCREENING_ROUNDS + 1):
        # Similar defects reconstruct each other, so each round can expose more of them.
        layout_tiles = dict(zip(coarse_tiles, inpainted, strict=True))
        memory_groups = _build_memory(head, coreset, excluded.suspects, masks)
        terms, coarse_grids = _compute_terms(
            head,
            training_data,
            outer_residuals,
            memory_groups,
            _exclude_images(layout_tiles, excluded.outliers),
        )
        _fit_term_weights(
            head, [terms[i] for i in terms if i not in excluded.outliers], training_data
        )
        errors = {image: head.fuse_terms(values) for image, values in terms.items()}
        outliers, suspects = training_data.screen_images(
            {image: values.cpu().numpy() for image, values in errors.items()}
        )
        is_stable = outliers <= excluded.outliers and suspects <= excluded.suspects
        needs_masks = screens_tokens and round_number == 1
        if round_number == _MAX_SCREENING_ROUNDS or (is_stable and not needs_masks):
            break
        excluded = Screening(outliers, suspects)
        if screens_tokens:
            masks = find_anomalous_tokens(errors)
            inpainted = inpaint_tiles(tiles, inpainted, _stack_tiles(masks, coarse_tiles), folds)
    if not outliers <= excluded.suspects:
        _build_memory(head, coreset, outliers | excluded.suspects, masks)
    kept_tiles = _exclude_images(layout_tiles, outliers)
    head.layout_mean, head.layout_basis = fit_layout(torch.stack(list(kept_tiles.values())))
    return terms, coarse_grids, outliers, masks


def _stack_tiles(values_by_image: Mapping[int, Tensor], keys: Iterable[_TileKey]) -> Tensor:
    return torch.stack([values_by_image[image][tile] for image, tile in keys])


def _exclude_images(tiles: Mapping[_TileKey, Tensor], images: Set[int]) -> dict[_TileKey, Tensor]:
    return {key: tile for key, tile in tiles.items() if key[0] not in images}


def _sample_tiles(
    images: list[int], tile_count: int, rng: np.random.Generator
) -> dict[int, list[int]]:
    """Returns the sampled tile indices of each sampled image."""
    sampled = sorted(rng.permutation(len(images))[:_MAX_SAMPLED_TILES])
    count = _MAX_SAMPLED_TILES // len(sampled)
    return {images[index]: rng.permutation(tile_count)[:count].tolist() for index in sampled}


def _sample_tokens(
    training_data: TrainingData, images: Iterable[int], rng: np.random.Generator
) -> _TokenSample:
    indices, encoding = list(images), training_data.encoding
    count = math.ceil(_SAMPLED_TOKEN_COUNT / len(indices))
    token_count = math.prod((*encoding.tiles.count, *encoding.tiles.window))
    positions = [torch.from_numpy(rng.permutation(token_count)[:count]) for _ in indices]
    grids = (training_data.read_tensor(image).flatten(0, 2) for image in indices)
    features = torch.stack([grid[sampled] for grid, sampled in zip(grids, positions, strict=True)])
    owners = torch.tensor(indices, device=features.device).repeat_interleave(features.shape[1])
    groups = torch.tensor(training_data.group_ids, device=features.device)[owners]
    return _TokenSample(features.flatten(0, 1), owners, groups, torch.cat(positions).to(owners))


def _fit_whitenings(head: SlimHead, sample: _TokenSample) -> list[Tensor]:
    """Sets the head's whitening, and returns for each fold the whitening of all other folds."""
    features = sample.features[:, :-CHROMA_CHANNELS]
    head.mean = features.mean(0)
    folds = [features[sample.groups % _WHITENING_FOLDS == fold] for fold in range(_WHITENING_FOLDS)]
    scatters = torch.stack([(tokens - head.mean).T @ (tokens - head.mean) for tokens in folds])
    head.whitening = fit_whitening(scatters.sum(0) / len(features))
    return [
        fit_whitening((scatters.sum(0) - scatter) / (len(features) - len(tokens)))
        for scatter, tokens in zip(scatters, folds, strict=True)
    ]


def _pool_tiles(
    head: SlimHead, training_data: TrainingData, keys: Mapping[int, list[int]]
) -> dict[_TileKey, Tensor]:
    """Returns the coarse grid of each sampled tile, and scales those to a mean variance of 1."""
    tiles = torch.cat(
        [
            head.pool_tokens(head.whiten(training_data.read_tensor(image)[indices], head.width))
            for image, indices in keys.items()
        ]
    )
    head.coarse_scale = tiles.square().mean().clamp(min=1e-12).rsqrt()
    tile_keys = [(image, tile) for image, indices in keys.items() for tile in indices]
    return dict(zip(tile_keys, tiles * head.coarse_scale, strict=True))


def _select_coreset(
    head: SlimHead, sample: _TokenSample, size: int, rng: np.random.Generator
) -> _TokenSample:
    generator = torch.Generator().manual_seed(int(rng.integers(2**32)))
    candidates = head.whiten(sample.features, memory_bank.SEARCH_DIMENSIONS)
    indices = memory_bank.select_coreset(candidates, size, generator)
    return _TokenSample(*(values[indices] for values in sample))


def _compute_outer_residuals(
    head: SlimHead, training_data: TrainingData, image: int, fold_whitenings: list[Tensor]
) -> Tensor:
    """Cross-fitted, since the smallest components underestimate the variance of unseen images."""
    whitening = fold_whitenings[training_data.group_ids[image] % _WHITENING_FOLDS]
    centred = training_data.read_tensor(image)[..., :-CHROMA_CHANNELS] - head.mean
    return (centred @ whitening[:, MEMORY_DIMENSIONS:]).square().sum(-1)


def _build_memory(
    head: SlimHead, coreset: _TokenSample, excluded_images: Set[int], masks: Mapping[int, Tensor]
) -> Tensor:
    """Sets the head's memory bank, and returns the group of each of its tokens."""
    is_kept = ~torch.isin(coreset.images, coreset.images.new_tensor(sorted(excluded_images)))
    for image, mask in masks.items():
        is_kept &= (coreset.images != image) | ~mask.flatten()[coreset.positions]
    features, _, groups, _ = (values[is_kept] for values in coreset)
    whitened = head.whiten(features)
    tokens = head.memory = whitened[:, :MEMORY_DIMENSIONS].contiguous()
    head.memory_chroma = features[:, -CHROMA_CHANNELS:].contiguous()
    head.memory_residuals = whitened[:, MEMORY_DIMENSIONS:].square().sum(-1)
    for group in groups.unique():
        queries, others = tokens[groups == group], tokens[groups != group]
        head.memory_residuals[groups == group] += memory_bank.compute_local_residuals(
            queries, others, memory_bank.find_neighbours(queries, others)
        )
    return groups


def _compute_terms(
    head: SlimHead,
    training_data: TrainingData,
    outer_residuals: Mapping[int, Tensor],
    memory_groups: Tensor,
    layout_tiles: Mapping[_TileKey, Tensor],
) -> tuple[dict[int, Terms], dict[int, Tensor]]:
    """Returns the held-out terms and the coarse grid of each image in `outer_residuals`."""
    group_ids = training_data.group_ids
    tiles = torch.stack(list(layout_tiles.values()))
    tile_folds = torch.tensor([group_ids[image] % _LAYOUT_FOLDS for image, _ in layout_tiles])
    layouts = [fit_layout(tiles[tile_folds != fold]) for fold in range(_LAYOUT_FOLDS)]
    full_memory = head.memory, head.memory_chroma, head.memory_residuals
    terms, coarse_grids = {}, {}
    for image, outer in outer_residuals.items():
        group = group_ids[image]
        memory = Memory(*(values[memory_groups != group] for values in full_memory))
        features = training_data.read_tensor(image)
        whitened = head.whiten(features, max(MEMORY_DIMENSIONS, head.width))
        tokens, chroma = whitened[..., :MEMORY_DIMENSIONS], features[..., -CHROMA_CHANNELS:]
        comparisons = [
            compare_with_memory(tile[None], tile_outer[None], tile_chroma[None], memory)
            for tile, tile_outer, tile_chroma in zip(tokens, outer, chroma, strict=True)
        ]
        _, local, hue = map(torch.cat, zip(*comparisons, strict=True))
        coarse = head.pool_tokens(whitened)
        layout = head.compute_layout_errors(coarse, *layouts[group % _LAYOUT_FOLDS])
        terms[image], coarse_grids[image] = Terms(local, hue, layout), coarse.half()
    return terms, coarse_grids


def _train_members(
    head: SlimHead,
    training_data: TrainingData,
    tiles: Mapping[_TileKey, Tensor],
    terms: Mapping[int, Terms],
    masks: Mapping[int, Tensor],
) -> list[float]:
    """Trains each MRFT on all folds but its own. The target is a tile's held-out log error."""
    residuals = torch.stack([head.sum_residual_terms(terms[image])[tile] for image, tile in tiles])
    # Otherwise the MRFT would learn to expect, and so to discount, the errors of defects.
    residuals = residuals.clamp(max=residuals.mean()).where(_stack_tiles(masks, tiles), residuals)
    log_errors = downsample(residuals[:, None])[:, 0].clamp(min=1e-6).log()
    targets = dict(zip(tiles, log_errors - log_errors.mean(), strict=True))
    losses = []
    for fold in range(len(head.members)):
        keys = [key for key in tiles if training_data.group_ids[key[0]] % len(head.members) != fold]
        losses += train_member(
            head, fold, keys, tiles.__getitem__, targets.__getitem__, training_data
        )
    return losses


def _fit_term_weights(head: SlimHead, terms: list[Terms], training_data: TrainingData) -> None:
    """Scales each term so that its peak on the median good image is its configured weight."""
    settings = training_data.recipe.mrft

    def compute_median_peak(maps: Iterable[Tensor]) -> Tensor:
        return torch.stack([values.max() for values in maps]).median().clamp(min=1e-6)

    head.local_weight = 1 / compute_median_peak(F.avg_pool2d(t.local, 2, 1) for t in terms)
    layouts = torch.cat([t.layout for t in terms])
    mean = layouts.mean()
    position_means = (layouts.sum(0) + _PRIOR_TILE_COUNT * mean) / (
        len(layouts) + _PRIOR_TILE_COUNT
    )
    position_weights = (position_means + 0.2 * mean + 1e-9).rsqrt()
    layout_peak = compute_median_peak(t.layout * position_weights for t in terms)
    head.layout_weights = settings.layout_weight * position_weights / layout_peak
    image_fraction = min(1.0, training_data.original_image_count / _FULL_MRFT_WEIGHT_IMAGES)
    head.mrft_weight.fill_(settings.weight * image_fraction)
    hue_peaks = torch.stack([t.hue.max() for t in terms])
    head.hue_limit = (_HUE_MARGIN * hue_peaks.quantile(0.85)).clamp(min=_MIN_HUE_LIMIT)
    head.hue_weight.fill_(settings.hue_weight)


def _store_marked_tokens(
    head: SlimHead, training_data: TrainingData, good_errors: list[Array]
) -> None:
    """Stores the tokens with unusually high errors from the images marked good."""
    error_limit = float(np.median([np.quantile(errors, 0.9) for errors in good_errors]))
    tokens, token_errors = head.marked_tokens, head.mean.new_zeros(0)
    for image in sorted(training_data.marked_good):
        features = training_data.read_tensor(image)
        errors = torch.cat([head(tile) for tile in features.split(1)])
        selected = features[errors > error_limit]
        new_tokens = join_chroma(head.whiten(selected), selected[:, -CHROMA_CHANNELS:])
        tokens = torch.cat([tokens, new_tokens])
        token_errors = torch.cat([token_errors, errors[errors > error_limit]])
        token_errors, indices = token_errors.topk(min(len(tokens), _MAX_MARKED_TOKENS))
        tokens = tokens[indices]
    head.marked_tokens = tokens
