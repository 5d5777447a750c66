import os
import shutil
import signal
import time
from dataclasses import replace
from pathlib import Path

import cv2
import pytest

from faultline import filesystem
from faultline.config import load_config
from faultline.edge import hot_folder
from faultline.edge.journal import Journal
from faultline.edge.watch import Watcher
from faultline.errors import StorageError, UsageError
from faultline.images.decode import to_jpeg
from faultline.reporting.report import write_report
from faultline.storage.exported_model import write_exported_model
from tests.edge.receivers import serve_webhook, subscribe_to_all
from tests.helpers import build_command, make_image, make_jpeg, read_result_rows, write_file
from tests.services import Server, wait_until


@pytest.fixture
def camera(tmp_path):
    (directory := tmp_path / "cam+1 #2").mkdir()
    return directory


@pytest.fixture
def start_watcher(camera, exported_model, tmp_path):
    def start(*settings, model=exported_model, out=tmp_path / "out", **sinks):
        config = load_config(None, ["runtime.engine=onnx", *settings])
        return Watcher(str(camera), str(model), str(out), config, **sinks)

    return start


def process_for(watcher, seconds):
    deadline, rows = time.monotonic() + seconds, []
    while time.monotonic() < deadline:
        rows += filter(None, [watcher.process_next_file(0.05)])
    return rows


def wait_for_row(watcher):
    return wait_until(lambda: watcher.process_next_file(0.5), 30)


def list_names(rows):
    return [Path(row["uri"]).name for row in rows]


