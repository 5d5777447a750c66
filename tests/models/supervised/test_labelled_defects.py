from dataclasses import replace

import cv2
import numpy as np
import pytest

import faultline
from faultline.datasets.synthetic import draw_part
from faultline.errors import UsageError
from faultline.images.decode import to_png
from tests.helpers import SMALL_RECIPE, make_image, write_file

GOOD = [make_image("washer", f"train{n}") for n in range(40)]  # those of the `washer` fixture


def draw_defects(defect_type, prefix, count):
    return [draw_part("demo-washer", f"{prefix}{n}", defect_type) for n in range(count)]


def compute_scores(inspector, images):
    return np.array([inspection.score for inspection in inspector.inspect_many(images)])


@pytest.fixture(scope="module")
def supervised():
    scratches = draw_defects("scratch", "labelled", 6)
    box = cv2.boundingRect(scratches[0][1].astype(np.uint8))
    defects = {
        "scratch": [(scratches[0][0], box), scratches[1][0], *scratches[2:]],
        "stain": draw_defects("stain", "labelled", 6),
    }
    return faultline.fit(GOOD, defects=defects, **SMALL_RECIPE)


def test_labelled_types_score_higher_and_are_named(supervised, washer):
    for defect_type in ("scratch", "stain"):
        images = [pixels for pixels, _ in draw_defects(defect_type, "new", 5)]
        inspections = list(supervised.inspect_many(images))
        assert [i.defect_type for i in inspections].count(defect_type) >= 4
        assert all(i.defect_type == i.regions[0].defect_type for i in inspections if i.regions)
        gains = np.array([i.score for i in inspections]) / compute_scores(washer, images)
        assert np.median(gains) > 1.2


def test_an_unlabelled_type_is_still_rejected_and_has_no_name(supervised, washer):
    image = cv2.circle(make_image(seed="new").copy(), (20, 20), 40, (40, 60, 230), -1)
    inspection = supervised.inspect(image)
    assert inspection.verdict == "reject" and inspection.defect_type is None
    assert inspection.score > 0.75 * washer.inspect(image).score


def test_the_thresholds_keep_their_rates(supervised, washer):
    assert supervised.card.thresholds.reject_rate == washer.card.thresholds.reject_rate
    assert supervised.card.trained_on == washer.card.trained_on
    assert len(supervised.card.trained_on_defects) == 12
    scores = compute_scores(supervised, [make_image(seed=f"new{n}") for n in range(20)])
    assert (scores >= 1).sum() <= 2


def test_a_saved_model_keeps_its_scores_types_and_escape_rate(supervised, tmp_path):
    decision = replace(supervised.card.recipe.decision, escape_rate=0.01)
    supervised.with_decision_settings(decision).save(tmp_path)
    loaded, image = faultline.load(tmp_path), draw_defects("stain", "new", 1)[0][0]
    assert loaded.card.thresholds.source == "labelled defects"
    assert "Labelled defects (12) support 7.7%" in loaded.card.promise
    assert "needs 99 defects" in loaded.card.promise
    actual, expected = loaded.inspect(image), supervised.inspect(image)
    assert (actual.score, actual.defect_type) == (expected.score, expected.defect_type)


@pytest.mark.parametrize(
    "recipe",
    [SMALL_RECIPE, {"method": "ocformer", "ocformer": {"tokens": 36, "classifier": "kde"}}],
)
def test_one_defect_in_a_train_directory_is_learned(recipe, tmp_path):
    for index, pixels in enumerate(GOOD[:8]):
        write_file(tmp_path / f"washer/train/good/{index}.png", to_png(pixels))
    ((pixels, _),) = draw_defects("foreign body", "labelled", 1)
    write_file(tmp_path / "washer/train/dirt/0.png", to_png(pixels))
    card = faultline.fit(tmp_path / "washer", **recipe).card
    assert (len(card.trained_on), len(card.trained_on_defects)) == (8, 1)
    assert card.defect_types == ("dirt",)


def test_a_single_image_in_place_of_a_list_is_refused():
    with pytest.raises(UsageError, match=r"defects\['crack'\] must be a list"):
        faultline.fit(GOOD, defects={"crack": "crack.png"})
