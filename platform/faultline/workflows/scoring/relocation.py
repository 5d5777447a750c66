"""Keeps one row for each file when an archive is reached by another path."""

import os
import shlex
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from faultline import filesystem
from faultline.errors import FaultlineError, NotFoundError, StorageError, UsageError
from faultline.hashing import compute_sha256
from faultline.locks import acquire_lock
from faultline.storage import result_parts, results
from faultline.storage.result_table import ResultTable
from faultline.workflows.scoring.archive import Archive

_MAX_HASHED_FILES = 8  # for each candidate source
_MIN_COPIED_FILES = 5  # fewer identical files among many new ones are a coincidence
_IS_UNDER_PREFIX = "starts_with(uri || '/', rtrim(?, '/') || '/')"
_CANDIDATE_QUERY = f"""
select left(other.uri, length(other.uri) - length(suffix)) as old_source,
    list(distinct {{'uri': new.uri, 'old_uri': other.uri, 'content': content}})
        [:{_MAX_HASHED_FILES}] as matches
from (
    select uri, size, parse_filename(uri) as name, substr(uri, length(?) + 1) as suffix
    from {{new_files}} where raw_uri is null order by hash(uri) limit 2000
) new
join other_files other using (name, size)
where ends_with(other.uri, suffix)
group by all order by all
"""
_DUPLICATE_QUERY = f"""
select part, list(id) as ids from (
    from stored where {_IS_UNDER_PREFIX}
    qualify row_number() over (
        partition by uri, case when verdict != 'error' then (content, category, model_version) end
        order by scored_at desc) > 1
    or (verdict = 'error' and scored_at < max(scored_at) over (partition by uri))
) group by part
"""


def resolve_source_alias(table: ResultTable, source: str) -> str:
    """The path under which `table` has rows for `source`, if a symbolic link makes it differ."""
    if not filesystem.is_local(source) or table.run_query(
        f"select 1 from stored where {_IS_UNDER_PREFIX} limit 1", source
    ):
        return source
    samples = table.run_query("""select any_value(uri) as uri from stored
        where not contains(uri, '://') group by parse_dirpath(uri) limit 1000""")
    paths = {path for row in samples for path in (Path(row["uri"]), *Path(row["uri"]).parents)}
    real_path = os.path.realpath(source)
    return min((str(path) for path in paths if os.path.realpath(path) == real_path), default=source)


class MoveDetector:
    """Finds new files that have rows under another source: same relative path, same content."""

    def __init__(self, table: ResultTable, archive: Archive) -> None:
        self._table, self._archive = table, archive
        table.db.execute(
            f"""create or replace table other_files as
            select uri, content, parse_filename(uri) as name,
                try_cast(split_part(stamp, '-', 1) as bigint) as size
            from stored where content is not null and not {_IS_UNDER_PREFIX}""",
            [archive.source],
        )
        self._is_needed = bool(table.run_query("select 1 from other_files limit 1"))

    def check_new_files(self, new_files: str) -> None:
        """Raises if the archive has moved. `new_files` is a SQL relation of files without rows."""
        if not self._is_needed:
            return
        source = self._archive.source
        (new_count,) = self._table.run_query(f"select count(*) from {new_files}")[0].values()
        query = _CANDIDATE_QUERY.replace("{new_files}", new_files)
        for candidate in self._table.run_query(query, source):
            old_source, matches = candidate["old_source"], candidate["matches"]
            identical = [m for m in matches if _compute_file_hash(m["uri"]) == m["content"]]
            if 2 * len(identical) > len(matches) and (
                len(identical) >= min(_MIN_COPIED_FILES, new_count / 2)
                or _compute_file_hash(identical[0]["old_uri"]) is None
            ):
                command = ["faultline", "relocate", self._archive.results, old_source, source]
                raise FaultlineError(
                    f"The files in {source} already have rows under {old_source}, and scoring "
                    f"would duplicate them. If the archive has moved, run `{shlex.join(command)}`."
                    " Otherwise pass another --out."
                )
            if not identical and len(matches) == _MAX_HASHED_FILES and old_source != source:
                self._table.db.execute(
                    f"delete from other_files where {_IS_UNDER_PREFIX}", [old_source]
                )


def _compute_file_hash(uri: str) -> str | None:
    with suppress(FileNotFoundError, StorageError):
        return compute_sha256(filesystem.read_bytes(uri))
    return None


def relocate_results(results_directory: str, old_source: str, new_source: str) -> dict[str, int]:
    """Replaces the prefix `old_source` of each `uri`, in shadow results too, and deduplicates.

    Rows keep their `id`, and so their overlay. After an interruption, run it again.
    """
    root = filesystem.normalize_uri(results_directory)
    old, new = (
        results.escape_non_utf8(filesystem.normalize_uri(s)) for s in (old_source, new_source)
    )
    if old == new:
        raise UsageError(f"OLD and NEW are the same location, {old}.")
    if not filesystem.path_exists(filesystem.normalize_uri(new_source)):
        raise NotFoundError(f"NEW, {new}, does not exist.")
    counts = {"relocated": 0, "duplicates_removed": 0, "rows": 0}
    for directory in filter(
        results.find_newest_day, (root, *results.list_shadow_directories(root))
    ):
        with acquire_lock(results.get_lock_uri(directory)) as check_lock:
            for part in list(results.list_parts(directory)):
                check_lock()
                counts["relocated"] += _relocate_part(part.uri, old, new)
            table = ResultTable(
                ["id", "uri", "content", "category", "model_version", "verdict", "scored_at"]
            )
            table.sync_parts({directory: None})
            for group in table.run_query(_DUPLICATE_QUERY, new):
                check_lock()
                result_parts.restamp_rows(group["part"], dict.fromkeys(group["ids"]))
                counts["duplicates_removed"] += len(group["ids"])
            query = f"select count(*) as n from stored where {_IS_UNDER_PREFIX}"
            counts["rows"] += table.run_query(query, new)[0]["n"]
    if not counts["rows"]:
        raise NotFoundError(f"{root} has no rows whose uri is under OLD, {old}.")
    return counts | {"rows": counts["rows"] - counts["duplicates_removed"]}


def _relocate_part(part: str, old: str, new: str) -> int:
    """Returns the number of rows changed."""
    table = results.read_part(part)
    uris = table["uri"]
    is_moved = _is_under_prefix(uris, old)
    if new.startswith(f"{old}/"):  # so that a second run does not add the suffix again
        is_moved = pc.and_not(is_moved, _is_under_prefix(uris, new))
    if moved_count := pc.sum(is_moved, min_count=0).as_py():
        moved_uris = pc.utf8_replace_slice(uris, 0, len(old), new)
        uris = pc.if_else(is_moved, moved_uris, uris)
        result_parts.write_part(part, result_parts.replace_column(table, "uri", uris))
    return int(moved_count)


def _is_under_prefix(uris: pa.ChunkedArray, prefix: str) -> pa.ChunkedArray:
    return pc.or_(pc.equal(uris, prefix), pc.starts_with(uris, f"{prefix}/"))
