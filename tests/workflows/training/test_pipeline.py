"""The main job, through the real command, Ray and MLflow."""

import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import mlflow
import numpy as np
import psutil
import pytest

from faultline import filesystem
from faultline.evaluation.evaluate import METRICS
from faultline.images.decode import to_png
from faultline.storage.feedback import Feedback
from faultline.storage.home import Home
from tests.conftest import get_strace_prefix
from tests.helpers import (
    FLAGS,
    build_command,
    generate_dataset,
    make_context,
    make_jpeg,
    require_program,
    run_cli,
    write_file,
)
from tests.services import SECRET_KEY, filter_running, wait_until

DEFECT = make_jpeg("washer", "x", "foreign body")

USE_RAY = "--set=cluster.trainers=1"


def index_by_category(summary):
    return {result["category"]: result for result in summary["categories"]}


def load_champion(home):
    context = make_context(home)
    return context.load_inspector(context.registry.get_version("washer"))


def get_score(home):
    return load_champion(home).inspect(DEFECT).score


def test_first_versions_become_champions_and_report_their_supported_rates(trained_root):
    washer = index_by_category(trained_root.summary)["washer"]
    assert (washer["status"], washer["alias"], washer["images"]) == ("trained", "champion", 36)
    assert washer["reject_rate"] == 1 / 37 and washer["metrics"]["image_auroc"] == 1
    assert "cut short.jpg" in washer["findings"][0]["files"][0]
    assert trained_root.summary["encoded"] == 92
    assert [(v["category"], v["aliases"]) for v in run_cli(trained_root.home, "models")] == [
        ("board", ["champion"]),
        ("washer", ["champion"]),
    ]


def test_mlflow_has_a_parent_run_and_a_full_one_for_each_category(trained_root):
    registry = make_context(trained_root.home).registry
    client, run_id = registry.client, registry.get_version("washer").run
    run = client.get_run(run_id).data
    assert client.get_run(run.tags["mlflow.parentRunId"]).data.metrics["encoded_images"] == 92
    assert run.params["views.tokens"] == "144" and run.params["data_fingerprint"]
    assert {"threshold.reject", "threshold.review", "image_auroc", "pro"} <= set(run.metrics)
    loss = sorted(client.get_metric_history(run_id, "loss"), key=lambda point: point.step)
    assert loss[-1].value < loss[0].value
    assert {"scores.png", "overlays", "model"} <= {
        file.path for file in client.list_artifacts(run_id)
    }


def test_evaluate_agrees_with_training(trained_root):
    metrics = run_cli(trained_root.home, "evaluate", trained_root.data)["washer"]
    assert metrics == pytest.approx(
        {
            name: index_by_category(trained_root.summary)["washer"]["metrics"][name]
            for name in METRICS
        },
        abs=0.005,
    )
    assert run_cli(trained_root.home, "evaluate", trained_root.data, "--version", 9, status=1) == {}


def test_a_rerun_encodes_and_trains_nothing_even_from_another_directory(
    trained_root, home, tmp_path
):
    summary = run_cli(home, "train", shutil.copytree(trained_root.data, tmp_path / "moved"), *FLAGS)
    assert summary["encoded"] == 0
    assert {(r["status"], r["version"]) for r in summary["categories"]} == {("unchanged", 1)}


