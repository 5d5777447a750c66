"""The console's table of recent results, and its queries."""

import json
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Any, Literal
from zoneinfo import ZoneInfo

from faultline import filesystem
from faultline.errors import NotFoundError, StorageError
from faultline.reporting.monitoring import CameraDrift, detect_camera_drift
from faultline.reporting.parts import create_part_views
from faultline.storage import results
from faultline.storage.home import Home
from faultline.storage.result_table import ResultTable

_SYNC_INTERVAL_SECONDS = 1.0
_REMOTE_RETRY_SECONDS = 300.0  # a request to an unreachable bucket takes half a minute to fail
_OMITTED_COLUMNS = ("regions", "stamp", "run")
_LOCAL_DAY = "timezone($1, taken_at)::date::varchar"
# `{}` is the filter's value.
_FILTER_CONDITIONS = {
    "category": "category = {}",
    "line": "line = {}",
    "day": f"{_LOCAL_DAY} = {{}}",
    "defect_type": "defect_type = {}",
    "search": "contains(lower(concat_ws(' ', uri, serial)), lower({}))",
}
_VERDICTS_BY_FILTER = {"": ["review", "reject"], "all": ["pass", "review", "reject"]}

MarkedFilter = Literal["unmarked", "marked", "all"]


@dataclass(frozen=True)
class QueuePage:
    rows: list[results.Row]
    offset: int  # the number of listed images on earlier pages
    listed_count: int  # on all pages
    matching_count: int  # whether marked or not
    marked_count: int


class ResultQueries:
    """The newest `days` of the online results and of every archive that `home` has scored."""

    def __init__(self, home: Home, days: int, cameras: Mapping[str, str] | None = None) -> None:
        self._home, self._window = home, timedelta(days - 1)
        self._table = ResultTable(
            [name for name in results.SCHEMA.names if name not in _OMITTED_COLUMNS]
        )
        create_part_views(self._table, cameras or {})
        self._synced_at, self._sync_lock = float("-inf"), threading.Lock()
        self._retry_at: dict[str, float] = {}
        self._populated_roots: set[str] = set()
        self._errors: dict[str, str] = {}  # by URI

    @property
    def table(self) -> ResultTable:
        """At most a second out of date. While the home is unreadable, it keeps its rows."""
        with self._sync_lock:
            if time.monotonic() - self._synced_at > _SYNC_INTERVAL_SECONDS:
                self._sync_table()
                self._synced_at = time.monotonic()
        return self._table

    def list_omissions(self) -> list[str]:
        """A message for each directory or file whose results the last sync could not read."""
        messages = (self._errors | self._table.unreadable).values()
        return [filesystem.redact_credentials(message) for message in messages]

    def detect_drift(self) -> list[CameraDrift]:
        return detect_camera_drift(self.table)

    def get_row(self, result_id: str) -> results.Row:
        sql = "from stored where id = ? and verdict != 'error' limit 1"
        rows = self._table.run_query(sql, result_id) or self.table.run_query(sql, result_id)
        if not rows:
            raise NotFoundError(f"No recent result has the id {result_id!r}.")
        return rows[0]

    def list_filter_choices(self, timezone: ZoneInfo) -> dict[str, list[str]]:
        """The values of the review queue's filters."""
        (row,) = self.table.run_query(
            f"""select list(distinct category order by category) as category,
                list(distinct line order by line) filter (line is not null) as line,
                list(distinct local_day order by local_day desc) as day,
                list(distinct defect_type order by defect_type)
                    filter (defect_type is not null) as defect_type
            from (select distinct category, line, defect_type, {_LOCAL_DAY} as local_day
                from latest where verdict != 'error')""",
            timezone.key,
        )
        return {name: values or [] for name, values in row.items()}

    def get_queue_page(
        self,
        filters: Mapping[str, str],
        marked_images: Iterable[tuple[str, str]],
        marked_filter: MarkedFilter,
        timezone: ZoneInfo,
        limit: int,
        after_id: str | None = None,
    ) -> QueuePage:
        """Matching images, newest first. `marked_images` are pairs of category and digest.

        A page starts after the result `after_id`, since marking images shifts any offset.
        """
        verdict = filters.get("verdict", "")
        parameters = [
            timezone.key,
            _VERDICTS_BY_FILTER.get(verdict, [verdict]),
            # DuckDB parses one JSON string far faster than it converts a long Python list.
            json.dumps([f"{digest}/{category}" for category, digest in marked_images]),
            {"unmarked": [False], "marked": [True], "all": [False, True]}[marked_filter],
            after_id or "",
        ]
        conditions = ["list_contains($2, verdict)"]
        for name, condition in _FILTER_CONDITIONS.items():
            if filters.get(name):
                parameters.append(filters[name])
                conditions.append(condition.format(f"${len(parameters)}"))
        matching = f"""(
            select *, list_contains($4, is_marked) as is_listed,
                coalesce((taken_at, score, id) >= (
                    select (taken_at, score, id) from stored where id = $5 limit 1
                ), false) as is_earlier
            from (
                select *, $1::varchar as timezone, content || '/' || category in (
                    select unnest(from_json($3, '["varchar"]'))) as is_marked
                from latest where {" and ".join(conditions)}))"""
        table = self.table
        rows = table.run_query(
            f"""from {matching} where is_listed and not is_earlier
            order by taken_at desc, score desc, id desc limit {limit:d}""",
            *parameters,
        )
        counts: dict[str, Any] = table.run_query(
            f"""select count(*) filter (is_listed and is_earlier) as "offset",
                count(*) filter (is_listed) as listed_count, count(*) as matching_count,
                count(*) filter (is_marked) as marked_count
            from {matching}""",
            *parameters,
        )[0]
        return QueuePage(rows, **counts)

    def _sync_table(self) -> None:
        errors: dict[str, str] = {}
        first_days: dict[str, date | None] = {}
        try:
            if self._populated_roots and not filesystem.path_exists(self._home.uri):
                raise StorageError(f"FAULTLINE_HOME, {self._home.uri}, is missing.")
            for root in (self._home.online, *self._home.list_results_directories()):
                if time.monotonic() < self._retry_at.get(root, 0) and root in self._errors:
                    errors[root] = self._errors[root]
                    continue
                try:
                    if newest_day := self._find_newest_day(root):
                        first_days[root] = min(newest_day, datetime.now(UTC).date()) - self._window
                except StorageError as error:
                    errors[root] = str(error)
                    if not filesystem.is_local(root):
                        self._retry_at[root] = time.monotonic() + _REMOTE_RETRY_SECONDS
            self._table.sync_parts(first_days)
        except StorageError as error:
            errors = self._errors | errors | {self._home.uri: str(error)}
        self._errors = errors

    def _find_newest_day(self, root: str) -> date | None:
        """Raises StorageError if results that should exist have disappeared."""
        if newest_day := results.find_newest_day(root):
            self._populated_roots.add(root)
        elif root in self._populated_roots or not (
            root == self._home.online or filesystem.path_exists(root)
        ):
            raise StorageError(f"The results directory {root} is missing or empty.")
        return newest_day
