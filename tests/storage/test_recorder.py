import os
import shutil
import signal
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from faultline import filesystem
from faultline.errors import StorageError
from faultline.inspection.regions import Region
from faultline.inspection.result import Inspection
from faultline.storage import results
from faultline.storage.recorded_images import (
    Retention,
    get_recorded_image_path,
    read_recorded_image,
)
from faultline.storage.recorder import Recorder
from faultline.storage.spool import ROWS_PER_SEGMENT, Spool
from tests.helpers import ROOT, read_result_rows, write_file
from tests.services import wait_until

RECORD_FOREVER_SCRIPT = """
import itertools, sys, time
sys.modules.update(dict.fromkeys(["ray", "mlflow", "torch", "duckdb", "fastapi"]))
from faultline.inspection.result import Inspection
from faultline.storage.recorder import Recorder
from faultline.storage.results import make_row
recorder = Recorder(sys.argv[1])
for index in itertools.count():
    recorder.record_row(make_row(str(index), "washer", 1, "", Inspection("pass", 0.5)))
    print(index, flush=True)
    time.sleep(0.001)
"""


@pytest.fixture(autouse=True)
def state_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


def make_row(index, verdict="pass"):
    inspection = Inspection(verdict, 0.5, [Region(1, 2, 3, 4, 5, 0.5)])
    return results.make_row(str(index), "washer", 1, "", inspection)


def read_indices(root):
    return sorted(int(row["uri"]) for row in read_result_rows(root))


def test_spool_returns_rows_unchanged(tmp_path):
    @given(st.lists(st.dictionaries(st.text(), st.text() | st.none()), min_size=1, max_size=3))
    def check_round_trip(extra_columns):
        rows = [columns | make_row(index) for index, columns in enumerate(extra_columns)]
        spool = Spool.create(str(tmp_path), "online")
        for row in rows:
            spool.append_row(row)
        (segment,) = spool.list_segments()
        assert segment.read_rows() == rows
        spool.close()

    check_round_trip()


def test_rows_are_batched_into_few_parts_and_spool_is_emptied(tmp_path, state_directory):
    row_count = 2 * ROWS_PER_SEGMENT + 1
    with Recorder(str(tmp_path / "out")) as recorder:
        for index in range(row_count):
            recorder.record_row(make_row(index))
            if index % 200 == 0:
                assert recorder.flush(60)
                assert read_indices(tmp_path / "out") == list(range(index + 1))
    assert read_indices(tmp_path / "out") == list(range(row_count))
    assert len(list(tmp_path.glob("out/day=*/*.parquet"))) == 3
    assert not [path for path in state_directory.rglob("*") if path.is_file()]


def test_acknowledged_rows_survive_sigkill_exactly_once(tmp_path):
    root = tmp_path / "out"
    with subprocess.Popen(
        [sys.executable, "-c", RECORD_FOREVER_SCRIPT, root],
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": str(ROOT / "platform")},
    ) as process:
        try:
            wait_until(lambda: any(root.glob("day=*/*.parquet")) or process.poll() is not None)
            Recorder(str(root)).close()  # must leave a running process's spool alone
        finally:
            process.send_signal(signal.SIGKILL)
        acknowledged_count = len(process.stdout.readlines())
    Recorder(str(root)).close()
    assert acknowledged_count > 0
    assert read_indices(root) in [list(range(acknowledged_count + extra)) for extra in (0, 1)]


def test_recovery_skips_an_incomplete_last_line(tmp_path):
    spool = Spool.create(root := str(tmp_path / "out"), "online")
    for index in range(3):
        spool.append_row(make_row(index))
    (segment,) = spool.list_segments()
    spool.close()
    os.truncate(segment.path, segment.size - 20)
    Recorder(root).close()
    assert read_indices(root) == [0, 1]


@pytest.mark.parametrize("restart", [False, True])
def test_rows_and_files_wait_for_unwritable_storage(tmp_path, restart):
    (root := tmp_path / "out").write_text("a file where the directory should be")
    recorder, row = Recorder(str(root)), make_row(0, "reject")
    recorder.record_row(row)
    recorder.record_file(get_recorded_image_path(row), b"image")
    recorder.record_model_card("washer", 1, b"{}")
    assert not recorder.flush(0.1)
    assert str(root) in wait_until(lambda: recorder.last_error, 30)
    if restart:
        recorder.close()
    root.unlink()
    with Recorder(str(root)) if restart else recorder as current:
        assert current.flush(60) and current.last_error is None
    assert read_indices(root) == [0]
    assert read_recorded_image(str(root), row) == b"image"
    card_directory = results.get_card_directory(str(root), "washer", 1)
    assert filesystem.read_json(f"{card_directory}/model.json") == {}


def test_unwritable_spool_is_an_error(tmp_path, state_directory):
    recorder = Recorder(str(tmp_path / "out"))
    assert recorder.flush(60)
    shutil.rmtree(state_directory)
    state_directory.write_text("a file where the directory should be")
    with pytest.raises(StorageError, match="Cannot record the inspection"):
        recorder.record_row(make_row(0))
    assert not recorder.record_file("_images/x", b"image")
    recorder.close()
    with pytest.raises(StorageError, match="XDG_STATE_HOME"):
        Recorder(str(tmp_path / "out"))


def test_retention_removes_old_images_and_keeps_new_ones(tmp_path):
    today = str(datetime.now(UTC).date())
    directories = [tmp_path / name for name in ("_images", "_overlays", "_passed_images")]
    for directory in directories:
        for day in ("2020-01-01", today):
            write_file(directory / day / "x", b"x")
    Recorder(str(tmp_path)).close()
    assert [len(os.listdir(directory)) for directory in directories] == [2, 2, 2]
    Recorder(str(tmp_path), Retention(30, 100)).close()
    assert [os.listdir(directory) for directory in directories] == [[today]] * 3


def test_retention_keeps_newest_passed_images_within_byte_limit(tmp_path):
    rows = [make_row(index, "reject" if index == 0 else "pass") for index in range(7)]
    with Recorder(root := str(tmp_path / "out"), Retention(30, 350)) as recorder:
        for index, row in enumerate(rows):
            recorder.record_file(path := get_recorded_image_path(row), bytes(100))
            assert recorder.flush(60)
            os.utime(f"{root}/{path}", (index, index))
    stored = [index for index, row in enumerate(rows) if read_recorded_image(root, row)]
    assert stored == [0, 4, 5, 6]
