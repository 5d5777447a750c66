"""Drift for each category and camera in a set of results, and its alerts."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime

from faultline.errors import ModelError
from faultline.evaluation.drift import ALARMS, WINDOW_SIZE, Drift, State, detect_drift, find_onset
from faultline.inspection.serialization import read_card
from faultline.notifications import Notifier
from faultline.storage import results
from faultline.storage.result_table import ResultTable

_DRIFT_EVENT = "drift"
_MAX_ONSET_ROWS = 20_000  # a camera's newest rows, among which the onset is searched
_MAX_EARLIER_ROWS = 5_000_000  # loaded from earlier days to fill the cameras' windows
_MEASURES = ("verdict", "brightness", "contrast", "sharpness", "novelty")
_COLUMNS = ("id", "uri", "scored_at", "taken_at", "category", "line", "camera", "model_version")
_CAMERA = "concat_ws(' / ', line, camera)"
_NEWEST_ROWS_QUERY = f"""
select category, {_CAMERA} as camera_name,
    max_by(struct_pack(root, model_version, {", ".join(_MEASURES)}), (taken_at, uri), {WINDOW_SIZE})
        as newest
from query_table(?) where verdict != 'error' group by all order by category, camera_name
"""
_ONSET_QUERY = f"""
select taken_at, {", ".join(_MEASURES)} from query_table(?)
where verdict != 'error' and category = ? and {_CAMERA} = ? and model_version = ?
order by taken_at desc, uri desc limit {_MAX_ONSET_ROWS}
"""
_COUNT_QUERY = f"""
select category, {_CAMERA} as camera_name, count(*) as row_count
from latest where verdict != 'error' group by all
"""


@dataclass(frozen=True)
class CameraDrift:
    category: str
    camera: str  # with its line; empty if the results name neither
    state: State
    reason: str
    onset: datetime | None = None  # for an alarm, when the first affected image was taken


def detect_camera_drift(table: ResultTable, view: str = "latest") -> list[CameraDrift]:
    """Compares each camera's newest images with the baseline of the model that scored them."""

    def find_onset_time(drift: Drift, *key: object) -> datetime | None:
        if drift.is_affected is None or not (rows := table.run_query(_ONSET_QUERY, view, *key)):
            return None
        onset: datetime = rows[find_onset([drift.is_affected(row) for row in rows])]["taken_at"]
        return onset

    drifts = []
    for group in table.run_query(_NEWEST_ROWS_QUERY, view):
        category, camera, rows = group["category"], group["camera_name"], group["newest"]
        version = rows[0]["model_version"]
        try:
            card = read_card(results.get_card_directory(rows[0]["root"], category, version))
        except ModelError:
            continue
        drift = detect_drift([row for row in rows if row["model_version"] == version], card)
        onset = find_onset_time(drift, category, camera, version)
        drifts.append(CameraDrift(category, camera, drift.state, drift.reason, onset))
    return drifts


def detect_recent_drift(
    root: str, since: date | None
) -> tuple[list[CameraDrift], tuple[date, date] | None]:
    """Drift for the cameras with rows from `since` on, or by default on the newest day.

    Earlier days are read until each camera's window is full. Also returns the first and last day
    that were read.
    """
    if not (days := list(results.list_partitions(root))):
        return [], None
    table = ResultTable([*_COLUMNS, *_MEASURES])

    def count_rows(first_day: date) -> dict[tuple[str, str], int]:
        table.sync_parts({root: first_day})
        rows = table.run_query(_COUNT_QUERY)
        return {(row["category"], row["camera_name"]): row["row_count"] for row in rows}

    start, step = bisect_left(days, min(since or date.max, days[-1])), 1
    counts = recent_counts = count_rows(days[start])
    while (
        start > 0
        and any(counts.get(camera, 0) < WINDOW_SIZE for camera in recent_counts)
        and sum(counts.values()) - sum(recent_counts.values()) < _MAX_EARLIER_ROWS
    ):
        start, step = max(0, start - step), 2 * step
        counts = count_rows(days[start])
    drifts = [d for d in detect_camera_drift(table) if (d.category, d.camera) in recent_counts]
    return drifts, (days[start], days[-1])


def notify_drift(notifier: Notifier, root: str, drifts: Iterable[CameraDrift]) -> None:
    """Sends each camera's alarm once. It can be sent again after the camera has been steady."""
    for drift in drifts:
        name = f"{drift.category} ({drift.camera})" if drift.camera else drift.category
        subject = f"{name} in {root}"
        if drift.state in ALARMS:
            details = {"category": drift.category, "camera": drift.camera, "state": drift.state}
            message = f"Drift on {name}: {drift.state}: {drift.reason}."
            notifier.send_event(_DRIFT_EVENT, subject, message, drift.onset, details)
        elif drift.state == "steady":
            notifier.resolve_event(_DRIFT_EVENT, subject)
