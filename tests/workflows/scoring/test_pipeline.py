import csv
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from datetime import date
from pathlib import Path

import pyarrow as pa
import pytest

from faultline import filesystem
from faultline.datasets.path_pattern import PathPattern
from faultline.errors import FaultlineError, NotFoundError, UsageError
from faultline.storage import result_parts, results
from faultline.workflows.scoring import backlog, writer
from faultline.workflows.scoring.archive import Archive
from faultline.workflows.scoring.pipeline import score_archive
from faultline.workflows.scoring.relocation import relocate_results
from faultline.workflows.scoring.worker import Scorer
from tests.helpers import (
    build_command,
    make_context,
    make_jpeg,
    read_result_rows,
    register_inspector,
    run_cli,
    write_file,
)
from tests.permissions import get_unprivileged_prefix
from tests.services import wait_until

DEFECTIVE_JPEG = make_jpeg(defect="foreign body")


@pytest.fixture
def run_scoring(home, tmp_path):
    """Returns the counts of scored, already done, errors and not images."""

    def run_scoring(*settings, source="archive", **options):
        summary = score_archive(
            make_context(home, *settings), f"{tmp_path}/{source}", f"{tmp_path}/out", **options
        )
        counts = summary.scored, summary.already_done, summary.errors, summary.not_images
        assert summary.listed == sum(counts)
        return counts

    return run_scoring


def test_every_file_is_accounted_for(home, tmp_path):
    archive = tmp_path / "archive"
    names = ["a [1] #2 50% é*.JPG", os.fsdecode(b"latin-\xe9.jpg")]
    for name in names:
        write_file(archive / "washer" / name, DEFECTIVE_JPEG)
    write_file(archive / "board/good.jpg", make_jpeg("board", "train1"))
    for name, data in {
        "washer/empty.png": b"",
        "washer/text.jpg": b"text",
        "nut/a.jpg": DEFECTIVE_JPEG,
        "loose.jpg": DEFECTIVE_JPEG,
    }.items():
        write_file(archive / name, data)
    for name in ("._a.jpg", "Thumbs.db", "log.csv"):
        write_file(archive / "washer" / name, b"x")

    summary = run_cli(
        home, "score", archive, "--out", tmp_path / "out", status=1
    )  # too many errors
    assert [
        summary[key] for key in ("listed", "scored", "already_done", "errors", "not_images")
    ] == [10, 3, 0, 4, 3]
    rows = {
        row["uri"].removeprefix(f"{archive}/"): row for row in read_result_rows(tmp_path / "out")
    }
    assert rows["nut/a.jpg"]["error"] == "the category 'nut' has no champion"
    assert (rows["board/good.jpg"]["verdict"], rows["board/good.jpg"]["overlay"]) == (
        "pass",
        None,
    )
    reject = rows[f"washer/{names[0]}"]
    assert (
        reject["regions"]
        and reject["model_version"] == 1
        and (tmp_path / "out" / reject["overlay"]).is_file()
    )
    assert {
        path.name[0] for path in (tmp_path / "out").iterdir() if not path.name.startswith("day=")
    } == {"_"}
    assert (
        run_cli(home, "score", archive, "--out", tmp_path / "out", "--set=archive.error_share=0.9")[
            "already_done"
        ]
        == 3
    )
    assert len(read_result_rows(tmp_path / "out")) == 7


