"""Drift and feedback on photographs of real parts."""

import random
from dataclasses import asdict, replace
from functools import cache

import cv2
import numpy as np
import pytest

import faultline
from faultline.evaluation.drift import WINDOW_SIZE, detect_drift
from faultline.images.metadata import read_metadata
from faultline.inspection.training import TrainingImage, train_inspector
from tests.helpers import REAL_DATA, SMALL_RECIPE

DATA = REAL_DATA / "lines" / "transistor"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason=f"the real images are not at {DATA}")


def list_paths(pattern):
    return sorted(map(str, DATA.glob(pattern)))


@cache
def fit_inspector():
    return faultline.fit(
        list_paths("train/good/*")[::2], **SMALL_RECIPE | {"mrft": {"steps": 60, "memory": 3072}}
    )


@cache
def make_drift_row(path, change=None):
    inspection = fit_inspector().inspect(
        change(cv2.imread(path, cv2.IMREAD_COLOR_RGB)) if change else path
    )
    return asdict(inspection.exposure) | {
        "verdict": inspection.verdict,
        "novelty": inspection.novelty,
    }


def blur_image(image):
    return cv2.GaussianBlur(image, (0, 0), 4)


def dim_image(image):
    return cv2.convertScaleAbs(image, alpha=0.7)


@pytest.mark.parametrize(
    ("change", "expected_message"), [(blur_image, "more blurred"), (dim_image, "darker")]
)
def test_a_changed_camera_is_flagged_within_35_images(change, expected_message):
    good = list_paths("test/good/*")
    drift = detect_drift(
        [make_drift_row(path) for path in good[:15]]
        + [make_drift_row(path, change) for path in good[15:50]],
        fit_inspector().card,
    )
    assert drift.state == "camera changed" and expected_message in drift.reason


def test_shuffled_good_images_are_never_flagged():
    good = [make_drift_row(path) for path in list_paths("test/good/*")]
    windows = (
        random.Random(seed).sample(good, size) for seed in range(50) for size in (20, WINDOW_SIZE)
    )
    assert {detect_drift(window, fit_inspector().card).state for window in windows} == {"steady"}


def test_more_defects_are_not_reported_as_a_camera_change():
    mixed = (
        list_paths("test/good/*")[:25]
        + list_paths("test/misplaced/*")
        + list_paths("test/damaged_case/*")
        + list_paths("test/bent_lead/*")[:5]
    )
    assert (
        detect_drift([make_drift_row(path) for path in mixed], fit_inspector().card).state
        == "more bad parts"
    )


def test_a_false_reject_passes_once_marked_and_marked_defects_stay_caught():
    card, runtime = fit_inspector().card, fit_inspector().runtime
    strict = replace(
        card.recipe.decision, reject_rate=0.1, review_rate=0.15
    )  # so that there is a false reject
    before = fit_inspector().with_decision_settings(strict)
    false_rejects = [
        path for path in list_paths("test/good/*") if before.inspect(path).verdict == "reject"
    ]
    defects = [path for path in list_paths("test/[!g]*/*") if before.inspect(path).score > 1.3]
    assert false_rejects and len(defects) > 10

    def load_image(path):
        decoded = card.encoding.decode_image(path)
        ((features, exposure),) = card.encoding.encode_frames([decoded.pixels], runtime)
        return TrainingImage(
            path,
            read_metadata(path).digest,
            decoded.size,
            exposure,
            features.copy,
            decoded.pixels.copy,
            path in false_rejects,
        )

    images = [load_image(path) for path in list_paths("train/good/*")[::2] + false_rejects]
    images.sort(key=lambda image: image.digest)
    after = train_inspector(images, replace(card.recipe, decision=strict), card.encoding, runtime)
    assert {i.verdict for i in after.inspect_many(false_rejects)} == {"pass"}
    assert after.card.thresholds.reject == pytest.approx(before.card.thresholds.reject, rel=0.01)
    assert not set(false_rejects) & set(after.card.set_aside)
    assert np.all([i.verdict != "pass" for i in after.inspect_many(defects)])