def test_only_new_images_are_encoded_and_a_failed_category_stops_no_other(
    trained_root, home, tmp_path
):
    data = shutil.copytree(trained_root.data, tmp_path / "data")
    for n in range(9):
        write_file(data / f"washer/train/good/new{n}.jpg", make_jpeg(seed=f"more{n}"))
    marked_image = make_jpeg(seed="odd", defect="scratch")
    assert load_champion(home).inspect(marked_image).verdict == "reject"
    Feedback(Home(str(home)), "washer").add_mark(marked_image, "good", "inspector")
    write_file(data / "broken/train/good/a.jpg", b"junk")
    for n in range(3):
        write_file(data / f"o'dd: 50%/train/good/{n}.jpg", make_jpeg(seed=f"train{n}"))
        write_file(data / f"blind/train/good/{n}.jpg", make_jpeg(seed=f"train{n}"))
        write_file(data / f"too wide/train/good/{n}.jpg", make_jpeg(seed=f"train{n}"))
    for shard in home.glob("features/*/shards/*"):  # corruption that only a checksum detects
        shard.write_bytes(shard.read_bytes()[:-50] + b"\xff" * 50)

    mask_path = write_file(tmp_path / "mask.png", to_png(np.ones((8, 8), bool)))
    overrides = [
        "--set=categories.blind.decision={reject_threshold: 1e6, review_threshold: 1e6}",
        "--set=categories.too wide.mrft.width=1024",
        "--set=categories.o'dd: 50%.decision.roi=" + os.path.relpath(mask_path),
    ]
    summary = run_cli(home, "train", data, *FLAGS, *overrides, status=1)
    results = index_by_category(summary)
    assert summary["encoded"] == 10
    assert {name: (r["status"], r["alias"]) for name, r in results.items()} == {
        "blind": ("trained", "challenger"),
        "board": ("unchanged", "champion"),
        "broken": ("failed", None),
        "o'dd: 50%": ("trained", "champion"),
        "too wide": ("failed", None),
        "washer": ("trained", "challenger"),
    }
    assert (
        "blind" in results["blind"]["refused"][0] and "mrft.width" in results["too wide"]["error"]
    )
    assert results["washer"]["metrics"]["image_auroc"] == 1
    promoted = index_by_category(
        run_cli(home, "train", data, "--category", "washer", "--promote", *FLAGS)
    )["washer"]
    assert (promoted["status"], promoted["version"], promoted["alias"]) == (
        "unchanged",
        2,
        "champion",
    )
    champion = load_champion(home)
    # new3 is a good washer 4 deviations off centre, which may be set aside. The marked one may not.
    assert {Path(uri).name for uri in champion.card.set_aside} <= {"new3.jpg"}
    verdicts = [
        i.verdict
        for i in champion.inspect_many([marked_image, make_jpeg(seed="x", defect="stain")])
    ]
    assert verdicts == ["pass", "reject"]


@pytest.fixture(scope="module")
def check_run(trained_root, tmp_path_factory):
    """`check` on Ray Data and Ray Train, with its network calls traced."""
    root = tmp_path_factory.mktemp("check")
    home = shutil.copytree(trained_root.home, root / "home")
    data = shutil.copytree(trained_root.data / "washer", root / "washer")
    defect_uri = write_file(data / "train/good/defect.jpg", DEFECT)
    shutil.copy(data / "test/good/0.jpg", data / "train/good/leak.jpg")
    results = run_cli(home, "check", data, *FLAGS, USE_RAY, prefix=get_strace_prefix(root))
    return SimpleNamespace(root=root, home=home, defect_uri=defect_uri, result=results["washer"])


def test_check_ranks_and_shows_a_defect_among_the_good_images(check_run):
    checked, home = check_run.result, check_run.home
    first = checked["suspects"][0]
    assert (first["uri"], first["set_aside"]) == (check_run.defect_uri, True)
    assert Path(first["overlay"]).is_file()
    assert {directory["role"] for directory in checked["directories"]} >= {"good", "defective"}
    assert {"unreadable", "leak", "suspect", "too few images"} <= {
        finding["kind"] for finding in checked["findings"]
    }
    assert len(run_cli(home, "models")) == 2


