"""What the first release stored. Every later one must open these files as they are."""

from pathlib import Path

import pytest

import faultline
from faultline.reporting.report import write_report
from faultline.storage.feedback import Feedback
from faultline.storage.home import Home

STORED = Path(__file__).parent / "format_1"


@pytest.mark.parametrize(("model", "score"), [("mrft", 3.77), ("ocformer", 3.88)])
def test_a_model_scores_as_it_did(model, score):
    inspection = faultline.load(STORED / model).inspect(STORED / "part.jpg")
    assert inspection.score == pytest.approx(score, rel=0.02)


def test_results_open(tmp_path):
    write_report(str(STORED / "results"), str(tmp_path / "r.html"))
    lines = (tmp_path / "r.csv").read_text("utf-8-sig").splitlines()
    assert sorted(line.split(",")[4] for line in lines[1:]) == ["error", "pass", "reject"]


def test_feedback_opens():
    feedback = Feedback(Home(str(STORED)), "washer")
    (mark,) = feedback.get_marks().values()
    assert (mark.label, mark.who, mark.note) == ("defective", "night shift", "dirt")
    assert (
        Path(feedback.get_image_uri(mark.content)).read_bytes()
        == (STORED / "part.jpg").read_bytes()
    )
