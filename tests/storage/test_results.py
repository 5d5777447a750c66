import shutil
import subprocess
import sys
from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from faultline.errors import FaultlineError
from faultline.inspection.regions import Region
from faultline.inspection.result import Inspection
from faultline.storage import result_parts, results
from faultline.storage.result_table import ResultTable

FIRST_RELEASE_RESULTS = Path(__file__).parent / "format_1/results"


def make_typed_row(uri, day, **columns):
    region = Region(1, 2, 3, 4, 12, 2.0, "crack")
    inspection = Inspection("reject", 2.0, [region], defect_type="crack")
    return results.make_row(uri, "washer", 1, "digest", inspection) | {"day": day} | columns


@pytest.fixture
def root(tmp_path):
    return str(shutil.copytree(FIRST_RELEASE_RESULTS, tmp_path / "results"))


@pytest.mark.parametrize("day", [date(2026, 1, 1), date(2027, 1, 5), date(2028, 1, 1)])
def test_new_columns_are_readable_beside_files_that_lack_them(root, day):
    results.append_rows(root, [make_typed_row("new.jpg", day, serial="S7", part="P1")])

    rows = pyarrow.dataset.dataset(root, format="parquet", partitioning="hive").to_table()
    rows = {row["uri"]: row for row in rows.to_pylist()}
    new_row = rows.pop("new.jpg")
    assert [new_row[name] for name in ("serial", "part", "defect_type")] == ["S7", "P1", "crack"]
    assert new_row["regions"][0]["defect_type"] == "crack"
    assert [row["serial"] for row in rows.values()] == [None] * 3
    assert {r["defect_type"] for row in rows.values() for r in row["regions"]} == {None}

    table = ResultTable()
    table.sync_parts({root: None})
    query = f"""select serial, {table.custom_columns["part"]} as custom,
        regions[1].defect_type as region_type from latest order by serial"""
    assert [tuple(row.values()) for row in table.run_query(query)] == [
        ("S7", "P1", "crack"),
        *[(None, None, None)] * 3,
    ]


def test_unreadable_files_and_directories_are_named_and_the_rest_is_loaded(root):
    partition = Path(root, "day=2027-01-05")
    copy = shutil.copytree(partition, f"{partition} - Copy")
    table = ResultTable()
    table.sync_parts({root: None, f"{root}-missing": None})
    table.require_complete()
    (empty := partition / "empty.parquet").touch()
    pq.write_table(pa.table({"price": [1]}), foreign := partition / "foreign.parquet")

    table.sync_parts({root: None, f"{root}-missing": None})
    assert set(table.unreadable) == {str(copy), str(empty), str(foreign), f"{root}-missing"}
    assert all(uri in message for uri, message in table.unreadable.items())
    assert table.run_query("select count(*) as n from latest") == [{"n": 3}]
    assert results.find_newest_day(root) == date(2027, 1, 5)
    with pytest.raises(FaultlineError, match=r"\.parquet"):
        table.require_complete()

    empty.unlink()
    table.sync_parts({root: None})
    assert set(table.unreadable) == {str(copy), str(foreign)}


def test_restamp_rows_updates_and_drops_rows_by_id(tmp_path):
    rows = [make_typed_row(name, date(2027, 1, 5), stamp="old") for name in "abc"]
    results.append_rows(str(tmp_path), rows)
    (part,) = results.list_parts(str(tmp_path))
    result_parts.restamp_rows(part.uri, {rows[0]["id"]: None, rows[2]["id"]: "new", "absent": None})
    assert results.read_part(part.uri, ["uri", "stamp"]).to_pydict() == {
        "uri": ["b", "c"],
        "stamp": ["old", "new"],
    }
    result_parts.restamp_rows(part.uri, {row["id"]: None for row in rows})
    assert not list(tmp_path.rglob("*.parquet"))


def test_results_and_notifications_import_no_heavy_library():
    script = (
        "import sys, faultline.storage.results, faultline.notifications;"
        "print({'pyarrow', 'torch', 'ray', 'mlflow', 'duckdb'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
