"""A home that was moved, and the home in format_1.tar.xz, which the first release wrote.

That home has two versions of `washer`. The champion, version 2, has a mask from the console.
"""

import shutil
import tarfile
from pathlib import Path

import mlflow
import pytest

from faultline.storage.home import Home
from faultline.workflows.promotion.promote import roll_back_champion
from faultline.workflows.promotion.tune import tune_champion
from faultline.workflows.scoring.pipeline import score_archive
from tests.helpers import make_context, read_result_rows, register_inspector

RELEASE_SCORE = 15.57  # of part.jpg


@pytest.fixture
def release_home(tmp_path):
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(tmp_path / "restored 100%")
    return tmp_path / "restored 100%/home"


def test_a_release_home_serves_its_champion_and_loads_through_pyfunc(release_home, monkeypatch):
    context, image = make_context(release_home), str(release_home.parent / "part.jpg")
    champion = context.registry.get_champions()["washer"]
    assert (champion.number, context.registry.get_champion_history("washer")) == (2, [1, 2])
    score_archive(context, image, f"{release_home}/results", category="washer")
    (row,) = read_result_rows(release_home / "results")
    assert (row["model_version"], row["verdict"]) == (2, "reject")

    monkeypatch.setenv("MLFLOW_TRACKING_URI", context.registry.uri)
    predicted = mlflow.pyfunc.load_model("models:/washer@champion").predict(image)
    assert [row["score"], predicted["score"][0]] == pytest.approx([RELEASE_SCORE] * 2, rel=0.03)


def test_a_restored_release_home_finds_its_mask_and_artifacts(release_home):
    context = make_context(release_home, "gate.synthetic=12")
    result = tune_champion(context, "washer", {"reject_threshold": 1.05}, "operator")
    assert (result.challenger, result.promoted) == (3, True)
    version = context.registry.get_version("washer")
    assert Path(context.load_inspector(version).card.recipe.decision.roi).is_relative_to(
        release_home
    )
    assert (release_home / f"mlflow-artifacts/{version.run}/artifacts/model/MLmodel").exists()
    shutil.rmtree(release_home / "models")
    assert [roll_back_champion(context, "washer")[1].number for _ in range(2)] == [2, 1]


def test_a_moved_home_does_not_recreate_its_old_path(home, washer, tmp_path):
    register_inspector(home, "washer", washer)
    Home(str(home)).register_results_directory(f"{home}/results")
    moved_home = home.rename(tmp_path / "moved")
    register_inspector(moved_home, "washer", washer)
    registry = make_context(moved_home).registry
    for version in registry.list_versions("washer"):
        assert registry.get_source_uri(version).startswith(moved_home.as_uri())
        assert registry.has_artifacts(version)
    assert registry.home.list_results_directories() == [f"{moved_home}/results"]
    assert not home.exists()
