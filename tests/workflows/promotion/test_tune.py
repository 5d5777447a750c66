from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from faultline.errors import UsageError
from faultline.inspection.inspector import Inspector
from faultline.storage.feedback import Feedback
from faultline.workflows.promotion.promote import lock_aliases
from faultline.workflows.promotion.tune import (
    compute_score_sources,
    get_tuning_state,
    tune_champion,
)
from tests.helpers import make_context, make_jpeg
from tests.services import wait_until
from tests.workflows.promotion.helpers import (
    list_aliases,
    load_champion,
    make_quick_context,
    register_variant,
)


def test_score_sources_are_separate_and_leave_out_training_images(home):
    context, champion = make_context(home), load_champion(home)
    feedback = Feedback(context.home, "washer")
    feedback.add_mark(make_jpeg(seed="false reject"), "good", "operator")
    defects = [make_jpeg(seed=n, defect="foreign body") for n in range(5)]
    digests = [feedback.add_mark(defect, "defective", "operator").content for defect in defects]
    card = replace(champion.card, trained_on_defects=tuple(digests[:2]))
    sources = compute_score_sources(context, "washer", Inspector(card, champion.tensors))
    calibrated_count = len(card.calibrated_on)
    assert [(s.name, s.is_defective, s.total, s.trained_on, len(s.scores)) for s in sources] == [
        ("cross-validated good", False, calibrated_count, 0, calibrated_count),
        ("held-out good", False, 4, 0, 4),
        ("marked good", False, 1, 0, 1),
        ("marked defects", True, 5, 2, 3),
        ("painted defects", True, 36, 0, 36),
    ]
    expected = [inspection.score for inspection in champion.inspect_many(defects[2:])]
    assert sorted(sources[3].scores) == pytest.approx(sorted(expected))


def test_low_thresholds_are_refused_until_their_rates_are_accepted(home):
    context = make_quick_context(home)
    initial = get_tuning_state(context, "washer")
    assert (initial.reject, initial.review) == pytest.approx(
        (initial.default_reject, initial.default_review)
    )
    scores = sorted(initial.inspector.compute_held_out_scores())
    changes = {"reject_threshold": (scores[-10] + scores[-11]) / 2}
    refusal = tune_champion(context, "washer", changes, "ana")
    state = get_tuning_state(context, "washer")
    assert not refusal.promoted and list_aliases(context) == {"champion": 1}
    assert (state.last_decision["decision"], state.last_decision["who"]) == ("refused", "ana")
    assert state.last_decision["judgement"]["reasons"] == refusal.problems

    assert tune_champion(context, "washer", changes, "ana", accept_rates=True).promoted
    card = get_tuning_state(context, "washer").inspector.card
    assert card.recipe.decision.reject_rate == pytest.approx(11 / (len(scores) + 1))
    assert card.thresholds.reject == pytest.approx(
        changes["reject_threshold"] * initial.inspector.card.thresholds.reject
    )
    with pytest.raises(UsageError, match="now version 3, not 1"):
        tune_champion(context, "washer", changes, "bo", expected_version=1)


def test_tuning_applies_to_the_champion_at_the_time_that_it_gets_the_lock(home, caplog):
    context, replacement = make_context(home), register_variant(home, review_rate=0.08)
    tuner_context = make_quick_context(home)
    with ThreadPoolExecutor() as pool, lock_aliases(context.home, "washer"):
        future = pool.submit(tune_champion, tuner_context, "washer", {"min_defect_area": 4}, "ana")
        wait_until(lambda: "Waiting for another run" in caplog.text)
        context.registry.set_champion(replacement)
    assert (future.result().champion, future.result().promoted) == (2, True)
    decision = load_champion(home).card.recipe.decision
    assert (decision.review_rate, decision.min_defect_area) == (0.08, 4)
