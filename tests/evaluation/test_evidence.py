import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from faultline.datasets.samples import Sample
from faultline.evaluation.evaluate import evaluate_inspections
from faultline.evaluation.evidence import check_rates, combine_checks, compute_type_recalls
from faultline.evaluation.rates import Rate
from faultline.filesystem import FileInfo
from faultline.inspection.result import Inspection
from faultline.recipe import DecisionSettings

SCORES = {"pass": 0.3, "review": 0.9, "reject": 2.0}


def make_evaluation(*groups, trained_uris=()):
    """Each group is a count, a label ("good" or a defect type) and a verdict."""
    inspected = [
        (
            Sample(
                FileInfo(f"{label}/{verdict}", 0, 0, ""),
                "test",
                label != "good",
                defect_type=None if label == "good" else label,
            ),
            Inspection(verdict, SCORES[verdict], defect_type="crack"),
        )
        for count, label, verdict in groups
        for _ in range(count)
    ]
    return evaluate_inspections(inspected, trained_uris=trained_uris)


@given(count=st.integers(0, 30), other_count=st.integers(1, 3000), limit=st.floats(0.001, 0.5))
def test_interval_is_exact_and_required_total_is_minimal(count, other_count, limit):
    rate = Rate(count, count + other_count)
    expected = binomtest(rate.count, rate.total).proportion_ci(0.95, "exact")
    assert rate.compute_interval() == pytest.approx(tuple(expected), abs=1e-9)
    total = rate.compute_required_total(limit)
    enough, too_few = (Rate(count, n).compute_interval()[1] for n in (total, total - 1))
    assert enough <= limit < too_few


@pytest.mark.parametrize(
    ("groups", "escape_rate", "expected_status", "expected_message"),
    [
        ([(368, "good", "pass")], None, "supported", "at most 1.00%, within the 1% limit"),
        ([(367, "good", "pass")], None, "inconclusive", "takes 1 more good images"),
        ([(17, "good", "pass"), (3, "good", "reject")], None, "exceeded", "above the 1% limit"),
        ([(900, "good", "pass"), (100, "good", "review")], None, "exceeded", "above the 5% limit"),
        ([(400, "good", "pass")], 0.1, "inconclusive", "there are no defective test images"),
        ([(400, "good", "pass"), (36, "crack", "review")], 0.1, "supported", "0 of 36 defective"),
        ([(400, "good", "pass"), (9, "crack", "pass")], 0.1, "exceeded", "above the 10% limit"),
        ([(50, "crack", "reject")], None, "inconclusive", "there are no good test images"),
    ],
)
def test_rates_are_supported_only_by_enough_images(
    groups, escape_rate, expected_status, expected_message
):
    decision = DecisionSettings(0.01, 0.05, escape_rate=escape_rate)
    checks = check_rates({"test": make_evaluation(*groups)}, decision)
    assert combine_checks(checks) == expected_status
    assert expected_message in " ".join(check.describe_result() for check in checks)


def test_holdout_is_a_separate_source_that_can_exceed_a_limit():
    evaluations = {
        "test": make_evaluation((400, "good", "pass")),
        "holdout": make_evaluation((5, "good", "reject")),
    }
    checks = check_rates(evaluations, DecisionSettings(0.01, 0.05))
    assert [(c.source, c.status) for c in checks if c.name == "false rejects"] == [
        ("test", "supported"),
        ("holdout", "exceeded"),
    ]
    assert combine_checks(checks) == "exceeded"


def test_recall_by_type_leaves_out_trained_defects():
    groups = [(2, "crack", "review"), (1, "crack", "pass"), (7, "crack", "reject")]
    evaluation = make_evaluation(*groups, (4, "dent", "reject"), trained_uris={"crack/reject"})
    assert [
        (entry.defect_type, entry.recall, entry.rejected_count, entry.named_count)
        for entry in compute_type_recalls(evaluation)
    ] == [("crack", Rate(2, 3), 0, 2), ("dent", Rate(4, 4), 4, 0)]
    assert evaluation.metrics["escape_rate"] == 1 / 7
