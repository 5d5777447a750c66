"""The files that need scoring: the listing, joined in chunks with the stored rows in DuckDB."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa

from faultline.datasets.path_pattern import PathFields
from faultline.storage.result_table import ResultTable
from faultline.storage.results import SCHEMA, escape_non_utf8
from faultline.workflows.scoring.archive import Archive, ArchiveListing
from faultline.workflows.scoring.relocation import MoveDetector, resolve_source_alias

CHUNK_SIZE = 50_000  # listed files
_MAX_CHUNK_SIZE = 1_000_000
_STORED_ROWS_PER_LISTED_FILE = 20  # each chunk scans the stored rows, so it grows with them
# A file that has no model, or probably only a new stamp, costs this fraction of an inference.
_INEXPENSIVE_FILE_COST, _MAX_INEXPENSIVE_SHARD_SIZE = 1 / 64, 4096
_STORED_COLUMNS = (
    *("id", "uri", "content", "stamp", "category", "model_version", "verdict", "scored_at"),
)
_LISTING_SCHEMA = pa.schema(
    [
        ("uri", pa.string()),
        ("raw_uri", pa.binary()),  # set where the name is not UTF-8
        ("size", pa.int64()),
        ("modified", pa.float64()),
        ("stamp", pa.string()),
        ("category", pa.string()),
        ("path_values", pa.string()),
    ]
)
_PENDING_QUERY = """
create or replace temp table pending as
select listed.* exclude (path_values),
    latest.id is null as is_new,
    versions.version is not null and not is_current as needs_inference,
    is_unchanged and coalesce(latest.verdict = 'error', false) as is_retry,
    case when is_current then latest.content end as scored_content_hash
from listed
left join versions using (category)
left join latest using (uri),
lateral (select
    coalesce(latest.stamp = listed.stamp
        -- A stamp of only size and mtime holds unless the ctime is later than the row.
        or (starts_with(listed.stamp, latest.stamp || '-')
            and try_cast(split_part(listed.stamp, '-', 3) as bigint) <= epoch_ns(scored_at)),
        false) as is_unchanged,
    coalesce(latest.verdict != 'error' and latest.category = listed.category
        and (not $rescore or (coalesce(latest.model_version = versions.version, true)
            and listed.path_values in ('', {stored_path_values}))),
        false) as is_current)
