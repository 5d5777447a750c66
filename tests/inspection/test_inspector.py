import io
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image

import faultline
from faultline.datasets.synthetic import draw_part
from faultline.errors import ModelError
from faultline.images.decode import to_png
from faultline.inspection.overlay import render_heatmap
from faultline.recipe import DecisionSettings
from tests.helpers import SMALL_RECIPE, make_image, make_jpeg, write_file

DEFECTIVE, MASK = draw_part("demo-washer", "x", "foreign body")


def make_spot_image(x, y):
    return cv2.circle(make_image(seed="spot").copy(), (x, y), 22, (230, 40, 40), -1)


def test_a_defect_is_rejected_where_it_is(washer):
    inspection = washer.inspect(DEFECTIVE)
    region = inspection.regions[0]
    y, x = np.argwhere(MASK).mean(0)
    assert inspection.verdict == "reject" and inspection.score > 1
    assert region.x < x < region.x + region.width and region.y < y < region.y + region.height
    assert inspection.anomaly_map.shape == MASK.shape and inspection.anomaly_map[MASK].mean() > 1


def test_good_images_have_no_regions_and_transparent_overlay(washer):
    passed = [
        i
        for i in washer.inspect_many(make_image(seed=f"new{n}") for n in range(20))
        if i.verdict == "pass"
    ]
    assert len(passed) >= 16 and not any(inspection.regions for inspection in passed)
    assert np.mean([render_heatmap(inspection)[..., 3].mean() for inspection in passed]) < 2


@pytest.mark.parametrize("corner", [(0, 0), (447, 447), (447, 224)])
def test_a_defect_at_the_frames_edge_is_found(washer, corner):
    assert washer.inspect(make_spot_image(*corner)).verdict == "reject"


def test_one_image_gives_one_result_however_it_is_given(washer, tmp_path):
    washer.save(tmp_path / "model")
    path = write_file(tmp_path / "part.png", to_png(DEFECTIVE))
    forms = [
        path,
        tmp_path / "part.png",
        to_png(DEFECTIVE),
        b"junk",
        Image.open(path),
        DEFECTIVE / 255,
    ]
    results = list(faultline.load(tmp_path / "model").inspect_many(forms))
    assert results.pop(3).verdict == "error"
    assert results == [washer.inspect(DEFECTIVE)] * 5


def test_threads_may_share_an_inspector(washer):
    images = [DEFECTIVE, make_image(seed="new")] * 4
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(washer.inspect, images)) == list(map(washer.inspect, images))


def test_a_score_that_is_not_finite_is_an_error(washer):
    tensors = washer.tensors | {"head.local_weight": np.array(np.nan, np.float32)}
    broken = faultline.Inspector(washer.card, tensors, faultline.Runtime("torch"))
    assert broken.inspect(DEFECTIVE).error == "the score is not a finite number"


def test_a_users_threshold_is_used_and_recorded(washer, tmp_path):
    washer.with_decision_settings(DecisionSettings(reject_threshold=2.0)).save(tmp_path)
    assert faultline.load(tmp_path).inspect(DEFECTIVE).score == pytest.approx(
        washer.inspect(DEFECTIVE).score / 2
    )
    assert json.loads((tmp_path / "model.json").read_text())["thresholds"]["source"] == "user"


def test_a_region_of_interest_excludes_clutter(washer, tmp_path):
    ring = cv2.circle(np.zeros((100, 100), np.uint8), (50, 50), 36, 255, -1)
    for decision in (
        DecisionSettings(roi_boxes=((0.3, 0.3, 1, 1),)),
        DecisionSettings(roi=write_file(tmp_path / "roi.png", to_png(ring))),
    ):
        focused = washer.with_decision_settings(decision)
        clutter, defect = (
            focused.inspect(make_spot_image(5, 5)),
            focused.inspect(make_spot_image(300, 300)),
        )
        assert clutter.anomaly_map[:50, :50].max() == 0
        assert clutter.score < washer.inspect(make_spot_image(5, 5)).score / 2.5
        assert defect.verdict == "reject"


