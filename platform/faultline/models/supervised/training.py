"""Fits the defect classifier, and chooses its gain by cross-validation on the training data."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from faultline.models.runtime import Array
from faultline.models.supervised.classifier import compute_evidence, fit_logistic_regression
from faultline.models.supervised.defect_types import build_type_weights, pool_region
from faultline.models.training_data import DefectExample, TrainingData
from faultline.models.whitening import fit_whitening

_FOLD_COUNT = 5
_DIMENSIONS = 256
_SAMPLED_GOOD_TOKEN_COUNT = 12_000
_MAX_SAMPLED_GOOD_IMAGES = 300
_MAX_DEFECTIVE_TOKEN_COUNT = 8_000
_TOKENS_PER_DEFECT = 24
_UNMASKED_TOKEN_COUNT = 6  # the highest errors of an image without a mask are taken as its defect
_MAX_TYPE_OUTPUTS = 12
_GAINS = (0.0, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
_SINGLE_DEFECT_GAINS = (0.0, 0.25, 0.5)  # one defect cannot be cross-validated
_MAX_THRESHOLD_INCREASE = 1.6  # the cost to a defect type that the classifier does not amplify
_RANKING_TEMPERATURE = 0.3  # of log scores


@dataclass(frozen=True)
class SupervisedResult:
    weights: dict[str, Array]
    good_errors: dict[int, Array]  # held-out and amplified, by image index
    defect_errors: list[Array]  # held-out and amplified, on the frame's grid


def train_classifier(
    training_data: TrainingData,
    good_errors: Mapping[int, Array],
    compute_good_score: Callable[[int, Array], float],
    defects: Sequence[DefectExample],
    score_frame: Callable[[Array], float],
) -> SupervisedResult:
    """`good_errors` are the method's held-out errors, by index in `training_data`."""
    rng = np.random.default_rng(training_data.recipe.training.seed)
    good_folds = {image: training_data.group_ids[image] % _FOLD_COUNT for image in good_errors}
    uniform, negatives, negative_images = _sample_good_tokens(training_data, good_errors, rng)
    mean = uniform.mean(0)
    whitening = fit_whitening((uniform - mean).T @ (uniform - mean) / len(uniform))[:, :_DIMENSIONS]
    negatives = (negatives - mean) @ whitening
    negative_folds = torch.tensor([good_folds[image] for image in negative_images])

    token_count = max(2, min(_TOKENS_PER_DEFECT, _MAX_DEFECTIVE_TOKEN_COUNT // len(defects)))
    samples = [_sample_defect(defect, token_count, rng) for defect in defects]
    positives = (torch.tensor(np.concatenate([tokens for tokens, _ in samples])) - mean) @ whitening
    membership = _build_membership(defects).repeat_interleave(token_count, 0)
    defect_folds = _assign_folds(defects)
    positive_folds = torch.tensor(defect_folds).repeat_interleave(token_count)

    def fit_without_fold(fold: int | None) -> tuple[Tensor, Tensor]:
        """Returns the weight and bias for features that are not whitened."""
        is_used = (positive_folds != fold) if fold is not None and len(defects) > 1 else slice(None)
        used_negatives = negatives if fold is None else negatives[negative_folds != fold]
        weight, bias = fit_logistic_regression(
            positives[is_used], membership[is_used], used_negatives
        )
        return whitening @ weight, bias - mean @ whitening @ weight

    classifiers = [fit_without_fold(fold) for fold in range(_FOLD_COUNT)]

    def compute_fold_evidence(features: Array, fold: int) -> Array:
        return compute_evidence(torch.tensor(features).float(), *classifiers[fold]).numpy()

    good_evidence = {
        image: compute_fold_evidence(training_data.read_features(image), fold)
        for image, fold in good_folds.items()
    }
    defect_evidence = [
        compute_fold_evidence(defect.read_features(), fold)
        for defect, fold in zip(defects, defect_folds, strict=True)
    ]

    def amplify_errors(gain: float) -> tuple[dict[int, Array], list[Array]]:
        return (
            {i: errors * (1 + gain * good_evidence[i]) for i, errors in good_errors.items()},
            [
                defect.stitch_errors(defect.errors * (1 + gain * evidence))
                for defect, evidence in zip(defects, defect_evidence, strict=True)
            ],
        )

    def compute_scores(gain: float) -> tuple[list[float], list[float]]:
        good, defective = amplify_errors(gain)
        return (
            [compute_good_score(image, errors) for image, errors in good.items()],
            list(map(score_frame, defective)),
        )

    gain = _choose_gain(_GAINS if len(defects) > 1 else _SINGLE_DEFECT_GAINS, compute_scores)
    weight, bias = fit_without_fold(None)
    weights = {
        "classifier.weight": weight.numpy(),
        "classifier.bias": bias.numpy(),
        "classifier.gain": np.array(gain, np.float32),
    }
    typed = [
        (pooled, defect.type_index)
        for (_, pooled), defect in zip(samples, defects, strict=True)
        if defect.type_index is not None
    ]
    if typed:
        pooled_features, type_indices = zip(*typed, strict=True)
        weights |= build_type_weights(
            np.stack(pooled_features), type_indices, mean.numpy(), whitening.numpy()
        )
    good, defective = amplify_errors(gain)
    if len(defects) == 1:  # its classifier was trained on it
        defective = [defects[0].stitch_errors(defects[0].errors)]
    return SupervisedResult(weights, good, defective)


def _sample_good_tokens(
    training_data: TrainingData, good_errors: Mapping[int, Array], rng: np.random.Generator
) -> tuple[Tensor, Tensor, list[int]]:
    """Returns a uniform sample, a sample biased toward high errors, and each token's image."""
    images = rng.permutation(list(good_errors))[:_MAX_SAMPLED_GOOD_IMAGES].tolist()
    token_count = min(
        good_errors[images[0]].size, math.ceil(_SAMPLED_GOOD_TOKEN_COUNT / len(images))
    )
    uniform, biased = [], []
    for image in images:
        weights = good_errors[image].ravel().astype(np.float64) ** 3 + 1e-12
        tokens = training_data.read_features(image).reshape(len(weights), -1)
        uniform.append(tokens[rng.choice(len(weights), token_count, replace=False)])
        biased.append(tokens[rng.choice(len(weights), token_count, p=weights / weights.sum())])
    return (
        torch.tensor(np.concatenate(uniform)).float(),
        torch.tensor(np.concatenate(biased)).float(),
        np.repeat(images, token_count).tolist(),
    )


def _sample_defect(
    defect: DefectExample, token_count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Returns `token_count` defective tokens, and the defect's pooled feature."""
    features, errors = defect.read_features().astype(np.float32), defect.errors
    if defect.coverage is not None and defect.coverage.any():
        is_defective = defect.coverage >= 0.3 * defect.coverage.max()
    else:
        is_defective = errors >= np.sort(errors, axis=None)[-_UNMASKED_TOKEN_COUNT:][0]
    weights = errors[is_defective].astype(np.float64) ** 2 + 1e-12
    indices = rng.choice(len(weights), token_count, p=weights / weights.sum())
    return features[is_defective][indices], pool_region(features, errors, is_defective)


def _build_membership(defects: Sequence[DefectExample]) -> Tensor:
    """Returns (defects, outputs): one output for all defects, and one for each common type."""
    counts = Counter(defect.type_index for defect in defects)
    types = [index for index, _ in counts.most_common(_MAX_TYPE_OUTPUTS)] if len(counts) > 1 else []
    return torch.tensor([[1.0, *(d.type_index == index for index in types)] for d in defects])


def _assign_folds(defects: Sequence[DefectExample]) -> list[int]:
    """Spreads each type over the folds."""
    order = np.argsort([defect.type_index or 0 for defect in defects], kind="stable")
    return [int(rank) % _FOLD_COUNT for rank in np.argsort(order)]


def _choose_gain(
    gains: Sequence[float], compute_scores: Callable[[float], tuple[list[float], list[float]]]
) -> float:
    """Maximises a smoothed AUROC, within a limit on the rise of the good images' high scores."""
    qualities, baseline = {}, math.inf
    for gain in gains:
        good, defective = (np.log(np.maximum(scores, 1e-12)) for scores in compute_scores(gain))
        high_score = float(np.quantile(good, 0.95))
        baseline = min(baseline, high_score)
        if high_score - baseline > math.log(_MAX_THRESHOLD_INCREASE):
            break
        qualities[gain] = np.tanh((defective[:, None] - good) / _RANKING_TEMPERATURE / 2).mean()
    return max(qualities, key=qualities.__getitem__)