where not (is_unchanged and is_current)
"""
_HISTORY_QUERY = """
select pending.*, history.previous_rows
from pending left join (
    select uri, list({'id': id, 'part': part, 'content': content, 'category': category,
        'model_version': model_version, 'verdict': verdict} order by scored_at) as previous_rows
    from stored semi join (from pending where not is_new) using (uri) group by uri
) history using (uri)
order by category, uri
"""


class Backlog:
    """A queue of pending files as Arrow rows, filled from the listing on demand.

    `versions` has each category's pinned version. `on_category` is called once for each category
    before its first file is queued. With `skip_other_categories`, files of a category that is not
    in `versions` are only counted.
    """

    def __init__(
        self,
        archive: Archive,
        versions: Mapping[str, int],
        on_category: Callable[[str], None],
        *,
        rescore: bool = False,
        skip_other_categories: bool = False,
    ) -> None:
        self._versions, self._on_category = versions, on_category
        self._rescore, self._skip_other_categories = rescore, skip_other_categories
        self._table = ResultTable([*_STORED_COLUMNS, *(archive.pattern.columns if rescore else ())])
        # Only a date in the path fixes a row's partition, since a file's mtime can change.
        self._is_partial = archive.pattern.dated and bool(archive.since or archive.until)
        self.archive = archive
        self._load_stored_rows()
        self.archive = replace(archive, source=resolve_source_alias(self._table, archive.source))
        self._move_detector = MoveDetector(self._table, self.archive)
        version_columns = {
            "category": pa.array(versions, pa.string()),
            "version": pa.array(versions.values(), pa.int64()),
        }
        self._table.db.from_arrow(pa.table(version_columns)).create("versions")

        self.listing = ArchiveListing(self.archive)
        self.image_count = self.pending_count = self.skipped_count = 0
        self.is_fully_listed = self._has_undated_files = False
        self._listing_rows = self._iterate_listing_rows()
        self._seen_categories: set[str | None] = {None}
        self._queue = _LISTING_SCHEMA.empty_table()

    def fill_queue(self, min_size: int) -> None:
        """Lists until `min_size` files are queued, or the archive ends."""
        while len(self._queue) < min_size and not self.is_fully_listed:
            chunk_size = max(
                CHUNK_SIZE, min(self._stored_count // _STORED_ROWS_PER_LISTED_FILE, _MAX_CHUNK_SIZE)
            )
            rows = list(islice(self._listing_rows, chunk_size))
            if rows and len(pending := self._select_pending(rows)):
                for category in set(pending["category"].unique().to_pylist()):
                    if category not in self._seen_categories:
                        self._seen_categories.add(category)
                        self._on_category(category)
                self._queue = pa.concat_tables([self._queue, pending] if self._queue else [pending])
                self.pending_count += len(pending)
            self.image_count += len(rows)
            self.is_fully_listed = len(rows) < chunk_size

    def take_shard(self, inference_count: int) -> pa.Table | None:
        """Removes about `inference_count` inferences of work from the queue. None is the end."""
        self.fill_queue(inference_count)
        if not len(self._queue):
            return None
        candidates = self._queue.slice(0, max(inference_count, _MAX_INEXPENSIVE_SHARD_SIZE))
        costs = np.where(candidates["needs_inference"].to_numpy(), 1, _INEXPENSIVE_FILE_COST)
        size = int(np.searchsorted(costs.cumsum(), inference_count)) + 1
        shard, self._queue = self._queue.slice(0, size), self._queue.slice(size)
        return shard

    def _load_stored_rows(self) -> None:
        archive = self.archive
        since, until = (archive.since, archive.until) if self._is_partial else (None, None)
        self._table.sync_parts({archive.results: since}, until)
        self._table.require_complete()
        self._stored_count: int = self._table.run_query("select count(*) as n from stored")[0]["n"]

    def _select_pending(self, rows: list[tuple[object, ...]]) -> pa.Table:
        if self._is_partial and self._has_undated_files:
            self._is_partial = False
            self._load_stored_rows()
            self._move_detector = MoveDetector(self._table, self.archive)
        db = self._table.db
        db.register("chunk", pa.table(list(zip(*rows, strict=True)), schema=_LISTING_SCHEMA))
        db.execute("create or replace temp table listed as from chunk")  # gives DuckDB its size
        db.unregister("chunk")
        db.execute(
            _PENDING_QUERY.format(stored_path_values=self._build_path_values_expression()),
            {"rescore": self._rescore},
        )
        self._move_detector.check_new_files("(from pending where is_new)")
        return db.sql(_HISTORY_QUERY).to_arrow_table()

    def _build_path_values_expression(self) -> str:
        """The SQL counterpart of `_join_path_values`, for a stored row."""
        if not self._rescore:
            return "''"
        columns = [
            f"latest.{name}"
            if name in SCHEMA.names
            else self._table.custom_columns.get(name, "null")
            for name in self.archive.pattern.columns
        ]
        day = "latest.day" if self.archive.pattern.dated else "null"
        return f"concat_ws('/', {', '.join([*columns, day])})"

    def _iterate_listing_rows(self) -> Iterator[tuple[object, ...]]:
        for file, fields in self.listing:
            category, path_values = self.archive.category, None
            if isinstance(fields, PathFields):
                category = fields.category
                path_values = _join_path_values(fields) if self._rescore else None
                self._has_undated_files |= fields.day is None
            else:
                self._has_undated_files = True
            if self._skip_other_categories and category and category not in self._versions:
                self.skipped_count += 1
                continue
            uri = escape_non_utf8(file.uri)
            raw_uri = None if uri == file.uri else file.uri.encode(errors="surrogateescape")
            yield uri, raw_uri, file.size, file.modified, file.version_token, category, path_values


def _join_path_values(fields: PathFields) -> str:
    """What a row takes from its path. `--rescore` replaces a row in which it differs."""
    return "/".join([*fields.columns.values(), *([str(fields.day)] if fields.day else [])])
