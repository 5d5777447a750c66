"""How often the promotion gate errs, on simulated scores: python -m benchmarks.gate

The thresholds, the limits and the decision are the product's own. Only the scores are simulated.
"""

import argparse
from dataclasses import dataclass

import numpy as np
from scipy.stats import norm

from faultline.config import DataSettings, GateSettings
from faultline.evaluation.gate import VerdictPair, evaluate_gate
from faultline.evaluation.gate_samples import LARGE_DEFECT_COUNT
from faultline.evaluation.rate_limits import compute_rate_limits, scale_thresholds
from faultline.inspection.calibration import calibrate_thresholds
from faultline.recipe import DecisionSettings, TrainingSettings
from faultline.storage.holdout import compute_holdout_size

IMAGE_COUNTS = (20, 30, 50, 100, 200, 500)
DECISION, GATE = DecisionSettings(), GateSettings()
RATE_FACTOR = 5
CORRELATION = 0.8  # of two models' log scores on one image
SYNTHETIC_SHIFT = 10  # a synthetic defect adds 0 to this many standard deviations


@dataclass(frozen=True)
class Scenario:
    """What is wrong with the challenger. A factor sets the true rate of that threshold."""

    reject_factor: float | None = None
    review_factor: float | None = None
    has_champion: bool = True
    is_leaky: bool = False  # its cross-validated scores are too low, so only new images show it
    validation_count: int = 0  # good images in validation/


SCENARIOS = {
    "equal": Scenario(),
    "sound first version": Scenario(has_champion=False),
    "5x reviews and rejects": Scenario(RATE_FACTOR, RATE_FACTOR),
    "5x reviews": Scenario(review_factor=RATE_FACTOR),
    "5x rejects": Scenario(reject_factor=RATE_FACTOR),
    "5x, first version": Scenario(RATE_FACTOR, RATE_FACTOR, has_champion=False),
    "5x, hidden": Scenario(is_leaky=True),
    "5x, hidden, 50 validation": Scenario(is_leaky=True, validation_count=50),
}


def simulate_refusal(scenario: Scenario, image_count: int, rng: np.random.Generator) -> bool:
    """Log scores of good images are standard normal."""
    holdout_size = compute_holdout_size(image_count, DataSettings().holdout)
    painted_count = GATE.synthetic - LARGE_DEFECT_COUNT

    def draw_scores(count: int) -> np.ndarray:  # (model, image); the challenger is first
        shared, own = rng.standard_normal(count), rng.standard_normal((2, count))
        return np.exp(np.sqrt(CORRELATION) * shared + np.sqrt(1 - CORRELATION) * own)

    cross_validated = draw_scores(image_count - holdout_size)
    if scenario.is_leaky:
        gap = norm.isf(DECISION.review_rate) - norm.isf(RATE_FACTOR * DECISION.review_rate)
        cross_validated[0] *= np.exp(-gap)
    challenger, champion = (
        calibrate_thresholds(scores.tolist(), 0, DECISION, False, TrainingSettings().set_aside)
        for scores in cross_validated
    )
    reject, review = challenger.reject, challenger.review
    if scenario.reject_factor:
        reject = np.exp(norm.isf(scenario.reject_factor * DECISION.reject_rate))
    if scenario.review_factor:
        review = np.exp(norm.isf(scenario.review_factor * DECISION.review_rate))
    review = min(review, reject)

    def get_verdict(score: float, review: float, reject: float) -> str:
        return "reject" if score >= reject else "review" if score >= review else "pass"

    groups = {
        "held-out good": draw_scores(holdout_size),
        "validation good": draw_scores(scenario.validation_count),
        "gross defects": draw_scores(LARGE_DEFECT_COUNT) * np.exp(SYNTHETIC_SHIFT),
        "painted defects": draw_scores(painted_count)
        * np.exp(rng.uniform(0, SYNTHETIC_SHIFT, painted_count)),
    }
    pairs = []
    for group, scores in groups.items():
        for new, old in scores.T:
            verdict = get_verdict(old, champion.review, champion.reject)
            baseline = verdict if scenario.has_champion else None
            pairs.append(
                VerdictPair(group, "", get_verdict(new, review, reject), baseline, baseline)
            )
    scaled, automatic = (cross_validated[0] / reject).tolist(), scale_thresholds(challenger, reject)
    limits = compute_rate_limits(scaled, review / reject, automatic, DECISION)
    return bool(evaluate_gate(pairs, GATE.significance, GATE.tolerance, limits).reasons)


def measure_refusal_rate(scenario: Scenario, image_count: int, trials: int) -> float:
    rng = np.random.default_rng(image_count)
    return sum(simulate_refusal(scenario, image_count, rng) for _ in range(trials)) / trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    print(f"Refused, of {trials} trials. Columns are the number of good images.\n")
    print(f"| challenger | {' | '.join(map(str, IMAGE_COUNTS))} |")
    print("| --- " * (len(IMAGE_COUNTS) + 1) + "|")
    for name, scenario in SCENARIOS.items():
        rates = (measure_refusal_rate(scenario, count, trials) for count in IMAGE_COUNTS)
        print(f"| {name} | {' | '.join(f'{rate:.1%}' for rate in rates)} |", flush=True)


if __name__ == "__main__":
    main()
