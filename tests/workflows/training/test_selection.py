"""Which images a category trains on, and its fingerprint."""

import hashlib
import json
from dataclasses import FrozenInstanceError

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from faultline.datasets.samples import CategoryDataset, Sample
from faultline.filesystem import FileInfo
from faultline.images.decode import to_png
from faultline.images.metadata import ImageMetadata
from faultline.storage.feedback import Feedback, Mark
from faultline.storage.holdout import compute_holdout_size, select_holdout
from faultline.workflows.training import stages
from faultline.workflows.training.plan import make_plan
from faultline.workflows.training.registry_state import RegistryState
from faultline.workflows.training.scan import scan_metadata
from faultline.workflows.training.selection import HoldoutRequest, select_images
from faultline.workflows.training.worker import TrainingJob
from tests.helpers import make_context, make_jpeg, write_file


def make_digests(prefix, count):
    return [hashlib.sha256(f"{prefix}{n}".encode()).hexdigest() for n in range(count)]


def read_inputs(context, data):
    (dataset,) = stages.find_datasets(context, str(data), ())
    return stages.read_inputs(context, dataset, RegistryState())


def plan_inputs(inputs, metadata):
    selection = select_images(inputs.dataset, metadata, inputs.marks, 100, HoldoutRequest())
    return make_plan(inputs.dataset.name, inputs.settings.recipe, selection)


def plan_directory(context, data):
    inputs = read_inputs(context, data)
    return plan_inputs(inputs, scan_metadata(context, [inputs.dataset]))


@pytest.fixture
def data(tmp_path):
    for n in range(4):
        write_file(tmp_path / f"washer/train/good/{n}.jpg", make_jpeg(seed=f"train{n}"))
    return tmp_path / "washer"


@given(st.integers(0, 600), st.integers(0, 600), st.integers(0, 600), st.floats(0, 0.5))
def test_holdout_is_a_stable_subset_of_the_current_images(old_count, start, count, fraction):
    digests = make_digests("good", 1200)
    previous = select_holdout(digests[:old_count], set(), set(), fraction)
    good, trained = digests[start : start + count], set(digests[:old_count]) - previous
    holdout = select_holdout(good, previous, trained, fraction)
    assert holdout <= set(good)
    assert compute_holdout_size(count, fraction) <= len(holdout) <= count // 2
    assert not holdout or count - len(holdout) >= 10
    assert holdout <= previous or previous & set(good) <= holdout
    assert not holdout & trained or set(good) - trained <= holdout
    assert select_holdout(good, holdout, set(good) - holdout, fraction) == holdout


@pytest.mark.parametrize(
    ("image_count", "mark_count", "expected_mark_count"),
    [(500, 1995, 450), (3000, 1995, 975), (3000, 10, 10), (5, 12, 12)],
)
def test_good_marks_leave_half_of_the_sample_to_unmarked_images(
    image_count, mark_count, expected_mark_count
):
    marks = {
        digest: Mark(digest, "good", "operator", f"{index:05}")
        for index, digest in enumerate(make_digests("mark", mark_count))
    }
    digests = [*marks, *make_digests("good", image_count)]
    samples = [
        Sample(FileInfo(d, 1, 0, ""), "train", False, is_marked_good=d in marks) for d in digests
    ]
    metadata = {digest: ImageMetadata(digest, 64, 64, contrast=1.0) for digest in digests}
    selection = select_images(
        CategoryDataset("washer", samples), metadata, marks, 2000, HoldoutRequest(0.1)
    )
    learned_marks = {image.digest for image in selection.train_images} & marks.keys()
    assert learned_marks == set(list(marks)[-expected_mark_count:])
    unmarked_count = len(selection.train_images) + len(selection.held_out) - len(learned_marks)
    assert unmarked_count == min(image_count, 2000 - expected_mark_count)


def test_each_defect_and_its_type_mask_and_box_change_the_fingerprint(data, tmp_path):
    context = make_context(tmp_path / "home")
    feedback, defect = Feedback(context.home, "washer"), make_jpeg(seed="a", defect="stain")
    plans = [plan_directory(context, data)]
    write_file(data / "train/stain/a.jpg", defect)
    plans.append(plan_directory(context, data))
    metadata = plans[-1].defects[0].metadata
    mask = np.zeros((metadata.height, metadata.width), bool)
    for row_count in (10, 20):
        mask[:row_count] = True
        write_file(data / "ground_truth/stain/a_mask.png", to_png(mask))
        plans.append(plan_directory(context, data))
        assert np.array_equal(plans[-1].defects[0].read_mask(), mask)
    feedback.add_mark(defect, "defective", "operator", defect_type="oil")
    plans.append(plan_directory(context, data))
    (planned,) = plans[-1].defects
    assert planned.sample.defect_type == "oil" and np.array_equal(planned.read_mask(), mask)
    feedback.add_mark(defect, "defective", "operator", box=(0.5, 0, 1, 0.25))
    plans.append(plan_directory(context, data))
    (planned,) = plans[-1].defects
    assert planned.sample.defect_type == "stain"
    assert planned.read_mask()[0, -1] and planned.read_mask().mean() == pytest.approx(1 / 8, 0.05)

    assert len({plan.fingerprint for plan in plans}) == len(plans)
    assert {len(plan.train_images) for plan in plans} == {4}
    write_file(data / "test/stain/b.jpg", make_jpeg(seed="b", defect="stain"))
    with_test_image = plan_directory(context, data)
    assert with_test_image.fingerprint == plans[-1].fingerprint
    assert with_test_image.evaluation_key != plans[-1].evaluation_key