def test_a_defect_below_the_smallest_area_passes(washer):
    area = washer.inspect(DEFECTIVE).regions[0].area
    verdicts = [
        washer.with_decision_settings(DecisionSettings(min_defect_area=a))
        .inspect(DEFECTIVE)
        .verdict
        for a in (area // 3, area * 4)
    ]
    assert verdicts == ["reject", "pass"]


@pytest.mark.parametrize(
    ("count", "expected_message"), [(1, "the threshold is a guess"), (2, "33.3%"), (4, "20.0%")]
)
def test_a_few_images_train_and_state_the_supported_rate(count, expected_message, caplog):
    inspector = faultline.fit([make_image(seed=n) for n in range(count)], **SMALL_RECIPE)
    assert expected_message in inspector.card.promise
    assert inspector.inspect(make_image(seed=0)).verdict == "pass"
    assert inspector.inspect(DEFECTIVE).score > 2 * inspector.inspect(make_image(seed="new")).score


def test_defects_among_the_good_images_are_set_aside():
    good = [make_image(seed=f"train{n}") for n in range(49)]
    inspector = faultline.fit(
        [*good, make_image(seed="dirty", defect="foreign body"), b"junk"], **SMALL_RECIPE
    )
    assert inspector.card.set_aside == ("image 49",)
    assert inspector.card.thresholds.reject_rate == 2 / 51
    assert inspector.inspect(DEFECTIVE).verdict == "reject"


@pytest.mark.parametrize(("good_count", "defect_count"), [(9, 1), (29, 1), (20, 2)])
def test_defects_in_a_small_set_do_not_set_the_threshold(good_count, defect_count):
    good = [make_image(seed=f"train{n}") for n in range(good_count)]
    defects = [make_image(seed=f"dirty{n}", defect="foreign body") for n in range(defect_count)]
    inspector = faultline.fit([*defects, *good], **SMALL_RECIPE)
    assert set(inspector.card.set_aside) == {f"image {n}" for n in range(defect_count)}
    assert {i.verdict for i in inspector.inspect_many([DEFECTIVE, *defects])} == {"reject"}


def test_a_small_defect_in_a_large_frame_is_found():
    def make_fabric_image(seed):
        noise = np.random.default_rng(seed).normal(128, 60, (400, 2000)).astype(np.float32)
        return cv2.GaussianBlur(noise, (0, 0), 2).astype(np.uint8)

    settings = SMALL_RECIPE | {"views": {"smallest_defect": 20}, "maps": {}}
    inspector = faultline.fit([make_fabric_image(n) for n in range(6)], **settings)
    inspection = inspector.inspect(cv2.circle(make_fabric_image(9), (1700, 300), 10, 40, -1))
    region = inspection.regions[0]
    assert inspector.card.encoding.tiles.count == (1, 3) and inspection.verdict == "reject"
    assert region.x < 1700 < region.x + region.width < region.x + 400


@pytest.mark.parametrize(
    ("name", "corrupt", "expected_message"),
    [
        (
            "weights.safetensors",
            lambda data: data[:-1] + b"\xff",
            r"weights\.safetensors is missing or damaged",
        ),
        ("model.json", lambda data: data[:200], r"model\.json is damaged"),
        ("model.json", lambda data: data.replace(b'"reject": ', b'"reject": 9'), "checksum"),
        (
            "model.json",
            lambda data: data.replace(b'"format": 3', b'"format": 4'),
            "format 4, newer",
        ),
    ],
)
def test_a_damaged_or_newer_model_is_refused_by_name(
    washer, tmp_path, name, corrupt, expected_message
):
    washer.save(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.json", "weights.safetensors"]
    (tmp_path / name).write_bytes(corrupt((tmp_path / name).read_bytes()))
    with pytest.raises(ModelError, match=expected_message):
        faultline.load(tmp_path)


@pytest.mark.parametrize(
    "url", ["https://me:hunter2@host/w.safetensors", "https://host/w?X-Amz-Signature=hunter2"]
)
def test_a_saved_model_holds_no_credentials_and_loads(washer, tmp_path, url):
    backbone = replace(washer.card.recipe.backbone, weights=url)
    card = replace(washer.card, recipe=replace(washer.card.recipe, backbone=backbone))
    faultline.Inspector(card, washer.tensors).save(tmp_path)
    assert "hunter2" not in (tmp_path / "model.json").read_text()
    assert faultline.load(tmp_path).card.thresholds == card.thresholds


def test_a_strong_defects_region_is_close_to_its_size(washer):
    region = washer.inspect(
        cv2.circle(make_image().copy(), (330, 224), 30, (255, 0, 0), -1)
    ).regions[0]
    assert max(region.width, region.height) < 2.5 * 60


def test_a_jpeg_and_its_decoded_pixels_have_the_same_score(washer):
    jpeg = make_jpeg(seed="new")  # over twice the encoder's size, so libjpeg could reduce it
    assert washer.inspect(jpeg).score == washer.inspect(Image.open(io.BytesIO(jpeg)).copy()).score