def test_killed_in_every_phase_a_rerun_gives_the_same_model_and_leaves_no_process(
    trained_root, tmp_path
):
    home = tmp_path / "home"
    arguments = ["train", trained_root.data, "--category", "washer", *FLAGS]
    phases = [
        ("features/*/shards/*.safetensors", signal.SIGKILL),
        ("models/*/*/checkpoints/0.safetensors", signal.SIGINT),
        ("models/*/*/model.json", signal.SIGKILL),
        ("mlflow-artifacts/*/artifacts/model", signal.SIGKILL),
    ]
    for pattern, signal_number in phases:
        run = psutil.Popen(
            # The first two phases also check that Ray's processes end.
            build_command(*arguments, *[USE_RAY] * pattern.endswith(".safetensors")),
            env=os.environ | {"FAULTLINE_HOME": str(home)},
            stdout=subprocess.DEVNULL,
            # A shell's background job, which pytest may be, passes on an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        wait_until(lambda pattern=pattern: any(home.glob(pattern)))
        children = run.children(recursive=True)
        run.send_signal(signal_number)
        assert run.wait(60) in (-signal.SIGKILL, 130)
        if signal_number == signal.SIGINT:
            wait_until(lambda children=children: not filter_running(children), 30)
        for orphan in filter_running(children):  # Ray's agents outlive a SIGKILL by a minute
            with suppress(psutil.NoSuchProcess):
                orphan.kill()
    run_cli(home, *arguments)
    assert [(v["number"], v["aliases"]) for v in run_cli(home, "models")] == [(1, ["champion"])]
    assert get_score(home) == get_score(trained_root.home)


def test_a_bucket_and_a_tracking_server_give_the_same_model_through_restarts(
    trained_root, s3, tracking, monkeypatch, tmp_path
):
    generate_dataset("s3://plant/data", categories=["washer"])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking.environment["MLFLOW_TRACKING_URI"])
    home = "s3://plant/home"
    with (tmp_path / "log").open("w") as log:
        run = subprocess.Popen(
            build_command("train", "s3://plant/data", *FLAGS, USE_RAY),
            env=os.environ | {"FAULTLINE_HOME": home},
            stdout=log,
            stderr=log,
        )
    wait_until(lambda: filesystem.path_exists(f"{home}/features") or run.poll() is not None)
    for server in (s3, tracking):
        server.kill()
        server.start()
    assert run.wait(300) == 0, (tmp_path / "log").read_text()
    assert run_cli(home, "evaluate", "s3://plant/data")["washer"]["image_auroc"] == 1
    assert SECRET_KEY not in (tmp_path / "log").read_text()

    predicted = mlflow.pyfunc.load_model("models:/washer@champion").predict([DEFECT])["score"][0]
    assert predicted == get_score(tmp_path / "another home")  # fetched from MLflow alone
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert predicted == pytest.approx(get_score(trained_root.home), rel=1e-3)


def test_wrong_credentials_are_named_and_not_shown(s3, tmp_path):
    stderr = run_cli(
        tmp_path,
        "train",
        "s3://plant/data",
        status=1,
        environment={"AWS_SECRET_ACCESS_KEY": "wrong-secret"},
    )
    assert "s3://plant/data" in stderr and "credentials" in stderr and "wrong-secret" not in stderr


def test_a_home_in_a_bucket_needs_a_tracking_server():
    assert "Set MLFLOW_TRACKING_URI" in run_cli("s3://plant/home", "models", status=2)


def test_a_local_run_tries_no_outside_address_and_opens_no_port_beyond_loopback(
    trained_root, check_run
):
    require_program("strace")
    roots = (trained_root.root, check_run.root)
    if not (check_run.root / "trace").exists():
        pytest.skip("no network namespaces")
    lines = (line for root in roots for line in (root / "trace").read_text().splitlines())
    calls = [line for line in lines if "AF_INET" in line]
    outside = [
        line
        for line in calls
        if not re.search(r'"(127\.0\.0\.1|::1|::ffff:127\.0\.0\.1)"', line) or "htons(53)" in line
    ]
    assert calls and not outside
    created_names = {path.name for root in roots for path in (root / "user").iterdir()}
    assert not created_names & {"ray_bootstrap_config.yaml", ".ray"}