def test_command_loses_and_doubles_nothing_through_outages_and_kills(
    camera, exported_model, broker, washer, tmp_path
):
    out, log = tmp_path / "out", tmp_path / "watch.log"
    names = [f"{index:02}.jpg" for index in range(14)]

    def write_images(start, stop):
        for index in range(start, stop):
            defect = "foreign body" if index == 1 else None
            write_file(camera / names[index], make_jpeg(seed=index, defect=defect))

    with subscribe_to_all(broker) as received, serve_webhook() as webhook:
        options = "--model", exported_model, "--out", out, "--set=runtime.engine=onnx"
        sinks = "--mqtt", broker.url, "--webhook", webhook.url
        command = Server(
            build_command("watch", camera, *options, *sinks),
            log,
            lambda: received.statuses[-1:] == ["online"],
        )
        with command:
            write_images(0, 10)
            wait_until(lambda: len(received.verdicts) >= 3, 60)
        wait_until(lambda: received.statuses[-1] == "offline", 10)  # the last will

        with command:
            wait_until(lambda: len(set(list_names(received.verdicts))) == 10, 60)
            broker.stop()
            webhook.status = 503
            write_images(10, 12)
            wait_until(lambda: len(read_result_rows(out)) == 12 and webhook.refused_count, 60)
        write_images(12, 14)
        webhook.status = 200
        received.statuses.append("online")  # the next process starts with the broker down
        with command:
            wait_until(lambda: len(set(list_names(webhook.accepted))) == 14, 60)
            broker.start()
            wait_until(lambda: len(set(list_names(received.verdicts))) == 14, 60)
            command.process.send_signal(signal.SIGTERM)
            assert command.process.wait(30) == 0
        wait_until(lambda: received.statuses[-1] == "offline", 10)

    rows = sorted(read_result_rows(out), key=lambda row: row["scored_at"])
    assert sorted(list_names(rows)) == names
    for messages in (received.verdicts, webhook.accepted):  # a repeated message keeps its ID
        assert list(dict.fromkeys(message["id"] for message in messages)) == [r["id"] for r in rows]
    assert {(m["topic"], m["qos"]) for m in received.verdicts} == {("faultline/cam%2B1 %232", 1)}
    defective = next(m for m in received.verdicts if m["uri"].endswith(names[1]))
    assert (defective["category"], defective["model_version"]) == ("washer", 3)
    assert defective["verdict"] == "reject" and defective["regions"]
    assert defective["score"] == pytest.approx(washer.inspect(camera / names[1]).score, rel=0.02)
    assert "Traceback" not in log.read_text()


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp"])
def test_partly_written_file_gets_no_verdict(camera, start_watcher, washer, monkeypatch, suffix):
    monkeypatch.setattr(hot_folder, "SETTLE_SECONDS", 0.1)
    data = cv2.imencode(f".{suffix}", make_image()[..., ::-1])[1].tobytes()
    with start_watcher() as watcher:
        with open(camera / f"preallocated.{suffix}", "wb", buffering=0) as file:
            file.truncate(len(data))
            file.write(data[: len(data) // 2])
            (appended := camera / f"appended.{suffix}").write_bytes(data[: len(data) // 2])
            assert process_for(watcher, 0.8) == []
            file.write(data[len(data) // 2 :])
        with appended.open("ab") as file:
            file.write(data[len(data) // 2 :])
        scores = [wait_for_row(watcher)["score"] for _ in range(2)]
    assert scores == pytest.approx([washer.inspect(data).score] * 2, rel=0.02)


def test_invalid_files_get_the_verdict_error(camera, start_watcher, monkeypatch, tmp_path):
    monkeypatch.setattr(hot_folder, "INVALID_TIMEOUT_SECONDS", 0.5)
    with start_watcher() as watcher:
        write_file(camera / "empty.png", b"")
        write_file(camera / os.fsdecode(b"truncated \xff.jpg"), make_jpeg()[:2000])
        write_file(camera / "strip.jpg", to_jpeg(make_image()[:60]))
        first_row, *_ = (wait_for_row(watcher) for _ in range(3))
    assert list_names([first_row]) == ["strip.jpg"]  # it is complete, so it does not wait
    assert [row["verdict"] for row in read_result_rows(tmp_path / "out")] == ["error"] * 3


def test_only_new_image_content_is_inspected(camera, start_watcher, tmp_path):
    out, image = camera / "results", camera / "top" / "A17.jpg"
    with start_watcher("archive.pattern={camera}/{serial}.jpg", out=out) as watcher:
        for name in ("notes.txt", ".hidden/a.jpg", "top/a.jpg.tmp"):
            write_file(camera / name, make_jpeg())
        for defect in ("foreign body", None, "foreign body"):
            write_file(image, make_jpeg(defect=defect))
            wait_for_row(watcher)
        os.utime(image, (1, 1))
        assert process_for(watcher, 1.5) == []
    rows = sorted(read_result_rows(out), key=lambda row: row["scored_at"])
    assert [row["verdict"] == "reject" for row in rows] == [True, False, True]
    assert {(row["camera"], row["serial"]) for row in rows} == {("top", "A17")}
    assert cv2.imread(out / rows[0]["overlay"]) is not None
    write_report(str(out), str(tmp_path / "report.html"))
    assert "A17.jpg" in (tmp_path / "report.csv").read_text()


def test_rows_that_were_written_but_not_acknowledged_are_not_doubled(
    camera, start_watcher, monkeypatch, tmp_path
):
    def raise_storage_error(*_):
        raise StorageError("killed")

    write_file(camera / "a.jpg", make_jpeg())
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "acknowledge_messages", raise_storage_error)
        with start_watcher() as watcher:
            wait_for_row(watcher)
            wait_until(lambda: list(tmp_path.glob("out/day=*/*.parquet")), 30)
    write_file(camera / "b.jpg", make_jpeg())
    with start_watcher() as watcher:
        wait_for_row(watcher)
    assert sorted(list_names(read_result_rows(tmp_path / "out"))) == ["a.jpg", "b.jpg"]


def test_new_export_is_used_and_a_corrupt_one_is_not(
    camera, start_watcher, exported_model, washer, tmp_path, caplog
):
    model = shutil.copytree(exported_model, tmp_path / "model")
    strict = washer.with_decision_settings(
        replace(washer.card.recipe.decision, reject_threshold=0.01)
    )

    def inspect_new_file():
        write_file(camera / f"{time.monotonic_ns()}.jpg", make_jpeg())
        return wait_for_row(watcher)

    with start_watcher(model=model) as watcher:
        filesystem.write_bytes(f"{model}/weights.safetensors", b"partial copy")
        wait_until(lambda: "Still using version 3" in caplog.text, 30)
        old_row = inspect_new_file()
        write_exported_model(str(model), strict, "washer", 4)
        wait_until(lambda: inspect_new_file()["model_version"] == 4, 60)
        assert inspect_new_file()["score"] > 10 * old_row["score"]
    assert old_row["model_version"] == 3


def test_second_watcher_and_invalid_arguments_are_refused(camera, start_watcher):
    with start_watcher(), pytest.raises(StorageError, match="Another `faultline watch`"):
        start_watcher()
    with pytest.raises(UsageError, match="--out must differ"):
        start_watcher(out=camera)
    with pytest.raises(UsageError, match="--webhook"):
        start_watcher(webhook_url="ftp://127.0.0.1/verdicts")
    camera.rmdir()
    with pytest.raises(UsageError, match="DIRECTORY must be"):
        start_watcher()