def test_a_rerun_scores_only_what_is_new_changed_or_failed(run_scoring, tmp_path):
    directory, out = tmp_path / "archive/washer", tmp_path / "out"
    for name, data in {
        "same": make_jpeg(),
        "touched": make_jpeg(),
        "changed": make_jpeg(),
        "being written": DEFECTIVE_JPEG[:3000],
    }.items():
        write_file(directory / f"{name}.jpg", data)
    assert run_scoring() == (3, 0, 1, 0)
    assert run_scoring() == (0, 3, 1, 0)
    for name, data in {
        "touched": make_jpeg(),
        "changed": DEFECTIVE_JPEG,
        "being written": DEFECTIVE_JPEG,
        "new": DEFECTIVE_JPEG,
    }.items():
        write_file(directory / f"{name}.jpg", data)
    assert run_scoring() == (3, 2, 0, 0)
    write_file(directory / "changed.jpg", make_jpeg())  # back to a content that has a row
    assert run_scoring() == (1, 4, 0, 0)
    assert Counter(Path(row["uri"]).stem for row in read_result_rows(out)) == {
        "same": 1,
        "touched": 1,
        "changed": 2,
        "being written": 1,
        "new": 1,
    }
    assert run_scoring() == (0, 5, 0, 0)


def test_a_new_champion_rescores_only_with_rescore(run_scoring, home, tmp_path, washer):
    write_file(tmp_path / "archive/washer/a.jpg", DEFECTIVE_JPEG)
    run_scoring()
    make_context(home).registry.set_champion(register_inspector(home, "washer", washer))
    assert [run_scoring(), run_scoring(rescore=True), run_scoring(rescore=True)] == [
        (0, 1, 0, 0),
        (1, 0, 0, 0),
        (0, 1, 0, 0),
    ]
    assert sorted(row["model_version"] for row in read_result_rows(tmp_path / "out")) == [1, 2]
    run_cli(home, "report", tmp_path / "out", "--out", tmp_path / "r.html")
    assert [
        row["model_version"]
        for row in csv.DictReader((tmp_path / "r.csv").open(encoding="utf-8-sig"))
    ] == ["2"]


def test_champion_cache_is_invalidated_by_database_write(home, washer):
    second, old_times = register_inspector(home, "washer", washer), (time.time() - 3600,) * 2
    os.utime(home / "mlflow.db", old_times)
    first = make_context(home).registry.get_champions()
    registry = make_context(home).registry
    assert registry.get_champions() == first and "client" not in vars(registry)
    registry.client.set_registered_model_alias("washer", "champion", str(second.number))
    assert registry.get_champions()["washer"].number == second.number != first["washer"].number


def test_a_pattern_gives_columns_and_days_narrow_the_listing(run_scoring, tmp_path, monkeypatch):
    for day in ("2026-03-01", "2026-03-02", "2026-03-03"):
        write_file(tmp_path / f"archive/L1/washer/{day}/S7_a.jpg", make_jpeg())
    listed, list_directory = [], filesystem.list_directory
    monkeypatch.setattr(
        filesystem,
        "list_directory",
        lambda directory: listed.append(directory) or list_directory(directory),
    )
    pattern = "archive.pattern={line}/{camera}/{date}/{serial}_*", "archive.category={camera}"
    assert run_scoring(*pattern, since=date(2026, 3, 2), until=date(2026, 3, 2)) == (1, 0, 0, 0)
    assert [directory[-10:] for directory in listed if "archive/L1/washer/" in directory] == [
        "2026-03-02"
    ]
    (row,) = read_result_rows(tmp_path / "out")
    assert [row[name] for name in ("category", "line", "serial", "day")] == [
        "washer",
        "L1",
        "S7",
        "2026-03-02",
    ]
    assert run_scoring(*pattern) == (2, 1, 0, 0)
    with pytest.raises(UsageError, match="column of the results"):
        run_scoring("archive.pattern={score}")


def test_a_damaged_model_gives_error_rows_that_name_it(run_scoring, home, tmp_path):
    write_file(tmp_path / "archive/washer/a.jpg", DEFECTIVE_JPEG)
    next(home.glob("models/washer/*/weights.safetensors")).write_bytes(b"")
    assert run_scoring() == (0, 0, 1, 0)
    assert (
        "weights.safetensors is missing or damaged"
        in read_result_rows(tmp_path / "out")[0]["error"]
    )


