"""Writes and rewrites the results dataset's Parquet files from Arrow tables."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from faultline import filesystem
from faultline.storage import results


def append_table(root: str, table: pa.Table) -> None:
    """As `results.append_rows`, for a table with a `day` column."""
    for is_error in (False, True):
        group = table.filter((pc.field("verdict") == "error") == is_error)
        for day in pc.unique(group["day"]):
            write_part(
                results.make_part_uri(root, day.as_py(), is_error),
                group.filter(pc.equal(group["day"], day)).drop_columns("day"),
            )


def restamp_rows(part: str, stamps: Mapping[str, str | None]) -> None:
    """Sets the `stamp` of each row whose id is in `stamps`, or drops the row if that is None."""
    table = results.read_part(part)
    indices = pc.index_in(table["id"], pa.array(stamps, pa.string()))
    new_stamps = pa.array(stamps.values(), pa.string()).take(indices)
    table = replace_column(table, "stamp", pc.coalesce(new_stamps, table["stamp"]))
    write_part(part, table.filter(pc.or_(pc.is_null(indices), pc.is_valid(new_stamps))))


def replace_column(table: pa.Table, name: str, values: pa.ChunkedArray) -> pa.Table:
    return table.set_column(table.column_names.index(name), name, values)


def write_part(part: str, table: pa.Table) -> None:
    """Replaces the file atomically, or removes it if `table` has no rows."""
    if not len(table):
        filesystem.remove_file(part)
        return
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    filesystem.write_bytes(part, sink.getvalue().to_pybytes())
