"""A report's CSV files, in a form that spreadsheets open safely."""

import codecs
import shutil
import tempfile
from pathlib import Path
from zoneinfo import ZoneInfo

from faultline import filesystem
from faultline.reporting.counts import UTC_ZONE
from faultline.storage.result_table import ResultTable

_LEADING_TEXT_COLUMNS = ("uri", "category", "line", "camera", "verdict", "error", "warning")
# A score below the reject threshold must not round up to it.
_SCORE_COLUMN = "if(score < 1, least(round(score, 4), 0.9999), round(score, 4)) as score"
_TIME_FORMAT = "'%Y-%m-%d %H:%M:%S'"


def write_image_csv(table: ResultTable, view: str, uri: str, timezone: ZoneInfo) -> None:
    """One row for each image, ending with the custom fields of archive.pattern."""
    columns = [
        *map(_select_text, _LEADING_TEXT_COLUMNS),
        "model_version",
        _SCORE_COLUMN,
        "len(regions) as regions",
        f"strftime(taken_at, {_TIME_FORMAT}) as taken_at_utc",
        f"strftime(scored_at, {_TIME_FORMAT}) as scored_at_utc",
        *_select_local_time(timezone),
        *map(_select_text, ("defect_type", "serial")),
        *(_select_text(field, column) for field, column in sorted(table.custom_columns.items())),
    ]
    _write_csv(table, f"select {', '.join(columns)} from {view} order by taken_at, uri", uri)


def write_part_csv(table: ResultTable, view: str, uri: str, timezone: ZoneInfo) -> None:
    """One row for each part. Lists of cameras are separated by semicolons."""
    columns = [
        _select_text("serial"),
        "verdict",
        *(
            _select_text(name, f"nullif(array_to_string({name}, ';'), '')")
            for name in ("missing_cameras", "cameras")
        ),
        "images",
        _SCORE_COLUMN,
        _select_text("defect_type"),
        f"strftime(taken_at, {_TIME_FORMAT}) as taken_at_utc",
        *_select_local_time(timezone),
    ]
    _write_csv(table, f"select {', '.join(columns)} from {view} order by taken_at, serial", uri)


def _select_text(name: str, expression: str | None = None) -> str:
    """A leading apostrophe keeps a spreadsheet from evaluating the text as a formula."""
    identifier = '"' + name.replace('"', '""') + '"'
    return f"regexp_replace({expression or identifier}, '^([=+@\\t\\r-])', '''\\1') as {identifier}"


def _select_local_time(timezone: ZoneInfo) -> list[str]:
    if timezone is UTC_ZONE:
        return []
    zone = timezone.key.replace("'", "''")
    return [f"strftime(timezone('{zone}', taken_at), {_TIME_FORMAT}) as taken_at_local"]


def _write_csv(table: ResultTable, sql: str, uri: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        plain_path, final_path = Path(scratch, "plain.csv"), Path(scratch, "final.csv")
        table.db.sql(sql).write_csv(str(plain_path), header=True)
        with plain_path.open("rb") as plain_file, final_path.open("wb") as final_file:
            final_file.write(codecs.BOM_UTF8)  # without it, Excel assumes a legacy encoding
            shutil.copyfileobj(plain_file, final_file)
        filesystem.upload_file(final_path, uri)
