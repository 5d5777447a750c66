import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.helpers import (
    FLAGS,
    ROOT,
    make_context,
    make_jpeg,
    read_result_rows,
    run_cli,
    write_file,
)
from tests.services import Server, find_free_port, is_responding, make_ray_environment


@pytest.fixture(scope="module")
def two_nodes(trained_root, tmp_path_factory):
    work = tmp_path_factory.mktemp("two_nodes")
    for n in range(80):
        write_file(work / f"archive/washer/{n:02}.jpg", make_jpeg(seed=n % 3, defect="stain"))
    write_file(work / "archive/washer/60 poison.jpg", make_jpeg())
    environment = os.environ | make_ray_environment(work / "ray")
    process = subprocess.run(
        [
            sys.executable,
            "-m",
            "tests.cluster.two_nodes",
            trained_root.data,
            work / "archive",
            work,
        ],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stderr[-5000:]
    return SimpleNamespace(
        home=work / "home",
        stderr=process.stderr,
        rows=read_result_rows(work / "out"),
        outcomes=json.loads((work / "outcomes.json").read_text()),
    )


def test_node_local_storage_is_refused_on_several_nodes(two_nodes):
    assert "on this node's disk alone" in two_nodes.outcomes["local storage"]


def test_a_node_killed_in_training_and_in_scoring_changes_no_result(two_nodes, trained_root):
    assert two_nodes.outcomes["trained"] == ["champion", "champion"]
    for category in ("washer", "board"):
        (interrupted,), (uninterrupted,) = (
            home.glob(f"models/{category}/*/weights.safetensors")
            for home in (two_nodes.home, trained_root.home)
        )
        assert interrupted.read_bytes() == uninterrupted.read_bytes()
    context = make_context(trained_root.home)
    inspector = context.load_inspector(context.registry.get_version("washer"))
    scored = {row["uri"]: row["score"] for row in two_nodes.rows if not row["error"]}
    assert two_nodes.outcomes["scored"] == len(scored) == len(two_nodes.rows) - 1 == 80
    assert scored == pytest.approx({uri: inspector.inspect(uri).score for uri in scored}, rel=1e-3)


def test_a_file_that_kills_its_worker_is_isolated(two_nodes):
    (row,) = [row for row in two_nodes.rows if row["error"]]
    assert "poison" in row["uri"] and "killed the worker" in row["error"]


def test_a_category_that_kills_its_worker_stops_no_other(two_nodes):
    assert two_nodes.outcomes["fits"] == {"a": True, "b": False}


def test_a_pool_that_does_not_fit_reports_its_request_and_times_out(two_nodes):
    assert "Waiting for 2 worker(s) with 1 CPU and 0.5 GPU each" in two_nodes.stderr
    assert two_nodes.outcomes["timeouts"].keys() == {"a", "b"}
    assert "cluster.start_timeout_seconds=6" in two_nodes.outcomes["timeouts"]["a"]


def test_a_job_runs_on_a_head_started_in_the_repository(tmp_path):
    for n in range(4):
        write_file(tmp_path / f"nut/{n}.jpg", make_jpeg(seed=n))
    url = f"http://127.0.0.1:{(port := find_free_port())}"
    environment = make_ray_environment(tmp_path / "ray") | {
        "FAULTLINE_HOME": str(tmp_path / "home"),
        "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
    }
    start = [
        "ray",
        "start",
        "--head",
        "--block",
        f"--port={find_free_port()}",
        f"--dashboard-port={port}",
        f"--dashboard-agent-listen-port={find_free_port()}",
    ]
    with Server(
        start,
        tmp_path / "log",
        lambda: (
            is_responding(f"{url}/api/gcs_healthz")
            and "runtime started" in (tmp_path / "log").read_text()
        ),
        environment,
        ROOT,
    ):
        submit = [
            "ray",
            "job",
            "submit",
            "--address",
            url,
            "--",
            "jobs/train_all.py",
            str(tmp_path / "nut"),
            *FLAGS,
            "--set=method=ocformer",
            "--set=ocformer.tokens=36",
        ]
        process = subprocess.run(
            submit, env=os.environ | environment, capture_output=True, text=True, timeout=300
        )
    assert process.returncode == 0, process.stdout + process.stderr
    assert run_cli(tmp_path / "home", "models")[0]["aliases"] == ["champion"]
