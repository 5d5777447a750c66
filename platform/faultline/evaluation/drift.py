"""Tests whether a camera's recent images match the training distribution, and names the change."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from scipy.special import bdtrc

from faultline.inspection.card import ModelCard, Quantiles

WINDOW_SIZE = 50  # a camera's newest images
_MIN_IMAGES = 20
_SIGNIFICANCE_LEVEL = 1e-4  # of a one-sided binomial test on the count of outliers
# The median must also move by this fraction, so that a low-variance line ignores small shifts.
_MIN_RELATIVE_SHIFT = {"brightness": 0.05, "contrast": 0.08, "sharpness": 0.08}
_SHIFT_LABELS = {
    "brightness": ("darker", "brighter"),
    "contrast": ("flatter", "harsher"),
    "sharpness": ("more blurred", "noisier"),
}
_NOVELTY_MARGIN = 1.25  # times the training set's 95th percentile
_MIN_NOVEL_FRACTION = 0.8
_MIN_EXPECTED_REJECT_RATE = 0.03

State = Literal[
    "too few images", "steady", "camera changed", "more bad parts", "appearance changed"
]
ALARMS: tuple[State, ...] = ("camera changed", "more bad parts", "appearance changed")

RowPredicate = Callable[[Mapping[str, Any]], bool]


@dataclass(frozen=True)
class Drift:
    state: State
    reason: str
    # For an alarm, whether a result row shows the change.
    is_affected: RowPredicate | None = field(default=None, repr=False, compare=False)


def detect_drift(rows: Sequence[Mapping[str, Any]], card: ModelCard) -> Drift:
    """`rows` are one camera's newest results."""
    row_count = len(rows)
    if row_count < _MIN_IMAGES:
        return Drift("too few images", f"{row_count} of the {_MIN_IMAGES} images needed")

    def is_significant(predicate: RowPredicate, expected_rate: float) -> bool:
        p_value = bdtrc(sum(map(predicate, rows)) - 1, row_count, min(expected_rate, 1.0))
        return bool(p_value < _SIGNIFICANCE_LEVEL)

    # The percentiles of a small training set are imprecise, so more outliers are expected.
    expected_outlier_rate = 0.08 + 2 / (len(card.trained_on) + 1)
    changes: dict[str, RowPredicate] = {}
    for measure, min_shift in _MIN_RELATIVE_SHIFT.items():
        baseline: Quantiles = getattr(card.baseline, measure)
        shift = float(np.median([row[measure] for row in rows])) / max(baseline.middle, 1e-9) - 1
        is_outlier = _build_outlier_predicate(measure, baseline, is_increase=shift > 0)
        # Defects shift some images; a camera change shifts the median.
        if abs(shift) > min_shift and is_significant(is_outlier, expected_outlier_rate):
            changes[f"{_SHIFT_LABELS[measure][shift > 0]} ({measure} {shift:+.0%})"] = is_outlier
    if changes:
        reason = f"images are {' and '.join(changes)} than in training"
        return Drift("camera changed", reason, next(iter(changes.values())))

    def is_novel(row: Mapping[str, Any]) -> bool:
        return bool(row["novelty"] > _NOVELTY_MARGIN * card.baseline.novelty.high)

    def is_rejected(row: Mapping[str, Any]) -> bool:
        return bool(row["verdict"] == "reject")

    if sum(map(is_novel, rows)) > _MIN_NOVEL_FRACTION * row_count:
        return Drift(
            "appearance changed",
            "nearly every image differs from training's: a moved camera, or a new product or batch",
            is_novel,
        )
    expected_reject_rate = max(_MIN_EXPECTED_REJECT_RATE, card.thresholds.reject_rate or 1.0)
    if is_significant(is_rejected, expected_reject_rate):
        return Drift(
            "more bad parts",
            f"{sum(map(is_rejected, rows))} of the last {row_count} were rejected, with exposure "
            "and sharpness as in training",
            is_rejected,
        )
    return Drift("steady", f"the last {row_count} images look like training's")


def find_onset(is_affected: Sequence[bool]) -> int:
    """The index of the oldest image after the change point, given flags with the newest first.

    It maximizes the cumulative excess over half of the newest window's rate (CUSUM).
    """
    flags = np.asarray(is_affected, np.float64)
    return int(np.argmax(np.cumsum(flags - flags[:WINDOW_SIZE].mean() / 2)))


def _build_outlier_predicate(measure: str, baseline: Quantiles, is_increase: bool) -> RowPredicate:
    min_shift = _MIN_RELATIVE_SHIFT[measure]
    if is_increase:
        upper_limit = max(baseline.high, baseline.middle * (1 + min_shift))
        return lambda row: bool(row[measure] > upper_limit)
    lower_limit = min(baseline.low, baseline.middle * (1 - min_shift))
    return lambda row: bool(row[measure] < lower_limit)