def test_a_killed_run_and_two_concurrent_runs_leave_one_row_for_each_file(home, s3):
    for n in range(60):
        write_file(
            f"s3://plant/nightly/washer/{n} #é.jpg",
            DEFECTIVE_JPEG if n % 4 == 0 else make_jpeg(seed="train1"),
        )
    out = home / "out"
    arguments = build_command(
        "score", "s3://plant/nightly", "--out", out, "--set=archive.local_up_to=10"
    )
    environment = os.environ | {"FAULTLINE_HOME": str(home)}
    killed = subprocess.Popen(arguments, env=environment)
    wait_until(lambda: len(list(out.glob("_overlays/*/*.jpg"))) > 5)
    killed.kill()
    assert [
        process.wait(300)
        for process in [subprocess.Popen(arguments, env=environment) for _ in range(2)]
    ] == [0, 0]
    rows = read_result_rows(out)
    assert len({row["uri"] for row in rows}) == len(rows) == 60
    assert Counter(row["verdict"] for row in rows) == {"pass": 45, "reject": 15}


@pytest.mark.skipif(
    subprocess.run("unshare -rm true", shell=True).returncode != 0, reason="no mount namespaces"
)
def test_a_full_disk_is_named_and_a_rerun_finishes(home, tmp_path):
    for n in range(8):
        write_file(tmp_path / f"archive/washer/{n}.jpg", DEFECTIVE_JPEG)
    (tmp_path / "disk").mkdir()
    script = """mount -t tmpfs -o size=100k tmpfs disk
        "$@" 2> first; echo $? > status
        mount -o remount,size=20m disk && "$@" && cp -r disk kept"""
    arguments = build_command("score", "archive", "--out", "disk/out")
    subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, "sh", *arguments],
        cwd=tmp_path,
        env=os.environ | {"FAULTLINE_HOME": str(home)},
        check=True,
    )
    stderr = (tmp_path / "first").read_text()
    assert (
        (tmp_path / "status").read_text() == "1\n"
        and "No space left" in stderr
        and "Traceback" not in stderr
    )
    assert [row["verdict"] for row in read_result_rows(tmp_path / "kept/out")] == ["reject"] * 8


def write_images(directory, count, start=0):
    """Distinct good images: decoders ignore the bytes after a JPEG's end."""
    for n in range(start, start + count):
        write_file(directory / f"{n}.jpg", make_jpeg() + str(n).encode())


