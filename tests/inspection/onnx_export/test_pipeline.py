import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

import faultline
from faultline.config import load_config
from faultline.inspection.onnx_export.pipeline import VERDICTS
from faultline.models.onnx_graph import create_session
from tests.helpers import ROOT, SETTINGS, make_image, register_inspector, require_program, run_cli

FLOAT32 = faultline.Runtime("torch", float32=True)


def fit_small_model(images, preset=None, *settings, **options):
    """Uses only the backbone's first two blocks, which export in a few seconds."""
    config = load_config(preset, ["backbone.layers=[1]", "mrft.steps=20", *settings])
    return faultline.fit(images, config.get_recipe(""), runtime=FLOAT32, **options)


def assert_export_matches(inspector, images, path):
    """Checks `images`, a larger frame, blank frames and a frame of the wrong aspect ratio."""
    inspector.export_onnx(path)
    session = create_session(str(path))
    inspector = faultline.Inspector(inspector.card, inspector.tensors, FLOAT32)
    larger = cv2.resize(images[-1], None, fx=2.3, fy=2.3)
    blanks = [np.full_like(images[0], level) for level in (0, 128)]
    for image in [*images, larger, *blanks]:
        score, verdict, anomaly_map = session.run(None, {"image": image})
        expected = inspector.inspect(image)
        assert VERDICTS[verdict] == expected.verdict
        if image.any() and image.std():
            assert score == pytest.approx(expected.score, rel=0.02)
            assert np.abs(anomaly_map - expected.anomaly_map).max() < 0.03 * anomaly_map.max()
        else:
            assert expected.verdict == "reject"
    score, verdict, _ = session.run(None, {"image": images[0][:40]})
    assert (score, VERDICTS[verdict]) == (np.inf, "error")


@pytest.fixture(scope="module")
def good_images():
    return [make_image("washer", f"train{index}") for index in range(10)]


@pytest.fixture(scope="module")
def test_images():
    return [make_image(), make_image(defect="scratch"), make_image(defect="foreign body")]


def test_default_model_matches_python(washer, test_images, tmp_path):
    assert_export_matches(washer, test_images, tmp_path / "model.onnx")


@pytest.mark.parametrize(
    "changes",
    [{"roi_boxes": ((0.1, 0.1, 0.6, 0.8),)}, {"min_defect_area": 9000, "reject_threshold": 0.7}],
)
def test_decision_settings_match_python(washer, test_images, tmp_path, changes):
    tuned = washer.with_decision_settings(replace(washer.card.recipe.decision, **changes))
    assert tuned.inspect(test_images[-1]).score != washer.inspect(test_images[-1]).score
    assert_export_matches(tuned, test_images, tmp_path / "model.onnx")


def test_tiled_model_matches_python(good_images, test_images, tmp_path):
    def make_strip(image):
        return cv2.resize(image, (840, 140))

    inspector = fit_small_model(
        list(map(make_strip, good_images)), None, *SETTINGS, "views.smallest_defect=8"
    )
    assert inspector.card.encoding.tiles.count != (1, 1)
    assert_export_matches(inspector, list(map(make_strip, test_images)), tmp_path / "model.onnx")


def draw_bolt(seed, has_spot=False, has_stray_object=False):
    """A small, elongated part on a plain background."""
    random = np.random.default_rng(seed)
    image = np.full((300, 360, 3), 200, np.uint8)
    offset = random.uniform(-60, 60, 2)
    angle = random.uniform(0, 360)
    rotation = cv2.getRotationMatrix2D((0, 0), angle, 1)[:, :2]
    outline = np.array([(-22, -60), (22, -60), (7, 60), (-7, 60)]) @ rotation + offset + (180, 150)
    cv2.fillPoly(image, [outline.astype(np.int32)], (60, 70, 90), cv2.LINE_AA)
    if has_spot:
        cv2.circle(image, (offset + np.array([180, 150])).astype(int), 7, (220, 90, 60), -1)
    if has_stray_object:
        cv2.circle(image, (25, 25), 12, (40, 40, 40), -1)
    return (image + random.normal(0, 2, image.shape)).astype(np.uint8)


def test_fast_model_with_a_part_window_and_labelled_defects_matches_python(tmp_path):
    defects = {"spot": [draw_bolt(seed, has_spot=True) for seed in range(30, 34)]}
    inspector = fit_small_model(list(map(draw_bolt, range(12))), "fast", defects=defects)
    assert inspector.card.encoding.part_window.motion == "rotation"
    assert inspector.tensors["classifier.gain"] > 0
    images = [draw_bolt(20), draw_bolt(21, has_stray_object=True), draw_bolt(22, has_spot=True)]
    assert_export_matches(inspector, images, tmp_path / "model.onnx")


def test_ocformer_matches_python(test_images, tmp_path):
    inspector = faultline.load(ROOT / "tests/storage/format_1/ocformer")
    assert_export_matches(inspector, test_images, tmp_path / "model.onnx")


def test_documented_cpp_caller_runs_the_commands_file(washer, tmp_path):
    require_program("g++")
    prefixes = (Path(directory).parent for directory in os.get_exec_path())
    prefix = next((path for path in prefixes if (path / "include/onnxruntime").is_dir()), None)
    if prefix is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("onnxruntime-cpp is not installed")
    (source,) = re.findall(r"```cpp\n(.*?)```", (ROOT / "docs/edge.md").read_text(), re.DOTALL)
    headers = next(prefix.glob("include/onnxruntime/**/onnxruntime_cxx_api.h")).parent
    link_options = f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lonnxruntime"
    command = ["g++", "-std=c++17", f"-I{headers}", "-xc++", "-", *link_options]
    subprocess.run([*command, "-o", tmp_path / "inspect"], input=source.encode(), check=True)

    register_inspector(home := tmp_path / "home", "washer", washer)
    model = run_cli(home, "export", "washer", tmp_path, "--format=onnx", "--version=1")["file"]
    metadata = create_session(model).get_modelmeta().custom_metadata_map
    assert (metadata["category"], metadata["version"]) == ("washer", "1")
    assert float(metadata["review_threshold"]) == washer.card.thresholds.review_score
    image = make_image(defect="foreign body")[:400]
    arguments = [tmp_path / "inspect", model, *map(str, image.shape[1::-1])]
    verdict, score = subprocess.check_output(arguments, input=image.tobytes()).decode().split()
    assert (verdict, float(score)) == ("reject", pytest.approx(washer.inspect(image).score, 0.02))
