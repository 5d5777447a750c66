"""A model stored in format 3, which adds the layout's projection. It must keep its score."""

from pathlib import Path

import pytest

import faultline

STORED = Path(__file__).parent / "format_3"


def test_a_model_keeps_its_score():
    inspection = faultline.load(STORED / "mrft").inspect(STORED / "bolt.jpg")
    assert inspection.score == pytest.approx(1004, rel=0.02)
