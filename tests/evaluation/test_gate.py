from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, strategies

from benchmarks.gate import IMAGE_COUNTS, SCENARIOS, measure_refusal_rate
from faultline.evaluation.gate import VerdictPair, evaluate_gate
from faultline.evaluation.rate_limits import compute_rate_limits, scale_thresholds
from faultline.inspection.calibration import calibrate_thresholds
from faultline.recipe import DecisionSettings

LARGE_DEFECTS_DETECTED = [VerdictPair("gross defects", "", "reject", "reject")] * 6


def make_verdict_pairs(group, *counts, **fields):
    """Each of `counts` is (image count, the champion's verdict, the challenger's)."""
    return LARGE_DEFECTS_DETECTED + [
        VerdictPair(group, "x", new, old, **fields) for n, old, new in counts for _ in range(n)
    ]


@pytest.mark.parametrize(
    ("pairs", "expected_message"),
    [
        (
            make_verdict_pairs("held-out good", (5, "pass", "reject")),
            "rejects 5 of the 5 good images",
        ),
        (make_verdict_pairs("held-out good", (5, "pass", "review")), "reviews or rejects 5"),
        (make_verdict_pairs("validation defects", (6, "reject", "pass")), "lets through 6"),
        (
            make_verdict_pairs("painted defects", (8, "reject", "pass"), (34, "reject", "reject")),
            "lets through 8",
        ),
        (
            make_verdict_pairs("replayed", (20, "pass", "reject"), (80, "pass", "pass")),
            "rejects 20",
        ),
        (make_verdict_pairs("marked defects", (1, "pass", "pass")), "marked defective"),
        ([VerdictPair("gross defects", "", "pass", None)] * 6, "blind"),
        ([VerdictPair("gross defects", "", "error", None)] * 6, "blind"),
    ],
)
def test_gate_refuses_significant_regressions(pairs, expected_message):
    (reason,) = evaluate_gate(pairs).reasons
    assert expected_message in reason


@pytest.mark.parametrize(
    "pairs",
    [
        make_verdict_pairs("held-out good", (2, "pass", "reject"), (18, "pass", "pass")),
        make_verdict_pairs("validation defects", (6, "reject", "pass"), (5, "pass", "reject")),
        make_verdict_pairs("marked good", (9, "reject", "pass")),
    ],
)
def test_gate_accepts_improvements_and_insignificant_regressions(pairs):
    judgement = evaluate_gate(pairs)
    assert judgement.flips and not judgement.reasons


def make_limits(image_count, set_aside=0, decision=None):
    """The limits of a model with automatic thresholds."""
    decision = decision or DecisionSettings()
    scores = np.linspace(1, 2, image_count)
    thresholds = calibrate_thresholds(scores, set_aside, decision)
    automatic = scale_thresholds(thresholds, thresholds.reject)
    return compute_rate_limits(scores / thresholds.reject, automatic.review, automatic, decision)


@pytest.mark.parametrize(
    ("group", "worse", "better"),
    [
        ("validation good", (5, "pass", "reject"), (5, "reject", "pass")),
        ("validation defects", (5, "reject", "pass"), (5, "pass", "reject")),
    ],
)
def test_training_images_are_no_evidence_for_either_model(group, worse, better):
    regressions = make_verdict_pairs(group, worse)
    assert not evaluate_gate(regressions + make_verdict_pairs(group, better)).reasons
    memorized = make_verdict_pairs(group, better, challenger_trained_on=True)
    assert evaluate_gate(regressions + memorized).reasons
    assert not evaluate_gate(make_verdict_pairs(group, worse, champion_trained_on=True)).reasons


def test_images_marked_good_do_not_offset_regressions():
    pairs = make_verdict_pairs("held-out good", (6, "pass", "reject"))
    assert evaluate_gate(pairs + make_verdict_pairs("marked good", (9, "reject", "pass"))).reasons


def test_passing_a_marked_defect_refuses_even_if_the_challenger_trained_on_it():
    pairs = make_verdict_pairs("marked defects", (1, "pass", "pass"), challenger_trained_on=True)
    assert "marked defective" in evaluate_gate(pairs).reasons[0]


@pytest.mark.parametrize("champion", ["pass", "reject", None])
@pytest.mark.parametrize("verdict", ["review", "reject", "error"])
def test_flagging_a_whole_holdout_of_four_is_refused_whatever_the_champion_does(champion, verdict):
    pairs = make_verdict_pairs("held-out good", (4, champion, verdict))
    pairs = [replace(pair, champion=champion) for pair in pairs]
    reasons = evaluate_gate(pairs, limits=make_limits(36)).reasons
    assert "4 of 4 held-out good images (100%); decision.review_rate=0.05" in reasons[-1]


def test_images_set_aside_allow_as_many_defects_in_the_holdout():
    pairs = make_verdict_pairs("held-out good", (4, "reject", "reject"), (46, "pass", "pass"))
    assert evaluate_gate(pairs, limits=make_limits(428)).reasons
    assert not evaluate_gate(pairs, limits=make_limits(428, set_aside=22)).reasons


def test_a_champion_that_flags_all_good_images_is_no_baseline_for_defects():
    defects = make_verdict_pairs(
        "painted defects", (20, "reject", "pass"), (22, "reject", "reject")
    )
    for verdict, is_refused in (("pass", True), ("reject", False)):
        good = make_verdict_pairs("held-out good", (4, verdict, "pass"), recalibrated=verdict)
        assert bool(evaluate_gate(defects + good, limits=make_limits(36)).reasons) == is_refused


@given(
    strategies.integers(2, 600),
    strategies.integers(0, 30),
    strategies.floats(0.001, 0.4),
    strategies.integers(1, 50),
)
def test_automatic_thresholds_are_within_their_limits(image_count, set_aside, rate, holdout_size):
    for limit in make_limits(image_count, set_aside, DecisionSettings(rate, 2 * rate)):
        assert limit.count <= limit.max_count
        max_count = limit.compute_max_count(holdout_size, 0.025)
        assert int(limit.rate * holdout_size) <= max_count <= holdout_size


@pytest.mark.parametrize("image_count", IMAGE_COUNTS)
def test_simulated_equal_model_is_refused_in_under_a_tenth_of_trials(image_count):
    assert measure_refusal_rate(SCENARIOS["equal"], image_count, 300) < 0.1
    assert measure_refusal_rate(SCENARIOS["sound first version"], image_count, 100) <= 0.02


@pytest.mark.parametrize("image_count", [count for count in IMAGE_COUNTS if count >= 50])
def test_simulated_model_at_five_times_a_rate_is_accepted_in_under_a_tenth(image_count):
    for name in ("5x reviews and rejects", "5x reviews", "5x rejects", "5x, first version"):
        assert measure_refusal_rate(SCENARIOS[name], image_count, 100) > 0.9, name
