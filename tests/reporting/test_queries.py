import shutil
from zoneinfo import ZoneInfo

import pytest

from faultline.reporting.counts import UTC_ZONE, count_defect_types, count_verdicts
from faultline.reporting.queries import ResultQueries
from faultline.storage.home import Home
from tests.helpers import write_file
from tests.reporting.rows import make_result_row, write_results
from tests.services import wait_until


@pytest.fixture
def make_queries(tmp_path):
    def register_results(**rows_by_directory):
        home = Home(str(tmp_path / "home"))
        for name, rows in rows_by_directory.items():
            home.register_results_directory(write_results(tmp_path / name, rows))
        return ResultQueries(home, 30)

    return register_results


def test_damaged_and_missing_results_are_named_and_hide_no_others(make_queries, tmp_path):
    queries = make_queries(kept=[make_result_row()], lost=[make_result_row()])
    assert count_verdicts(queries.table).overall["total"] == 2 and queries.list_omissions() == []
    write_file(tmp_path / "kept/day=2026-03-01/empty.parquet", b"")
    shutil.copytree(tmp_path / "kept/day=2026-03-01", tmp_path / "kept/day=2026-03-01 - Copy")
    (tmp_path / "lost").rename(tmp_path / "unmounted")
    wait_until(lambda: count_verdicts(queries.table).overall["total"] == 1, 30)
    for name in ("empty.parquet", "- Copy", "lost is missing"):
        assert name in " ".join(queries.list_omissions())
    (tmp_path / "unmounted").rename(tmp_path / "lost")
    wait_until(lambda: count_verdicts(queries.table).overall["total"] == 2, 30)
    assert len(queries.list_omissions()) == 2


def test_missing_home_is_named_and_its_results_stay(make_queries, tmp_path):
    queries = make_queries(results=[make_result_row()])
    assert count_verdicts(queries.table).overall["total"] == 1
    (tmp_path / "home").rename(tmp_path / "unmounted")
    (message,) = wait_until(lambda: queries.table and queries.list_omissions(), 30)
    assert "home, is missing" in message and count_verdicts(queries.table).overall["total"] == 1


def test_paging_visits_each_image_once_while_images_are_marked(make_queries):
    rows = [make_result_row("reject", f"2026-03-01T12:0{index % 3}Z") for index in range(11)]
    queries, marked, visited_ids = make_queries(results=[*rows, make_result_row()]), [], []
    while True:
        after_id = visited_ids[-1] if visited_ids else None
        page = queries.get_queue_page({}, marked, "unmarked", UTC_ZONE, 4, after_id)
        assert (page.matching_count, page.marked_count) == (11, len(marked))
        assert page.offset == len(visited_ids) - len(marked)
        if not page.rows:
            break
        visited_ids += [row["id"] for row in page.rows]
        marked += [(row["category"], row["content"]) for row in page.rows[-2:]]
    assert sorted(visited_ids) == sorted(row["id"] for row in rows)


def test_day_filter_and_trend_use_local_days(make_queries):
    queries = make_queries(results=[make_result_row("reject", "2026-03-01T20:00Z")])
    tokyo = ZoneInfo("Asia/Tokyo")
    assert queries.list_filter_choices(tokyo)["day"] == ["2026-03-02"]
    assert queries.get_queue_page({"day": "2026-03-02"}, [], "all", tokyo, 9).listed_count == 1
    assert queries.get_queue_page({"day": "2026-03-02"}, [], "all", UTC_ZONE, 9).listed_count == 0
    assert count_verdicts(queries.table, timezone=tokyo).period_starts[0].day == 2


def test_defect_types_are_ranked_with_unknown_last(make_queries):
    names = [None, None, None, "dent", "crack", "crack"]
    rows = [make_result_row("reject", defect_type=name) for name in names]
    table = make_queries(results=[*rows, make_result_row("pass", defect_type="dent")]).table
    assert [tuple(row.values()) for row in count_defect_types(table)] == [
        ("crack", 2, 2),
        ("dent", 1, 3),
        (None, 3, 6),
    ]