def test_a_manifest_and_data_labels_give_the_same_defects_as_directories(data, tmp_path):
    context = make_context(tmp_path / "home")
    write_file(data / "train/stain/a.jpg", make_jpeg(seed="a", defect="stain"))
    expected = plan_directory(context, data)
    rows = [f"washer/train/good/{n}.jpg,good,train" for n in range(4)]
    rows = ["image,label,split", *rows, "washer/train/stain/a.jpg,stain,train"]
    manifest = write_file(tmp_path / "washer.csv", "\n".join(rows).encode())
    assert plan_directory(context, manifest).fingerprint == expected.fingerprint
    (data / "train/good").rename(data / "train/conforme")
    labelled = make_context(tmp_path / "home", "data.labels.conforme=good")
    assert plan_directory(labelled, data).fingerprint == expected.fingerprint
    assert len(expected.defects) == 1


def test_marks_override_directories_and_a_defect_is_never_good(data, tmp_path):
    context = make_context(tmp_path / "home")
    feedback = Feedback(context.home, "washer")
    write_file(data / "train/stain/copy.jpg", make_jpeg(seed="train0"))
    write_file(data / "train/stain/acceptable.jpg", make_jpeg(seed="other"))
    write_file(data / "train/stain/corrupt.jpg", b"junk")
    accepted = feedback.add_mark(make_jpeg(seed="other"), "good", "operator")
    rejected = feedback.add_mark(make_jpeg(seed="train1"), "defective", "operator")
    plan = plan_directory(context, data)
    names = {image.uri.rpartition("/")[2] for image in plan.train_images}
    assert names == {"2.jpg", "3.jpg", accepted.content}
    defect_names = {image.uri.rpartition("/")[2] for image in plan.defects}
    assert defect_names == {"copy.jpg", rejected.content}
    files = {finding.kind: finding.files for finding in plan.findings}
    assert files["conflict"] == (f"{data}/train/good/0.jpg",)
    assert "corrupt.jpg" in files["unreadable"][0]


def test_a_plan_is_frozen_and_making_it_writes_nothing(data, tmp_path):
    context = make_context(tmp_path / "home")
    inputs = read_inputs(context, data)
    metadata = scan_metadata(context, [inputs.dataset])
    paths = set(tmp_path.rglob("*"))
    with pytest.raises(FrozenInstanceError):
        plan_inputs(inputs, metadata).fingerprint = ""
    assert set(tmp_path.rglob("*")) == paths


def test_metadata_cache_round_trips_and_an_older_one_is_rescanned(data, tmp_path, capsys):
    context = make_context(tmp_path / "home")
    datasets = [read_inputs(context, data).dataset]
    expected = scan_metadata(context, datasets)
    assert "Reading: 0 of 4" in capsys.readouterr().err
    assert scan_metadata(context, datasets) == expected and not capsys.readouterr().err
    format_1 = {
        sample.file.uri: [sample.file.version_token, "digest", 1, 1, None, 0.5, None]
        for sample in datasets[0].samples
    }
    write_file(tmp_path / "home/surveys/washer/facts.json", json.dumps(format_1).encode())
    assert scan_metadata(context, datasets) == expected


def test_an_image_that_fails_to_encode_is_not_in_the_fingerprint(data, tmp_path):
    context = make_context(tmp_path / "home")
    complete_plan = plan_directory(context, data)

    def make_job_and_corrupt_image(inputs, metadata):
        write_file(data / "train/good/0.jpg", b"overwritten after the scan")
        return TrainingJob(plan_inputs(inputs, metadata))

    prepared = stages.prepare_jobs(
        context, {"washer": read_inputs(context, data)}, make_job_and_corrupt_image
    )
    partial_plan = prepared.jobs["washer"].plan
    assert prepared.encoded_count == len(partial_plan.train_images) == 3
    assert "0.jpg" in partial_plan.findings[0].files[0]
    assert partial_plan.fingerprint != complete_plan.fingerprint
    (data / "train/good/0.jpg").unlink()
    assert partial_plan.fingerprint == plan_directory(context, data).fingerprint