def replace_keeping_size_and_mtime(path, data):
    status = path.stat()
    path.write_bytes(data.ljust(status.st_size, b"\0"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size


def test_a_run_fails_by_the_share_of_errors_among_new_files(home, tmp_path):
    directory = tmp_path / "archive/washer"

    def get_failure():
        return score_archive(make_context(home), str(directory.parent), f"{tmp_path}/out").failure

    write_images(directory, 12)
    assert get_failure() is None
    write_file(directory / "truncated.jpg", DEFECTIVE_JPEG[:500])
    for _ in ("the night", "its rerun"):
        assert "1 of 1 new or changed images" in (failure := get_failure())
        assert "truncated.jpg" in failure and "archive.error_share=0.1" in failure
    write_images(directory, 1, start=12)
    assert [get_failure(), get_failure()] == [None, None]  # the old error no longer counts


def test_an_empty_source_and_a_home_without_champions_fail(home, tmp_path):
    source, out, pattern = tmp_path / "mount", f"{tmp_path}/out", "archive.pattern=*/{date}"
    (source / "lost+found").mkdir(parents=True)
    for since in (None, date(2026, 3, 2)):
        summary = score_archive(make_context(home, pattern), str(source), out, since=since)
        assert "holds no images" in summary.failure
    write_images(source / "washer/2026-03-01", 1)
    summary = score_archive(make_context(home, pattern), str(source), out, since=date(2026, 3, 2))
    assert (summary.listed, summary.failure) == (0, None)
    with pytest.raises(NotFoundError, match=r"No category has a champion in the home .*wrong"):
        score_archive(make_context(tmp_path / "wrong"), str(source), out)


def test_an_unreadable_directory_is_named_and_fails_the_run_unless_it_is_lost_and_found(
    home, tmp_path
):
    write_images(tmp_path / "archive/washer", 1)
    for name, status in (("lost+found", 0), ("board", 1)):
        (directory := tmp_path / "archive" / name).mkdir(mode=0)
        summary = run_cli(
            *(home, "score", tmp_path / "archive", "--out", tmp_path / "out"),
            status=status,
            prefix=get_unprivileged_prefix(),
        )
        assert summary["listed"] == 1 and str(directory) in summary["unreadable_directories"]


def test_a_symlinked_or_moved_archive_keeps_one_row_for_each_file(run_scoring, home, tmp_path):
    write_images(tmp_path / "archive/washer", 2)
    write_file(tmp_path / "archive/washer/defect.jpg", DEFECTIVE_JPEG)
    assert run_scoring() == (3, 0, 0, 0)
    (tmp_path / "link").symlink_to(tmp_path / "archive")
    write_images(tmp_path / "archive/washer", 1, start=2)
    assert run_scoring(source="link") == (1, 3, 0, 0)

    shutil.copytree(tmp_path / "archive", tmp_path / "new mount")
    write_images(tmp_path / "new mount/washer", 1, start=3)
    command = f"faultline relocate {tmp_path}/out {tmp_path}/archive '{tmp_path}/new mount'"
    for _ in ("copied", "moved"):
        with pytest.raises(FaultlineError) as raised:
            run_scoring(source="new mount")
        assert command in str(raised.value)
        shutil.rmtree(tmp_path / "archive", ignore_errors=True)
    arguments = (tmp_path / name for name in ("out", "archive", "new mount"))
    assert run_cli(home, "relocate", *arguments)["relocated"] == 4
    assert run_scoring(source="new mount") == (1, 4, 0, 0)

    rows = {row["uri"]: row for row in read_result_rows(tmp_path / "out")}
    assert set(rows) == {str(path) for path in (tmp_path / "new mount/washer").iterdir()}
    defect = rows[f"{tmp_path}/new mount/washer/defect.jpg"]
    assert (tmp_path / "out" / results.get_overlay_path(defect)).is_file()
    assert len(read_result_rows(tmp_path / "out")) == 5


def test_two_archives_with_the_same_filenames_share_a_results_directory(run_scoring, tmp_path):
    for line in "AB":
        for n in range(3):
            write_file(tmp_path / f"{line}/washer/{n}.jpg", make_jpeg() + f"{line}{n}".encode())
    assert [run_scoring(source=line) for line in "ABA"] == [(3, 0, 0, 0)] * 2 + [(0, 3, 0, 0)]


def test_relocate_merges_rows_that_were_already_duplicated(run_scoring, tmp_path):
    write_images(tmp_path / "archive/washer", 2)
    write_file(tmp_path / "archive/washer/empty.jpg", b"")
    run_scoring()
    out = f"{tmp_path}/out"
    for part in list(results.list_parts(out)):
        table = results.read_part(part.uri)
        for name in ("uri", "id"):
            values = [
                f"/old{value.removeprefix(str(tmp_path))}" for value in table[name].to_pylist()
            ]
            table = result_parts.replace_column(table, name, pa.array(values))
        result_parts.write_part(part.uri.replace(".parquet", "-copy.parquet"), table)

    with pytest.raises(NotFoundError, match="no rows"):
        relocate_results(out, "/old/arch", str(tmp_path / "home"))
    counts = [relocate_results(out, "/old/archive", f"{tmp_path}/archive") for _ in range(2)]
    assert [list(count.values()) for count in counts] == [[3, 3, 3], [0, 0, 3]]
    assert run_scoring() == (0, 2, 1, 0) and len(read_result_rows(out)) == 3


def test_a_replacement_with_the_same_size_and_mtime_is_rescored(run_scoring, tmp_path):
    path = tmp_path / "archive/washer/a.jpg"
    write_file(path, make_jpeg(seed="train1") + bytes(50_000))
    run_scoring()
    replace_keeping_size_and_mtime(path, DEFECTIVE_JPEG)
    assert run_scoring() == (1, 0, 0, 0)
    rows = sorted(read_result_rows(tmp_path / "out"), key=lambda row: row["scored_at"])
    assert [row["verdict"] for row in rows] == ["pass", "reject"]


def test_rows_of_the_first_release_stand_unless_their_file_was_replaced(run_scoring, tmp_path):
    for name in ("kept", "replaced"):
        write_file(tmp_path / f"archive/washer/{name}.jpg", make_jpeg() + bytes(50_000))
    run_scoring()
    (part,) = results.list_parts(f"{tmp_path}/out")
    old_part = next((Path(__file__).parents[2] / "storage/format_1/results").glob("*/part-*"))
    rows = [
        row | {"stamp": "-".join(row["stamp"].split("-")[:2])}
        for row in results.read_part(part.uri).to_pylist()
    ]
    result_parts.write_part(
        part.uri, pa.Table.from_pylist(rows, results.read_part(str(old_part)).schema)
    )
    replace_keeping_size_and_mtime(tmp_path / "archive/washer/replaced.jpg", DEFECTIVE_JPEG)

    read_names = []

    class RecordingScorer(Scorer):
        def __call__(self, items):
            read_names.extend(Path(item.file.uri).stem for item in items)
            return super().__call__(items)

    assert run_scoring(scorer=RecordingScorer) == (1, 1, 0, 0) and read_names == ["replaced"]
    assert [row["serial"] for row in read_result_rows(tmp_path / "out")] == [None] * 3


def test_a_path_that_does_not_fit_is_an_error_even_with_a_category(run_scoring, tmp_path):
    for directory in ("L1/2026-03-01", "L1/unsorted"):
        write_images(tmp_path / "archive" / directory, 1)
    pattern, options = "archive.pattern={line}/{date}", {"category": "washer"}
    assert run_scoring(pattern, **options) == (1, 0, 1, 0)
    # The error row is on the day of the file's mtime, which now moves into the date range.
    os.utime(tmp_path / "archive/L1/unsorted/0.jpg", (1772366400,) * 2)
    day = date(2026, 3, 1)
    assert run_scoring(pattern, since=day, until=day, **options) == (0, 1, 1, 0)
    (error,) = [row for row in read_result_rows(tmp_path / "out") if row["error"]]
    assert "does not fit archive.pattern" in error["error"]
    assert run_scoring(pattern, source="archive/L1/unsorted/0.jpg", **options) == (1, 0, 0, 0)


def test_rescore_fills_in_a_field_that_was_added_to_the_pattern(run_scoring, tmp_path):
    write_images(tmp_path / "archive/washer/2026-03-01/early", 1)
    run_scoring("archive.pattern={category}/{date}")
    write_images(tmp_path / "archive/washer/2026-03-02/late", 1)
    pattern = "archive.pattern={category}/{date}/{shift}/{serial}.jpg"

    def read_fields():
        return [(row["shift"], row["serial"]) for row in read_result_rows(tmp_path / "out")]

    assert run_scoring(pattern) == (1, 1, 0, 0)
    assert read_fields() == [(None, None), ("late", "0")]
    assert [run_scoring(pattern, rescore=True) for _ in range(2)] == [(1, 1, 0, 0), (0, 2, 0, 0)]
    assert read_fields() == [("early", "0"), ("late", "0")]


def test_a_shadow_run_leaves_the_champions_results_alone(run_scoring, home, tmp_path, washer):
    write_file(tmp_path / "archive/washer/a.jpg", DEFECTIVE_JPEG)
    write_file(tmp_path / "archive/board/b.jpg", make_jpeg("board"))
    run_scoring()
    champion_rows = read_result_rows(out := tmp_path / "out")
    register_inspector(home, "washer", washer)

    summary = run_cli(home, "score", tmp_path / "archive", "--out", out, "--version", 2)
    assert (summary["scored"], summary["other_categories"]) == (1, 1)
    assert [row["model_version"] for row in read_result_rows(summary["results"])] == [2]
    assert [run_scoring(version=2), run_scoring()] == [(0, 1, 0, 0), (0, 2, 0, 0)]
    assert read_result_rows(out) == champion_rows
    assert make_context(home).home.list_results_directories() == [str(out)]
    with pytest.raises(NotFoundError, match="version 9"):
        run_scoring(version=9)


def test_a_kill_between_dropping_and_appending_rows_loses_and_duplicates_nothing(
    run_scoring, home, tmp_path
):
    write_images(tmp_path / "archive/washer", 1)
    write_file(tmp_path / "archive/washer/late.jpg", b"")
    assert run_scoring() == (1, 0, 1, 0)
    write_file(tmp_path / "archive/washer/late.jpg", DEFECTIVE_JPEG)
    script = """
import os, sys
from faultline.cli.main import main
from faultline.storage import result_parts
result_parts.append_table = lambda *_: os.kill(os.getpid(), 9)
main(sys.argv[1:])
"""
    killed = subprocess.run(
        [sys.executable, "-c", script, "score", tmp_path / "archive", "--out", tmp_path / "out"],
        env=os.environ | {"FAULTLINE_HOME": str(home)},
    )
    assert killed.returncode == -9 and len(read_result_rows(tmp_path / "out")) == 1
    (tmp_path / "out/_scoring_in_driver").unlink()  # or the rerun would start Ray
    assert run_scoring() == (1, 1, 0, 0)
    rows = read_result_rows(tmp_path / "out")
    assert sorted((Path(row["uri"]).name, row["error"]) for row in rows) == [
        ("0.jpg", None),
        ("late.jpg", None),
    ]


def test_several_chunks_stream_through_the_same_actors(home, tmp_path, monkeypatch):
    monkeypatch.setattr(backlog, "CHUNK_SIZE", 7)
    monkeypatch.setattr(writer, "COMMIT_ROWS", 10)
    for name in "abc":
        write_images(tmp_path / "archive/washer" / name, 15)

    class TracingScorer(Scorer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            filesystem.write_bytes(f"{tmp_path}/actors/{os.getpid()}", b"")

    def run_on_one_actor():
        with make_context(home, "archive.local_up_to=0", "cluster.actors=1") as context:
            source, out = f"{tmp_path}/archive", f"{tmp_path}/out"
            return score_archive(context, source, out, scorer=TracingScorer)

    assert run_on_one_actor().scored == run_on_one_actor().already_done == 45
    assert len(set(os.listdir(tmp_path / "actors")) - {str(os.getpid())}) == 1
    uris = sorted(row["uri"] for row in read_result_rows(tmp_path / "out"))
    assert uris == sorted(map(str, tmp_path.glob("archive/**/*.jpg")))
    assert len(list(results.list_parts(f"{tmp_path}/out"))) > 1


def test_a_shard_holds_more_files_when_they_need_no_inference(tmp_path):
    for category, count in (("a without model", 128), ("washer", 7)):
        for n in range(count):
            write_file(tmp_path / f"archive/{category}/{n}.jpg", b"")
    archive = Archive(f"{tmp_path}/archive", f"{tmp_path}/out", PathPattern(""))
    categories = []
    queue = backlog.Backlog(archive, {"washer": 1}, categories.append)
    assert [len(queue.take_shard(4)) for _ in range(3)] == [128 + 2, 4, 1]
    assert queue.take_shard(4) is None and sorted(categories) == ["a without model", "washer"]
