"""Results in DuckDB, for queries over more rows than fit in memory."""

import tempfile
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from itertools import batched
from typing import Any

import duckdb
import pyarrow as pa

from faultline import filesystem
from faultline.errors import FaultlineError, StorageError
from faultline.storage import results

_PART_BATCH_SIZE = 16
_LATEST_VIEW = "create or replace view latest as from stored anti join superseded using (id, part)"
_SUPERSEDED_TABLE = """
create or replace table superseded as select id, part from stored
where uri in (select uri from stored group by uri having count(*) > 1)
qualify row_number() over (partition by uri order by scored_at desc) > 1
"""


class ResultTable:
    """The table `stored` holds every row, with its `root`, `part` and `day`.

    The view `latest` holds each file's newest row. `columns` selects from `results.SCHEMA` and the
    custom fields of path patterns; None selects all of both.
    """

    def __init__(self, columns: Sequence[str] | None = None) -> None:
        self._columns = columns and list(columns)
        self._schema = pa.schema(
            field for field in pa.schema(results.SCHEMA) if not columns or field.name in columns
        )
        # Each custom field's column in `stored`. A field's own name, such as `part`, may be taken.
        self.custom_columns: dict[str, str] = {}
        # What the last `sync_parts` left out, as a message for each URI.
        self.unreadable: dict[str, str] = {}
        self._scratch = tempfile.TemporaryDirectory(prefix="faultline-")
        settings: dict[str, Any] = {"memory_limit": "768MB", "autoinstall_known_extensions": False}
        self.db = duckdb.connect(f"{self._scratch.name}/results.db", config=settings)
        self.db.execute("set TimeZone = 'UTC'; set preserve_insertion_order = false")
        empty = _add_source_columns(self._schema.empty_table(), "", "day=2000-01-01/")
        self.db.from_arrow(empty).create("stored")
        self.db.execute(f"create table superseded (id varchar, part varchar); {_LATEST_VIEW}")
        self._version_tokens: dict[str, str] = {}
        self._lock = threading.RLock()

    def sync_parts(self, roots: Mapping[str, date | None], until: date | None = None) -> None:
        """Reads the files that changed since the last call, from each root's first day on.

        A file or directory that cannot be read is recorded in `unreadable`, and skipped.
        """
        unreadable: dict[str, str] = {}
        listed = {
            file.uri: (root, file.version_token)
            for root, since in roots.items()
            for file in _list_readable_parts(root, since or date.min, until or date.max, unreadable)
        }

        def read_part(part: str) -> pa.Table | None:
            try:
                return _add_source_columns(self._read_part(part), listed[part][0], part)
            except FileNotFoundError:  # a scoring run removed it after the listing
                return None
            except FaultlineError as error:
                unreadable[part] = str(error)
                return None

        with self._lock, ThreadPoolExecutor(4) as pool:
            changed = [
                part
                for part, token in self._version_tokens.items()
                if part not in listed or listed[part][1] != token
            ]
            if changed:
                self.db.execute("delete from stored where part in (select unnest(?))", [changed])
            for part in changed:
                del self._version_tokens[part]
            new_parts = [part for part in listed if part not in self._version_tokens]
            for batch in batched(new_parts, _PART_BATCH_SIZE):
                tables = dict(zip(batch, pool.map(read_part, batch), strict=True))
                if loaded := [part for part in batch if tables[part] is not None]:
                    self._insert_tables([tables[part] for part in loaded])
                    self._version_tokens |= {part: listed[part][1] for part in loaded}
                    changed += loaded
            # An online inspection has a unique URI, so it supersedes nothing.
            if any("-online-" not in part.rpartition("/")[2] for part in changed):
                self.db.execute(_SUPERSEDED_TABLE)
            self.unreadable = unreadable

    def require_complete(self) -> None:
        """Raises if a part was unreadable, for callers that would otherwise duplicate its rows."""
        for uri, message in self.unreadable.items():
            if message not in (_describe_missing(uri), _describe_invalid_partition(uri)):
                raise FaultlineError(message)

    def run_query(self, sql: str, *parameters: object) -> list[dict[str, Any]]:
        with self._lock:
            return self.db.sql(sql, params=parameters).to_arrow_table().to_pylist()  # type: ignore[no-any-return]

    def _read_part(self, part: str) -> pa.Table:
        """The rows in the current schema. A custom field's name gets the prefix `custom:`."""
        table = results.read_part(part, self._columns)
        standard_columns = results.SCHEMA.names
        try:
            if missing := {"id", "uri"} - set(table.column_names):
                raise ValueError(f"it has no column {min(missing)!r}")
            return pa.table(
                {
                    field.name: table[field.name].cast(field.type)
                    if field.name in table.column_names
                    else pa.nulls(len(table), field.type)
                    for field in self._schema
                }
                | {
                    f"custom:{name}": table[name].cast(pa.string())
                    for name in table.column_names
                    if name not in standard_columns
                }
            )
        except (pa.ArrowException, ValueError) as error:
            raise FaultlineError(f"{part} does not hold Faultline results: {error}.") from error

    def _insert_tables(self, tables: list[pa.Table]) -> None:
        table = pa.concat_tables(tables, promote_options="default")
        for name in table.column_names:
            if (field := name.removeprefix("custom:")) != name and field not in self.custom_columns:
                column = f"custom_{len(self.custom_columns)}"
                self.db.execute(f"alter table stored add column {column} varchar; {_LATEST_VIEW}")
                self.custom_columns[field] = column
        renames = {f"custom:{field}": column for field, column in self.custom_columns.items()}
        table = table.rename_columns([renames.get(name, name) for name in table.column_names])
        self.db.from_arrow(table).query("new_rows", "insert into stored by name from new_rows")


def _list_readable_parts(
    root: str, since: date, until: date, unreadable: dict[str, str]
) -> list[filesystem.FileInfo]:
    def record_invalid(directory: str) -> None:
        unreadable[directory] = _describe_invalid_partition(directory)

    try:
        partitions = results.list_partitions(root, record_invalid)
        if not partitions and not filesystem.path_exists(root):
            unreadable[root] = _describe_missing(root)
    except StorageError as error:
        unreadable[root] = str(error)
        return []
    parts = []
    for day, directory in partitions.items():
        try:
            parts += results.list_partition_parts(directory) if since <= day <= until else []
        except StorageError as error:
            unreadable[directory] = str(error)
    return parts


def _describe_missing(root: str) -> str:
    return f"The results directory {filesystem.redact_credentials(root)} does not exist."


def _describe_invalid_partition(directory: str) -> str:
    return f"{filesystem.redact_credentials(directory)} is ignored: its name is not day=YYYY-MM-DD."


def _add_source_columns(table: pa.Table, root: str, part: str) -> pa.Table:
    for name, value in (("root", root), ("part", part), ("day", results.parse_partition_day(part))):
        table = table.append_column(name, pa.repeat(value, len(table)))
    return table
