import shutil
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from faultline.errors import UsageError
from faultline.reporting.report import write_report
from faultline.reporting.templating import format_score
from tests.helpers import run_cli, write_file
from tests.reporting.rows import make_result_row, read_csv, write_results


def test_csv_has_defect_type_serial_and_custom_fields_as_text(tmp_path):
    source = write_results(tmp_path / "results", [make_result_row("review", score=0.99999)])
    fields = {"defect_type": "=1+1", "serial": "+7", "shift": "@night", "part": "Zürich"}
    write_results(source, [make_result_row("reject", "2026-03-02T12:00Z", **fields)])
    write_report(source, str(tmp_path / "r.html"))
    older, newer = read_csv(tmp_path / "r.csv")
    assert [newer[name] for name in fields] == ["'=1+1", "'+7", "'@night", "Zürich"]
    assert (older["shift"], older["score"]) == ("", "0.9999")
    assert read_csv(tmp_path / "r.parts.csv")[0]["serial"] == "'+7"


def test_suffix_of_out_selects_the_format(tmp_path):
    source = write_results(tmp_path / "results", [make_result_row()])
    write_report(source, str(tmp_path / "out/y.csv"))
    with pytest.raises(UsageError, match=r"\.html or \.csv, got '.*y\.xlsx'"):
        write_report(source, str(tmp_path / "out/y.xlsx"))
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["y.csv"]
    assert [row["verdict"] for row in read_csv(tmp_path / "out/y.csv")] == ["pass"]


def test_unreadable_results_are_named_and_the_rest_is_reported(tmp_path):
    source = write_results(tmp_path / "results", [make_result_row()])
    shutil.copytree(f"{source}/day=2026-03-01", f"{source}/day=2026-03-01 - Copy")
    write_file(f"{source}/day=2026-03-01/empty.parquet", b"")
    write_report(source, str(tmp_path / "r.html"))
    page = (tmp_path / "r.html").read_text()
    assert "empty.parquet" in page and "- Copy" in page
    assert len(read_csv(tmp_path / "r.csv")) == 1


def test_days_and_times_are_in_the_requested_time_zone(tmp_path):
    # In New York, 8 March 2026 has 23 hours.
    times = ["03-08T04:59", "03-08T05:00", "03-09T03:59", "03-09T04:00"]
    rows = [make_result_row(taken_at=f"2026-{time}Z") for time in times]
    arguments = ["report", write_results(tmp_path / "results", rows), "--out", tmp_path / "r.html"]
    day = ["--since=2026-03-08", "--until=2026-03-08"]
    run_cli(tmp_path, *arguments, *day, "--timezone=America/New_York")
    assert [
        (row["taken_at_utc"], row["taken_at_local"]) for row in read_csv(tmp_path / "r.csv")
    ] == [
        ("2026-03-08 05:00:00", "2026-03-08 00:00:00"),
        ("2026-03-09 03:59:00", "2026-03-08 23:59:00"),
    ]
    page = (tmp_path / "r.html").read_text()
    assert "to 08 Mar 2026 23:59 America/New_York" in page and "08 Mar 23:00: 1 image," in page
    assert "'Mars' is not an IANA" in run_cli(tmp_path, *arguments, "--timezone=Mars", status=2)


def test_part_includes_its_views_from_another_day_and_run(tmp_path):
    rows = [
        make_result_row("reject", "2026-02-28T23:59Z", serial="A", camera="top", run="1"),
        make_result_row("pass", "2026-03-01T00:01Z", serial="A", camera="side", run="2"),
        make_result_row("pass", serial="B", camera="top", run="2"),
        make_result_row("pass", serial="C", camera="top", run="1"),
    ]
    write_report(
        write_results(tmp_path / "results", rows),
        str(tmp_path / "r.html"),
        since=datetime(2026, 3, 1, tzinfo=UTC),
        run="last",
        cameras={"top": "washer", "side": "washer"},
    )
    assert [tuple(row.values())[:4] for row in read_csv(tmp_path / "r.parts.csv")] == [
        ("A", "reject", "", "side;top"),
        ("B", "error", "side", "top"),
    ]
    assert len(read_csv(tmp_path / "r.csv")) == 2


def test_part_csv_of_an_earlier_report_is_emptied(tmp_path):
    for name, serial in (("first", "A"), ("second", None)):
        source = write_results(tmp_path / name, [make_result_row(serial=serial)])
        write_report(source, str(tmp_path / "r.html"))
    assert read_csv(tmp_path / "r.parts.csv") == []


def test_empty_period_gives_an_empty_report(tmp_path):
    source = write_results(tmp_path / "results", [make_result_row()])
    write_report(source, str(tmp_path / "r.html"), since=datetime(2026, 4, 1, tzinfo=UTC))
    assert "No image in this period" in (tmp_path / "r.html").read_text()


@given(st.floats(0.9, 1.1, width=64).map(lambda score: round(score, 7)))
def test_formatted_score_is_on_the_same_side_of_the_reject_threshold(score):
    assert (float(format_score(score)) >= 1) == (score >= 1)
