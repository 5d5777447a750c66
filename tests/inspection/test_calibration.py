import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from faultline.inspection.calibration import calibrate_thresholds, find_outliers, find_suspects
from faultline.recipe import DecisionSettings

scores = st.lists(st.floats(0.01, 100), min_size=2, max_size=300)


@given(scores, st.floats(0.002, 0.2), st.integers(0, 3))
def test_the_stated_rate_is_the_asked_one_or_the_best_that_the_images_allow(values, rate, aside):
    thresholds = calibrate_thresholds(values, aside, DecisionSettings(rate, 2 * rate))
    n = len(values)
    assert (
        thresholds.review <= thresholds.reject and thresholds.reject_rate <= thresholds.review_rate
    )
    assert thresholds.reject_rate <= max(rate, 1 / (n + 1)) + aside / (n + 1) + 1e-9
    assert thresholds.reject_rate >= (1 + aside) / (n + aside + 1)


@pytest.mark.parametrize("n", [10, 99, 400])
def test_new_good_parts_are_rejected_at_the_stated_rate(n):
    rng = np.random.default_rng(0)
    fits = [calibrate_thresholds(rng.random(n), 0, DecisionSettings()) for _ in range(1500)]
    assert np.mean([1 - t.reject for t in fits]) == pytest.approx(fits[0].reject_rate, rel=0.08)
    assert np.mean([1 - t.review for t in fits]) == pytest.approx(fits[0].review_rate, rel=0.08)


def test_too_few_images_say_which_rate_they_support():
    statement = calibrate_thresholds(range(1, 20), 0, DecisionSettings()).describe_rates(
        DecisionSettings()
    )
    assert "support 5.0% of good parts rejected" in statement and "needs 99 images" in statement


def test_suspect_scores_do_not_set_the_review_threshold():
    good = list(np.random.default_rng(1).lognormal(0, 0.3, 200))
    clean, dirty = (
        calibrate_thresholds(values, 0, DecisionSettings(), max_outlier_fraction=0.1)
        for values in (good, [*good, *[2.6] * 10])
    )
    assert dirty.review == pytest.approx(clean.review, rel=0.05)


@pytest.mark.parametrize("defect_count", [19, 60])
def test_new_defects_pass_at_the_stated_escape_rate(defect_count):
    rng, settings = np.random.default_rng(0), DecisionSettings(escape_rate=0.1)
    fits = [
        calibrate_thresholds([0.5, 2], 0, settings, defect_scores=rng.random(defect_count))
        for _ in range(1500)
    ]
    assert fits[0].escape_rate <= 0.1
    assert np.mean([t.review for t in fits]) == pytest.approx(fits[0].escape_rate, rel=0.08)


@given(scores, st.floats(0.01, 0.25))
def test_suspects_are_the_highest_scores_and_include_the_outliers(values, max_fraction):
    suspects = sorted(values[index] for index in find_suspects(values, max_fraction))
    assert suspects == sorted(values)[len(values) - len(suspects) :]
    assert (
        len(find_outliers(values, max_fraction)) <= len(suspects) <= 2 + max_fraction * len(values)
    )


def test_a_widely_spread_small_sample_does_not_hide_a_defect():
    assert find_outliers([0.62, 0.69, 0.73, 0.77, 0.96, 1.04, 1.48, 1.75, 1.83, 16.5], 0.1) == [9]


def test_only_scores_far_from_the_rest_are_set_aside():
    good = list(np.random.default_rng(1).lognormal(0, 0.25, 200))
    assert find_outliers(good, 0.05) == []
    assert find_outliers([*good, 20, 30], 0.05) == [201, 200]
    assert len(find_outliers([*good, *[50] * 25], 0.05)) == 12
