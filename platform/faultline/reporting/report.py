"""`faultline report`: one self-contained page, and CSV files of its images and parts."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import duckdb

from faultline import filesystem
from faultline.errors import ImageError, NotFoundError, UsageError
from faultline.reporting.counts import UTC_ZONE, Period, count_defect_types, count_verdicts
from faultline.reporting.csv_export import write_image_csv, write_part_csv
from faultline.reporting.monitoring import CameraDrift, detect_camera_drift
from faultline.reporting.parts import count_parts, create_part_views, list_failed_parts
from faultline.reporting.result_images import make_thumbnail, read_overlay
from faultline.reporting.templating import create_environment, to_data_uri
from faultline.storage import results
from faultline.storage.result_table import ResultTable

_MAX_WORST_ROWS, _MAX_LISTED_ROWS = 18, 50
_PART_MARGIN = timedelta(days=1)  # a part's other images may lie this far outside the period
_TEMPLATES = create_environment()
# Ranks within each category first, so that one category does not fill the gallery.
_WORST_ROWS_QUERY = """from selected where verdict in ('review', 'reject')
    order by row_number() over (partition by category order by score desc), score desc limit ?"""
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReportFiles:
    page: str | None  # None if only CSV is requested
    image_csv: str
    part_csv: str  # written if a result has a serial number

    @classmethod
    def from_output(cls, out: str) -> "ReportFiles":
        uri = filesystem.normalize_uri(out)
        stem, _, suffix = uri.rpartition(".")
        if suffix.lower() in ("html", "htm"):
            return cls(uri, f"{stem}.csv", f"{stem}.parts.csv")
        if suffix.lower() == "csv":
            return cls(None, uri, f"{stem}.parts.csv")
        raise UsageError(
            f"--out must end in .html or .csv, got {filesystem.redact_credentials(out)!r}"
        )


def write_report(
    source: str,
    out: str,
    since: datetime | None = None,
    until: datetime | None = None,
    run: str | None = None,
    days: tuple[date, date] | None = None,
    *,
    cameras: Mapping[str, str] | None = None,
    timezone: ZoneInfo = UTC_ZONE,
) -> list[CameraDrift]:
    """Reports each file's latest row, if it was taken in [`since`, `until`) and made by `run`.

    `days` are the first and last partition to read, where the caller knows them. `cameras` is the
    setting parts.cameras.
    """
    root, files = filesystem.normalize_uri(source), ReportFiles.from_output(out)
    if since and until and since >= until:
        raise UsageError(f"--since ({since}) must be before --until ({until})")
    first_day, last_day = days or (
        since and since.astimezone(UTC).date(),
        until and until.astimezone(UTC).date(),
    )
    table = _load_results(root, first_day, last_day)
    if run == "last":
        run = table.run_query("select max(run) as run from stored")[0]["run"]
    _create_selection_views(table, since, until, run)
    create_part_views(table, cameras or {})
    table.db.execute("create table selected_parts as from parts semi join selected using (serial)")

    for message in table.unreadable.values():
        log.warning("Some results are left out. %s", filesystem.redact_credentials(message))
    drift = detect_camera_drift(table, "period")
    write_image_csv(table, "selected", files.image_csv, timezone)
    # An earlier report's file must not remain beside this one.
    if count_parts(table, "selected_parts")["total"] or filesystem.stat_file(files.part_csv):
        write_part_csv(table, "selected_parts", files.part_csv, timezone)
    if files.page:
        page = _render_page(table, timezone, source=root, run=run, drift=drift)
        filesystem.write_bytes(files.page, page.encode())
    return drift


def _load_results(root: str, first_day: date | None, last_day: date | None) -> ResultTable:
    if results.find_newest_day(root) is None:
        raise NotFoundError(
            f"{filesystem.redact_credentials(root)} holds no results. It should be the --out of "
            "`faultline score`."
        )
    table = ResultTable()
    table.sync_parts({root: first_day}, last_day)
    if table.run_query("select 1 from stored where serial is not null limit 1"):
        table.sync_parts(
            {root: first_day and max(first_day, date.min + _PART_MARGIN) - _PART_MARGIN},
            last_day and min(last_day, date.max - _PART_MARGIN) + _PART_MARGIN,
        )
    return table


def _create_selection_views(
    table: ResultTable, since: datetime | None, until: datetime | None, run: str | None
) -> None:
    """`period` has the rows within the time range, and `selected` those of them made by `run`."""
    column, constant = duckdb.ColumnExpression, duckdb.ConstantExpression
    rows = table.db.view("latest")
    if since:
        rows = rows.filter(column("taken_at") >= constant(since.astimezone(UTC)))
    if until:
        rows = rows.filter(column("taken_at") < constant(until.astimezone(UTC)))
    rows.create_view("period")
    (rows.filter(column("run") == constant(run)) if run else rows).create_view("selected")


def _render_page(table: ResultTable, timezone: ZoneInfo, **values: Any) -> str:
    (span,) = table.run_query("select min(taken_at) as first, max(taken_at) as last from selected")
    day_count = (span["last"] - span["first"]).days if span["first"] else 0
    period: Period = "hour" if day_count < 2 else "day" if day_count < 92 else "week"
    counts = count_verdicts(table, "selected", period, timezone)
    worst_rows = table.run_query(_WORST_ROWS_QUERY, _MAX_WORST_ROWS)
    return _TEMPLATES.get_template("report.html").render(
        values,
        timezone=timezone,
        span=span,
        written_at=datetime.now(UTC),
        omissions=list(table.unreadable.values()),
        verdict_counts=counts,
        versions={name: row["versions"] for name, row in counts.categories.items()},
        defect_types=count_defect_types(table, "selected"),
        part_counts=count_parts(table, "selected_parts"),
        failed_parts=list_failed_parts(table, _MAX_LISTED_ROWS, "selected_parts"),
        worst_rows=[
            row | {"thumbnail": _embed_thumbnail(row)}
            for row in sorted(worst_rows, key=lambda row: -row["score"])
        ],
        error_rows=table.run_query(
            "select uri, error from selected where verdict = 'error' order by uri limit ?",
            _MAX_LISTED_ROWS,
        ),
    )


def _embed_thumbnail(row: results.Row) -> str | None:
    try:
        return to_data_uri(make_thumbnail(overlay)) if (overlay := read_overlay(row)) else None
    except ImageError:  # overlays are written without fsync, so a power loss can truncate one
        return None
