"""Thresholds from the scores of good images that the model was not trained on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from faultline.models.training_data import MIN_SCREENING_IMAGES
from faultline.recipe import DecisionSettings

_OUTLIER_DEVIATIONS = 4.0
_SUSPECT_DEVIATIONS = 2.5  # beyond this, an image is too likely a defect to be relied on
_SINGLE_IMAGE_MARGIN = 6.0  # other parts differ from an image more than its augmented copies do


@dataclass(frozen=True)
class Thresholds:
    reject: float  # on the unscaled score
    review: float
    # The expected share of good parts at or past each. None if nothing can be promised.
    reject_rate: float | None
    review_rate: float | None
    images: int  # held-out good images, with those set aside
    set_aside: int
    automatic: float  # the reject threshold for the asked rate: the unit of a user's thresholds
    source: str  # "good images", "labelled defects" or "user"
    # Of the labelled defects, each scored by a classifier that was not trained on it.
    defect_count: int = 0
    escape_rate: float | None = None  # the expected fraction of such defects that pass

    @property
    def review_score(self) -> float:
        """Where review starts, on the scale where reject is 1."""
        return self.review / self.reject

    def describe_rates(self, settings: DecisionSettings) -> str:
        """Returns the rates that the evidence supports, as text for users."""
        text = self._describe_good_rates(settings)
        if self.escape_rate is None:
            if settings.escape_rate:
                return f"{text} decision.escape_rate is not applied: there is no labelled defect."
            return text
        text += (
            f" Labelled defects ({self.defect_count}) support {self.escape_rate:.1%} of such "
            "defects passing"
        )
        if settings.escape_rate and self.defect_count < 1 / settings.escape_rate - 1:
            required_count = math.ceil(1 / settings.escape_rate) - 1
            text += f"; the {settings.escape_rate:.2%} asked for needs {required_count} defects"
        return f"{text}."

    def _describe_good_rates(self, settings: DecisionSettings) -> str:
        if self.reject_rate is None or self.review_rate is None:
            return "One image cannot support any false-reject rate: the threshold is a guess."
        text = (
            f"{self.images} held-out good images support {self.reject_rate:.1%} of good parts "
            f"rejected and {self.review_rate:.1%} reviewed or rejected"
        )
        if self.source == "user":
            return f"{text}, at the thresholds that you set."
        if self.set_aside:
            return f"{text}, allowing for the {self.set_aside} set aside being good after all."
        if self.reject_rate > settings.reject_rate + 1e-9:
            required_count = math.ceil(1 / settings.reject_rate) - 1
            return (
                f"{text}; the {settings.reject_rate:.2%} asked for needs {required_count} images."
            )
        return f"{text}."


def calibrate_thresholds(
    scores: Sequence[float],
    set_aside: int,
    settings: DecisionSettings,
    is_single_image: bool = False,
    max_outlier_fraction: float = 0.0,
    defect_scores: Sequence[float] = (),
) -> Thresholds:
    """The ⌈(n+1)(1−α)⌉-th smallest of n scores rejects at most α of good parts, on average.

    With too few scores the highest is used. The stated rates count each of the `set_aside` images
    as a good one beyond both thresholds. If `is_single_image`, the scores are of augmented copies.
    """
    ranked = np.sort(scores) * (_SINGLE_IMAGE_MARGIN if is_single_image else 1.0)
    ranked_defects = np.sort(defect_scores)

    def compute_threshold(rate: float, count: int) -> float:
        rank = min(count, math.ceil((count + 1) * (1 - rate) - 1e-9))
        return max(float(ranked[rank - 1]), 1e-12) * (1 + 1e-6)  # an equal score passes

    def compute_supported_rate(level: float) -> float | None:
        if is_single_image:
            return None
        return (int((ranked >= level).sum()) + 1 + set_aside) / (len(ranked) + set_aside + 1)

    suspects = find_suspects(list(ranked), max_outlier_fraction)
    automatic = compute_threshold(settings.reject_rate, len(ranked))
    reject = automatic * (settings.reject_threshold or 1.0)
    review = compute_threshold(settings.review_rate, len(ranked) - len(suspects))
    source = "good images"
    if settings.escape_rate and len(ranked_defects):
        rank = max(1, math.floor((len(ranked_defects) + 1) * settings.escape_rate + 1e-9))
        review, source = float(ranked_defects[rank - 1]), "labelled defects"
    if settings.reject_threshold or settings.review_threshold:
        source = "user"
    if settings.review_threshold:
        review = automatic * settings.review_threshold
    review = min(reject, review)
    escape_count = int((ranked_defects < review).sum())
    return Thresholds(
        reject,
        review,
        compute_supported_rate(reject),
        compute_supported_rate(review),
        0 if is_single_image else len(ranked) + set_aside,
        set_aside,
        automatic,
        source,
        len(ranked_defects),
        (escape_count + 1) / (len(ranked_defects) + 1) if len(ranked_defects) else None,
    )


def find_suspects(scores: Sequence[float], max_fraction: float) -> list[int]:
    """Returns the indices of the scores that may be of defects, highest first.

    Defects widen the estimate of the deviation, so it is repeated without the suspects.
    """
    order = np.argsort(scores, kind="stable")[::-1].tolist()
    max_count, count = _get_max_outlier_count(len(scores), max_fraction), 0
    while count < max_count:
        remaining = [scores[index] for index in order[count:]]
        if not (outliers := find_outliers(remaining, max_fraction, _SUSPECT_DEVIATIONS)):
            break
        count += len(outliers)
    return list(order[: min(count, max_count)])


def find_outliers(
    scores: Sequence[float], max_fraction: float, deviations: float = _OUTLIER_DEVIATIONS
) -> list[int]:
    """Returns the indices of the scores whose logarithm is `deviations` above the median's.

    At most `max_fraction` of the scores are returned, rounded up and at least 2, highest first.
    """
    count = len(scores)
    if count < MIN_SCREENING_IMAGES or not max_fraction:
        return []
    max_count = _get_max_outlier_count(count, max_fraction)
    logarithms = np.log(np.maximum(scores, 1e-12))
    # The deviation comes from a quantile below the possible outliers, so they cannot widen it.
    level = min(0.84, 1 - max_count / (count - 1))
    median, upper = np.quantile(logarithms, [0.5, level])
    # A steady product keeps its good images, and a small sample's estimate is too noisy to trust.
    min_deviation, max_deviation = 0.25 + 2.5 / count, 0.5 + count / 100
    deviation = np.clip(
        (upper - median) / NormalDist().inv_cdf(level), min_deviation, max_deviation
    )
    highest = np.argsort(-logarithms, kind="stable")[:max_count]
    return [int(index) for index in highest if logarithms[index] > median + deviations * deviation]


def _get_max_outlier_count(count: int, max_fraction: float) -> int:
    return max(2, math.ceil(max_fraction * count))
