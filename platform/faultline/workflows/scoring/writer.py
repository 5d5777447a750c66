"""Commits scored rows to the results dataset, and counts them. Only the driver writes."""

import time
from collections import defaultdict
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from faultline.storage import result_parts
from faultline.workflows.scoring.summary import ScoreSummary
from faultline.workflows.scoring.worker import EDITS_COLUMN, IS_RETRY_COLUMN

COMMIT_ROWS, _COMMIT_SECONDS = 50_000, 10.0
_MAX_SAMPLE_ERRORS = 5


class ResultWriter:
    def __init__(self, summary: ScoreSummary, check_lock: Callable[[], None]) -> None:
        self._summary, self._check_lock = summary, check_lock
        self._shards: list[pa.Table] = []
        self._commit_time = time.monotonic()
        self._sample_errors: list[dict[str, str]] = []

    def add_shard(self, shard: pa.Table) -> None:
        """`shard` is a table from `worker.encode_scored_files`."""
        self._shards.append(shard)
        if (
            sum(map(len, self._shards)) >= COMMIT_ROWS
            or time.monotonic() - self._commit_time > _COMMIT_SECONDS
        ):
            self.commit_rows()

    def commit_rows(self) -> None:
        """Drops replaced rows before it appends, so that a kill never leaves a duplicate."""
        if not self._shards:
            return
        table, self._shards = pa.concat_tables(self._shards), []
        stamps: dict[str, dict[str, str | None]] = defaultdict(dict)
        for edit in pc.list_flatten(table[EDITS_COLUMN]).to_pylist():
            stamps[edit["part"]][edit["id"]] = edit["stamp"]
        rows = table.filter(pc.is_valid(table["verdict"]))

        self._check_lock()
        for part, part_stamps in stamps.items():
            result_parts.restamp_rows(part, part_stamps)
        stored_columns = rows.drop_columns([EDITS_COLUMN, IS_RETRY_COLUMN])
        result_parts.append_table(self._summary.results, stored_columns)

        self._summary.already_done += len(table) - len(rows)
        if len(rows):
            self._count_rows(rows.select(["uri", "verdict", "error", "day", IS_RETRY_COLUMN]))
        self._commit_time = time.monotonic()

    def _count_rows(self, rows: pa.Table) -> None:
        summary = self._summary
        days = [*pc.min_max(rows["day"]).as_py().values(), *(summary.days or ())]
        summary.days = min(days), max(days)
        groups = rows.group_by(["verdict", IS_RETRY_COLUMN]).aggregate([([], "count_all")])
        for group in groups.to_pylist():
            count = group["count_all"]
            new_count = 0 if group[IS_RETRY_COLUMN] else count
            summary.new_files += new_count
            if group["verdict"] == "error":
                summary.errors += count
                summary.new_errors += new_count
            else:
                summary.scored += count
                summary.verdicts[group["verdict"]] += count
        errors = rows.filter(pc.equal(rows["verdict"], "error")).sort_by(IS_RETRY_COLUMN)
        self._sample_errors += errors.slice(0, _MAX_SAMPLE_ERRORS).to_pylist()
        self._sample_errors.sort(key=lambda row: row[IS_RETRY_COLUMN])
        del self._sample_errors[_MAX_SAMPLE_ERRORS:]
        summary.some_errors = {row["uri"]: row["error"] for row in self._sample_errors}
