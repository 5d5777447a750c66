"""A small synthetic plant, and the ways in which tests drive the product."""

import json
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pyarrow.dataset
import pytest

from faultline import filesystem
from faultline.config import load_config
from faultline.datasets.synthetic import draw_part
from faultline.images.decode import to_jpeg, to_png
from faultline.registry import tracking
from faultline.storage.home import Home
from faultline.workflows.context import Context

ROOT = Path(__file__).parent.parent
REAL_DATA = ROOT.parent / "shared" / "data"
# The real backbone on a coarse grid, with a short schedule.
SMALL_RECIPE = {
    "views": {"tokens": 144, "size": 8, "overlap": 2},
    "mrft": {"steps": 40, "width": 32, "memory": 1024},
    "maps": {"top_k": 50},
}
SETTINGS = [
    f"{section}.{key}={value}"
    for section, keys in SMALL_RECIPE.items()
    for key, value in keys.items()
]
FLAGS = [f"--set={setting}" for setting in SETTINGS]
PRODUCTS = {"washer": "demo-washer", "board": "demo-board"}


@cache
def make_image(category="washer", seed="0", defect=None):
    return draw_part(PRODUCTS[category], str(seed), defect)[0]


def make_jpeg(category="washer", seed="0", defect=None):
    return to_jpeg(make_image(category, seed, defect))


def write_file(path, data):
    filesystem.write_bytes(str(path), data, durable=False)
    return str(path)


def generate_dataset(root, good=40, categories=PRODUCTS):
    for category in categories:
        for n in range(good):
            write_file(f"{root}/{category}/train/good/{n:03}.jpg", make_jpeg(category, f"train{n}"))
        for n in range(3):
            write_file(f"{root}/{category}/test/good/{n}.jpg", make_jpeg(category, f"test{n}"))
            pixels, mask = draw_part(PRODUCTS[category], f"bad{n}", "foreign body")
            write_file(f"{root}/{category}/test/dirt/{n}.jpg", to_jpeg(pixels))
            write_file(f"{root}/{category}/ground_truth/dirt/{n}_mask.png", to_png(mask))


def build_command(*arguments):
    return [sys.executable, "-m", "faultline", *map(str, arguments)]


def run_cli(home, *arguments, status=0, environment=None, prefix=()):
    """Runs a command with --json. Returns what it printed: parsed if there is any, else stderr."""
    process = subprocess.run(
        [*prefix, *build_command(*arguments, "--json")],
        env=os.environ | {"FAULTLINE_HOME": str(home)} | (environment or {}),
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert process.returncode == status, process.stderr[-4000:] + process.stdout[-4000:]
    assert "Traceback" not in process.stderr, process.stderr[-4000:]
    return json.loads(process.stdout) if process.stdout else process.stderr


def make_context(home, *settings):
    return Context(load_config(None, [*SETTINGS, *settings]), Home(str(home)))


def register_inspector(home, category, inspector):
    """Makes an inspector the category's challenger, without the wait for Ray."""
    registry = make_context(home).registry
    fingerprint = os.urandom(6).hex()
    inspector.save(registry.home.get_model_directory(category, fingerprint))
    registry.set_challenger(version := tracking.register_model(registry, category, fingerprint))
    return version


def read_result_rows(results):
    """Reads them with the documented pyarrow call."""
    return (
        pyarrow.dataset.dataset(str(results), format="parquet", partitioning="hive")
        .to_table()
        .to_pylist()
    )


def require_program(program):
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
