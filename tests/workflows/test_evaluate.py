"""`evaluate` and its sign-off report, with a registered model."""

import base64
import csv
import json
import re
from dataclasses import replace
from html import escape
from types import SimpleNamespace

import numpy as np
import pytest

from faultline.cli.main import build_parser
from faultline.datasets.synthetic import draw_part
from faultline.errors import UsageError
from faultline.hashing import compute_sha256
from faultline.images.decode import decode_image, to_jpeg, to_png
from faultline.inspection.inspector import Inspector
from faultline.workflows.evaluate import evaluate_categories
from tests.helpers import make_context, make_jpeg, register_inspector, write_file

MARKUP_NAME = "<img src=x onerror=alert(1)>.jpg"
FORMULA_TYPE = "=1+cmd"


@pytest.fixture(scope="module")
def scenario(washer, tmp_path_factory):
    """A good image labelled defective is an escape, and a defect labelled good a false reject."""
    root = tmp_path_factory.mktemp("evaluate")
    pixels, mask = draw_part("demo-washer", "bad", "foreign body")
    trained_defect = make_jpeg(seed="trained", defect="foreign body")
    candidates = [make_jpeg(seed=f"test{index}") for index in range(4)]
    lowest, second_lowest, *_ = sorted(candidates, key=lambda data: washer.inspect(data).score)
    files = {
        "test/good/ok.jpg": second_lowest,
        "test/good/mislabelled.jpg": make_jpeg(seed="x", defect="foreign body"),
        "test/good/empty.jpg": b"",
        "test/dirt/caught.jpg": to_jpeg(pixels),
        "test/dirt/trained.jpg": trained_defect,
        f"test/{FORMULA_TYPE}/{MARKUP_NAME}": lowest,
        f"ground_truth/{FORMULA_TYPE}/{MARKUP_NAME}.png": to_png(mask),
    }
    for name, data in files.items():
        write_file(root / "data/washer" / name, data)
    card = replace(washer.card, trained_on_defects=(compute_sha256(trained_defect),))
    register_inspector(root / "home", "washer", Inspector(card, washer.tensors))
    return SimpleNamespace(home=root / "home", data=str(root / "data"))


def run_evaluate(scenario, output_directory, *settings):
    """Returns the metrics, the page and the CSV's rows by file name."""
    arguments = build_parser().parse_args(
        ["evaluate", scenario.data, "--version=1", f"--out={output_directory}"]
    )
    result = arguments.handler(make_context(scenario.home, *settings), arguments)
    assert not result.failed
    with open(output_directory / "images.csv", encoding="utf-8-sig", newline="") as file:
        rows = {row["uri"].rpartition("/")[2]: row for row in csv.DictReader(file)}
    metrics = json.loads(json.dumps(result.value))["washer"]
    return metrics, (output_directory / "report.html").read_text(), rows


def test_report_shows_every_image_and_each_misjudged_one(scenario, washer, tmp_path):
    metrics, page, rows = run_evaluate(scenario, tmp_path)
    assert {name: (row["label"], row["outcome"]) for name, row in rows.items()} == {
        "ok.jpg": ("good", "correct"),
        "mislabelled.jpg": ("good", "false reject"),
        "empty.jpg": ("good", "error"),
        "caught.jpg": ("defective", "correct"),
        "trained.jpg": ("defective", "trained on"),
        MARKUP_NAME: ("defective", "escape"),
    }
    inspection = washer.inspect(rows["caught.jpg"]["uri"])
    assert float(rows["caught.jpg"]["score"]) == pytest.approx(inspection.score)
    assert rows[MARKUP_NAME]["labelled_type"] == f"'{FORMULA_TYPE}"
    assert (metrics["false_reject_rate"], metrics["escape_rate"]) == (0.5, 0.5)

    assert "The evidence does not support the configured rates: a limit is exceeded." in page
    assert "1 of 2" in page and "1.3% to 98.7%" in page
    assert "trained.jpg: the model was trained on it" in page
    assert "empty.jpg: the file is empty" in page
    assert MARKUP_NAME not in page
    assert all(source.startswith("data:") for source in re.findall(r'src="([^"]*)"', page))

    escape_figure, false_reject_figure = re.findall(r"(?s)<figure>.*?</figure>", page)
    assert escape(MARKUP_NAME) in escape_figure and "mislabelled.jpg" in false_reject_figure
    original, overlay = decode_embedded_images(escape_figure)
    assert (overlay[..., 0] - overlay[..., 2] > 60).any()
    assert (original[..., 2] - original[..., 0] > 150).any()  # the true mask's outline
    original, overlay = decode_embedded_images(false_reject_figure)
    assert np.abs(overlay - original).max() > 50


def decode_embedded_images(html):
    encoded = re.findall(r'base64,([^"]*)"', html)
    return [decode_image(base64.b64decode(text)).pixels.astype(int) for text in encoded]


def test_decision_settings_are_applied_and_stated(scenario, tmp_path):
    metrics, page, rows = run_evaluate(scenario, tmp_path, "decision.reject_threshold=0.01")
    assert (metrics["false_reject_rate"], metrics["escape_rate"]) == (1, 0)
    assert rows["ok.jpg"]["verdict"] == "reject"
    assert "decision.reject_threshold=0.01" in page


def test_setting_that_needs_training_is_refused(scenario):
    with pytest.raises(UsageError, match=r"views\.tokens is 144 in version 1 of washer"):
        evaluate_categories(
            make_context(scenario.home, "views.tokens=256"), scenario.data, number=1
        )


def test_good_directory_of_a_new_data_set_is_evaluated(scenario, tmp_path):
    write_file(tmp_path / "washer/sano/a.jpg", make_jpeg(seed="test0"))
    write_file(tmp_path / "washer/bad/a.jpg", make_jpeg(seed="x", defect="foreign body"))
    context = make_context(scenario.home, "data.labels.sano=good")
    evaluation = evaluate_categories(context, str(tmp_path), number=1).evaluations["washer"]
    assert evaluation.metrics["image_auroc"] == 1
