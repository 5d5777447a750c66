"""A scoring run with what follows it: drift, the run's report and alerts."""

from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Any

from faultline import filesystem
from faultline.errors import describe_error
from faultline.notifications import Notifier
from faultline.reporting.monitoring import CameraDrift, detect_recent_drift, notify_drift
from faultline.reporting.report import write_report
from faultline.storage.result_table import ResultTable
from faultline.storage.results import escape_non_utf8
from faultline.workflows.context import Context
from faultline.workflows.scoring.pipeline import score_archive
from faultline.workflows.scoring.summary import ScoreSummary

_FAILURE_EVENT = "scoring_failed"
_INSPECTION_COLUMNS = (
    *("uri", "category", "model_version", "verdict", "score", "defect_type", "regions"),
    *("error", "warning", "overlay"),
)


@dataclass(frozen=True)
class NightlyResult:
    summary: ScoreSummary
    drift: list[CameraDrift]
    report: str | None  # None if the run wrote no rows


def run_nightly_scoring(
    context: Context, source: str, out: str, version: int | None = None, **options: Any
) -> NightlyResult:
    """`options` are those of `score_archive`. A shadow run, with `version`, sends no alerts."""
    webhook = context.config.notify.webhook if version is None else None
    notifier = Notifier(webhook, context.home.alerts)
    notifier.flush_outbox()
    start_time = datetime.now(UTC)
    source, out = filesystem.normalize_uri(source), filesystem.normalize_uri(out)
    subject = f"{source} -> {out}"

    def notify_failure(reason: str, **details: object) -> None:
        message = f"Scoring {source} failed: {reason}"
        notifier.send_event(_FAILURE_EVENT, subject, message, start_time, details)

    try:
        summary = score_archive(context, source, out, version=version, **options)
        context.close()  # the report needs no cluster
        drift, days = detect_recent_drift(
            summary.results, summary.days[0] if summary.days else None
        )
        report = _write_run_report(context, summary, days) if summary.days else None
    except Exception as error:
        notify_failure(describe_error(error))
        raise
    if summary.failure:
        notify_failure(
            summary.failure, run=summary.run, scored=summary.scored, errors=summary.errors
        )
    else:
        notifier.resolve_event(_FAILURE_EVENT, subject)
    notify_drift(notifier, summary.results, drift)
    return NightlyResult(summary, drift, report)


def read_file_inspection(summary: ScoreSummary) -> dict[str, Any] | None:
    """The latest row of a source that is a single file. None for a directory."""
    if summary.listed != 1 or not filesystem.stat_file(summary.source):
        return None
    table = ResultTable(["id", "scored_at", *_INSPECTION_COLUMNS])
    table.sync_parts({summary.results: summary.days and summary.days[0]})
    query = f"select {', '.join(_INSPECTION_COLUMNS)} from latest where uri = ?"
    return next(iter(table.run_query(query, escape_non_utf8(summary.source))), None)


def _write_run_report(
    context: Context, summary: ScoreSummary, days: tuple[date, date] | None
) -> str:
    report = f"{summary.results}/_reports/{summary.run}.html"
    cameras = context.config.parts.cameras
    write_report(summary.results, report, run=summary.run, days=days, cameras=cameras)
    return report
