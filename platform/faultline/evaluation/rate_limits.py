"""The gate's absolute limits: how many good images a model may reject, or send to review."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from faultline.inspection.calibration import Thresholds
from faultline.inspection.held_out import calibrate_held_out
from faultline.inspection.inspector import Inspector
from faultline.recipe import DecisionSettings

Outcome = Literal["rejected", "stopped"]  # "stopped" is reviewed or rejected
MAX_RATE = 0.999  # a configured rate must be below 1
MAX_RATE_FACTOR = 2.0  # a cross-validated rate may be this many times the configured one


@dataclass(frozen=True)
class RateLimit:
    """One configured rate, and the model's cross-validated evidence on it."""

    outcome: Outcome
    rate: float
    image_count: int  # cross-validated good images, without those set aside
    count: int  # of those, how many have `outcome`
    max_count: int
    set_aside: int

    @property
    def setting(self) -> str:
        return "decision.reject_rate" if self.outcome == "rejected" else "decision.review_rate"

    @property
    def stated_rate(self) -> float:
        """The expected fraction of new good images with `outcome`."""
        return (self.count + 1) / (self.image_count + 1)

    def compute_max_count(self, new_image_count: int, significance: float) -> int:
        """A model within this limit exceeds the result with probability at most `significance`.

        A threshold is an order statistic of the cross-validated scores, so the number of new
        images above it is beta-binomial. Images set aside widen the limit: the new images come
        from the same set, and may hold as large a fraction of defects.
        """
        from scipy.stats import betabinom

        rank_count = self.image_count + 1
        rank = max(min(self.count, self.max_count) + 1, self.rate * rank_count)
        probabilities = betabinom.pmf(
            np.arange(new_image_count + 1),
            new_image_count,
            rank + self.set_aside,
            max(rank_count - rank, 1e-6),
        )
        return int(np.searchsorted(np.cumsum(probabilities), 1 - significance))


def get_rate_limits(inspector: Inspector) -> list[RateLimit]:
    """Empty for a model trained on a single image, which supports no rate."""
    card = inspector.card
    if card.thresholds.reject_rate is None:
        return []
    return compute_rate_limits(
        inspector.compute_held_out_scores(),
        card.thresholds.review_score,
        compute_automatic_thresholds(inspector, card.recipe.decision),
        card.recipe.decision,
    )


def compute_rate_limits(
    scores: Sequence[float], review_score: float, automatic: Thresholds, decision: DecisionSettings
) -> list[RateLimit]:
    """The reject limit and the review limit. Scores and thresholds are scaled so that 1 rejects.

    The `automatic` thresholds are always within the limits, whatever decision.escape_rate costs.
    """

    def make_limit(outcome: Outcome, rate: float, threshold: float, allowed: float) -> RateLimit:
        count, allowed_count = (sum(s >= level for s in scores) for level in (threshold, allowed))
        tolerated_count = math.floor(MAX_RATE_FACTOR * rate * (len(scores) + 1) + 1e-9) - 1
        max_count = max(allowed_count, tolerated_count)
        return RateLimit(outcome, rate, len(scores), count, max_count, automatic.set_aside)

    return [
        make_limit("rejected", decision.reject_rate, 1.0, automatic.reject),
        make_limit("stopped", decision.review_rate, review_score, automatic.review),
    ]


def compute_automatic_thresholds(inspector: Inspector, decision: DecisionSettings) -> Thresholds:
    """The model's thresholds for the rates in `decision`, on the scale of its current scores."""
    card = inspector.card
    rates = DecisionSettings(
        decision.reject_rate, decision.review_rate, escape_rate=decision.escape_rate
    )
    recipe, is_single_image = replace(card.recipe, decision=rates), len(card.trained_on) == 1
    thresholds = calibrate_held_out(
        inspector.tensors, recipe, card.encoding, len(card.set_aside), is_single_image
    )
    return scale_thresholds(thresholds, card.thresholds.reject)


def recalibrate_champion(champion: Inspector, challenger: Inspector) -> Thresholds:
    """The champion's thresholds for the rates of good parts that the challenger should flag."""
    decision = challenger.card.recipe.decision
    automatic, review_rate = (
        compute_automatic_thresholds(challenger, decision),
        decision.review_rate,
    )
    if automatic.source == "labelled defects" and automatic.review_rate:
        review_rate = max(decision.reject_rate, min(MAX_RATE, automatic.review_rate))
    return compute_automatic_thresholds(
        champion, DecisionSettings(decision.reject_rate, review_rate)
    )


def scale_thresholds(thresholds: Thresholds, unit: float) -> Thresholds:
    return replace(
        thresholds,
        reject=thresholds.reject / unit,
        review=thresholds.review / unit,
        automatic=thresholds.automatic / unit,
    )
