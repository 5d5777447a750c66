"""Names a region's defect type after the most similar labelled defects."""

from collections.abc import Mapping, Sequence

import numpy as np

from faultline.models.runtime import Array

_ERROR_EXPONENT = 4  # concentrates a descriptor on the strongest tokens
_MAX_EXEMPLARS_PER_TYPE = 64
_MIN_SIMILARITY = 0.35  # cosine; below it a region resembles no labelled defect
_TEMPERATURE = 0.1  # of the soft maximum over a type's exemplars


def pool_region(features: Array, errors: Array, coverage: Array) -> Array:
    """Returns the error-weighted mean feature of the tokens where `coverage` is positive."""
    selected = coverage > 0
    weights = coverage[selected] * (errors[selected] / errors.max()) ** _ERROR_EXPONENT + 1e-12
    return np.asarray(weights @ features[selected] / weights.sum(), np.float32)


def build_type_weights(
    pooled_features: Array, type_indices: Sequence[int], mean: Array, whitening: Array
) -> dict[str, Array]:
    """`pooled_features` has one row from `pool_region` for each of `type_indices`."""
    labels = np.array(type_indices)
    kept = np.concatenate(
        [np.flatnonzero(labels == label)[:_MAX_EXEMPLARS_PER_TYPE] for label in np.unique(labels)]
    )
    weights = {"types.mean": mean, "types.whitening": whitening.astype(np.float16)}
    exemplars = _compute_descriptors(pooled_features[kept], weights)
    return weights | {"types.exemplars": exemplars, "types.labels": labels[kept]}


def find_type_index(pooled_feature: Array, weights: Mapping[str, Array]) -> int | None:
    similarities = weights["types.exemplars"] @ _compute_descriptors(pooled_feature, weights)
    if similarities.max() < _MIN_SIMILARITY:
        return None
    labels = weights["types.labels"]
    votes = np.bincount(labels, np.exp(similarities / _TEMPERATURE)) / np.bincount(labels)
    return int(votes.argmax())


def _compute_descriptors(pooled_features: Array, weights: Mapping[str, Array]) -> Array:
    whitened = (pooled_features - weights["types.mean"]) @ weights["types.whitening"]
    return np.asarray(whitened / np.linalg.norm(whitened, axis=-1, keepdims=True), np.float32)
