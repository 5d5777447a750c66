"""The edge install, reproduced from links to only the distributions that it declares."""

import json
import os
import subprocess
import sys
import tomllib
from importlib.metadata import distribution

import httpx
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers import ROOT, make_jpeg, read_result_rows, write_file
from tests.services import Server, find_free_port, is_responding, wait_until


def read_dependencies(directory):
    return tomllib.loads((directory / "pyproject.toml").read_text())["project"]["dependencies"]


@pytest.fixture(scope="module")
def distributions():
    found, requirements = {}, list(map(Requirement, read_dependencies(ROOT / "infra/edge")))
    while requirements:
        requirement = requirements.pop()
        name = canonicalize_name(requirement.name)
        if name not in found and (not requirement.marker or requirement.marker.evaluate()):
            found[name] = distribution(name)
            requirements += map(Requirement, found[name].requires or ())
    return found


@pytest.fixture
def edge_command(distributions, tmp_path, monkeypatch):
    """Runs `faultline` with those distributions alone, and with empty caches."""
    (site := tmp_path / "site").mkdir()
    for package in distributions.values():
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(package.locate_file(name))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), str(ROOT / "platform")]))
    for name in ("XDG_CACHE_HOME", "HF_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "empty"))
    return [sys.executable, "-S", "-m", "faultline"]


def test_dependencies_are_a_subset_of_the_platforms_under_500_megabytes(distributions):
    assert set(read_dependencies(ROOT / "infra/edge")) <= set(read_dependencies(ROOT))
    assert not {"torch", "ray", "mlflow"} & set(distributions)
    paths = [file.locate() for package in distributions.values() for file in package.files]
    assert sum(path.stat().st_size for path in paths if path.exists()) < 480e6


def test_inspect_watch_and_serve_give_one_score(exported_model, edge_command, tmp_path):
    image = write_file(tmp_path / "camera/a.jpg", make_jpeg(defect="foreign body"))
    command = [*edge_command, "inspect", image, "--model", exported_model]
    (result,) = json.loads(subprocess.check_output([*command, "--json"]))
    printed = subprocess.check_output(command, text=True)
    assert f"reject, score {result['score']:.3f}" in printed
    assert "at ({x}, {y})".format(**result["regions"][0]) in printed

    out = tmp_path / "out"
    command = [*edge_command, "watch", tmp_path / "camera", "--model", exported_model, "--out", out]
    with Server(command, tmp_path / "log", lambda: True):
        wait_until(lambda: list(out.glob("day=*/*.parquet")) and list(out.rglob("*.jpg")), 60)
    assert [row["score"] for row in read_result_rows(out)] == pytest.approx([result["score"]])

    url = f"http://127.0.0.1:{(port := find_free_port())}"
    command = [*edge_command, "serve", "--model", exported_model, "--port", port]
    with Server(command, tmp_path / "log", lambda: is_responding(f"{url}/readyz")):
        response = httpx.post(
            f"{url}/v1/categories/washer/inspect", content=make_jpeg(defect="foreign body")
        )
    assert response.json()["score"] == pytest.approx(result["score"])


def test_platform_command_names_the_missing_package(edge_command):
    refused = subprocess.run([*edge_command, "models"], capture_output=True, text=True)
    assert refused.returncode == 1 and "needs the package mlflow" in refused.stderr
