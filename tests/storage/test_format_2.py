"""A model stored in format 2, with a part window and labelled defects. It must keep its score."""

from pathlib import Path

import pytest

import faultline

STORED = Path(__file__).parent / "format_2"


def test_a_model_keeps_its_score_and_defect_type():
    inspection = faultline.load(STORED / "mrft").inspect(STORED / "bolt.jpg")
    assert inspection.score == pytest.approx(17546, rel=0.02)
    assert inspection.defect_type == "hole"
