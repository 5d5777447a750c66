"""Repeated runs of `train` on changing data, marks and settings, in this process."""

import csv
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from faultline.cli.training import print_train_summary
from faultline.hashing import compute_sha256
from faultline.images.decode import to_png
from faultline.storage.feedback import Feedback
from faultline.storage.holdout import list_holdout
from faultline.storage.home import Home
from faultline.workflows.training.pipeline import train_categories
from tests.helpers import generate_dataset, make_context, make_jpeg, write_file

DEFECT = make_jpeg("washer", "x", "foreign body")


@pytest.fixture
def data(trained_root, tmp_path):
    return shutil.copytree(trained_root.data / "washer", tmp_path / "data/washer")


def run_training(home, data, *settings, promote=False):
    with make_context(home, "gate.synthetic=12", *settings) as context:
        return train_categories(context, str(data), promote=promote)


def train_category(home, data, *settings, promote=False):
    (result,) = run_training(home, data, *settings, promote=promote).categories
    assert result.error is None
    return result


def load_champion(home):
    context = make_context(home)
    return context.load_inspector(context.registry.get_version("washer"))


def list_finding_lines(result, kind):
    return [line for finding in result.findings if finding.kind == kind for line in finding.files]


def test_a_wrong_good_mark_is_questioned_and_its_correction_takes_effect(home, data, capsys):
    feedback = Feedback(Home(str(home)), "washer")
    mark = feedback.add_mark(DEFECT, "good", "night shift", uri="line/x.jpg")
    summary = run_training(home, data, promote=True)
    (line,) = list_finding_lines(summary.categories[0], "questioned mark")
    assert "line/x.jpg" in line and "night shift" in line
    print_train_summary(asdict(summary))
    output = capsys.readouterr().out
    assert "champion v1" in output and "challenger v2" in output and "train/good" in output
    assert summary.categories[0].signoff in output

    feedback.undo_mark(mark.content, "day shift")
    result = train_category(home, data, promote=True)
    assert (result.version, result.alias, result.refused) == (1, "champion", [])
    assert load_champion(home).inspect(DEFECT).verdict == "reject"


def test_labelled_defects_are_learned_and_count_in_no_test_metric(home, data):
    write_file(data / "train/stain/0.jpg", stain := make_jpeg(seed="s", defect="stain"))
    marked = (data / "test/dirt/0.jpg").read_bytes()
    Feedback(Home(str(home)), "washer").add_mark(
        marked, "defective", "operator", defect_type="dirt", box=(0.1, 0.1, 0.9, 0.9)
    )
    # A certain escape, which is 1 of 3 defects if the marked image counts.
    write_file(data / "test/dirt/1.jpg", make_jpeg(seed="train1") + b"\0")
    summary = run_training(home, data)
    (result,) = summary.categories
    assert (summary.encoded, result.images, result.defects) == (2, 36, 2)
    assert result.metrics["escape_rate"] == 1 / 2
    context = make_context(home)
    card = context.load_inspector(context.registry.get_version("washer", result.version)).card
    assert set(card.trained_on_defects) == {compute_sha256(stain), compute_sha256(marked)}
    assert set(card.defect_types) == {"dirt", "stain"}


def test_new_test_images_give_new_metrics_without_a_new_version(home, data):
    write_file(data / "test/good/mislabelled.jpg", DEFECT)
    (data / "test/good/unreadable.jpg").symlink_to("unreadable.jpg")
    result = train_category(home, data)
    assert (result.status, result.version) == ("unchanged", 1)
    assert any("unreadable.jpg" in line for line in list_finding_lines(result, "unreadable"))
    with Path(result.signoff).with_name("images.csv").open(encoding="utf-8-sig") as file:
        verdicts = {Path(row["uri"]).name: row["verdict"] for row in csv.DictReader(file)}
    assert verdicts["mislabelled.jpg"] == "reject"
    assert "mislabelled.jpg" in Path(result.signoff).read_text()
    registry = make_context(home).registry
    logged = registry.client.get_run(registry.get_version("washer").run).data.metrics
    assert logged["false_reject_rate"] == result.metrics["false_reject_rate"] >= 1 / 4


def test_the_holdout_follows_the_data_and_a_defect_in_it_is_named(home, data):
    deleted_digest, *kept_digests = list_holdout(Home(str(home)), "washer")
    paths = {compute_sha256(path.read_bytes()): path for path in (data / "train/good").iterdir()}
    defect_uri = write_file(paths[deleted_digest], DEFECT)  # the only new image, so it is held out
    result = train_category(home, data, "decision.min_defect_area=1", promote=True)
    assert list_finding_lines(result, "suspect") == [defect_uri]
    assert list(Path(result.folder).glob("report/overlays/set-aside-1-reject.jpg"))
    assert list(list_holdout(Home(str(home)), "washer")) == kept_digests
    assert (result.version, result.alias, result.refused) == (2, "champion", [])
    assert train_category(home, data).status == "unchanged"


def test_a_defect_among_ten_images_is_named_and_one_category_fails_alone(tmp_path):
    data, home, name = tmp_path / "data", tmp_path / "home", "M8 (zinc) A+B #2 น็อต"
    generate_dataset(data, good=9, categories=["washer"])
    (data / "washer").rename(data / name)
    defect_uri = write_file(data / name / "train/good/defect.jpg", DEFECT)
    shutil.copytree(data / name, data / "taken")
    make_context(home).registry.client.create_registered_model("taken")
    nut, taken = run_training(home, data, f"categories.{name}.training.seed=0").categories
    assert taken.status == "failed" and "not Faultline's" in taken.error
    assert nut.alias == "champion" and list_finding_lines(nut, "suspect") == [defect_uri]
    assert list(Path(nut.folder).glob("report/overlays/set-aside-1-reject.jpg"))


def test_settings_and_a_mask_survive_a_rerun_in_a_moved_home(home, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path / "mask.png", to_png(np.pad(np.ones((60, 60), bool), 2)))
    result = train_category(home, data, "decision.roi=mask.png", "decision.min_defect_area=5")
    assert "decision.min_defect_area=5, was 0" in list_finding_lines(result, "changed settings")
    (tmp_path / "mask.png").unlink()
    moved_home = shutil.move(home, tmp_path / "moved")
    result = train_category(moved_home, data, promote=True)
    assert (result.status, result.version, result.alias) == ("unchanged", 2, "champion")
    champion = load_champion(moved_home)
    assert champion.card.recipe.decision.min_defect_area == 5
    assert champion.tensors["roi"].any() and not champion.tensors["roi"].all()
    assert not Path(home).exists()


def test_a_refused_version_does_not_fail_later_runs(home, data):
    blind = "decision={reject_threshold: 1e6, review_threshold: 1e6}"
    assert run_training(home, data, blind, promote=True).failed
    summary = run_training(home, data, promote=True)
    assert not summary.failed and summary.categories[0].version == 1


def test_a_model_whose_files_are_lost_is_trained_again(home, data):
    expected_score = load_champion(home).inspect(DEFECT).score
    shutil.rmtree(home / "models")
    shutil.rmtree(home / "mlflow-artifacts")
    result = train_category(home, data)
    assert (result.status, result.version, result.alias) == ("trained", 1, "champion")
    shutil.rmtree(home / "models")  # so that it comes from MLflow
    assert load_champion(home).inspect(DEFECT).score == expected_score
