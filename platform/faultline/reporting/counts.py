"""Verdict and defect type counts over a view of a `ResultTable`."""

from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate
from typing import Any, Literal
from zoneinfo import ZoneInfo

from faultline.storage.result_table import ResultTable

Period = Literal["hour", "day", "week"]

UTC_ZONE = ZoneInfo("UTC")
VERDICT_COUNT_COLUMNS = """count(*) as total, count(*) filter (verdict = 'pass') as passed,
    count(*) filter (verdict = 'review') as review, count(*) filter (verdict = 'reject') as reject,
    count(*) filter (verdict = 'error') as errors"""


@dataclass(frozen=True)
class VerdictCounts:
    """Each dict of counts has the keys of `VERDICT_COUNT_COLUMNS`, and the model `versions`."""

    overall: dict[str, Any]
    categories: dict[str, dict[str, Any]]  # each also has `trend`: its counts by period start
    period: Period
    period_starts: list[datetime]  # in local time
    max_flagged_rate: float  # over every category and period, so that all charts share one scale
    max_volume: int


def count_verdicts(
    table: ResultTable, view: str = "latest", period: Period = "day", timezone: ZoneInfo = UTC_ZONE
) -> VerdictCounts:
    """Counts verdicts overall, by category, and by category and `period` of local time."""
    overall, *rows = table.run_query(
        f"""select coalesce(category, '') as name,
            date_trunc(?, timezone(?, taken_at))::timestamp as period_start,
            {VERDICT_COUNT_COLUMNS},
            list(distinct model_version order by model_version)
                filter (model_version is not null) as versions
        from query_table(?) group by rollup (name, period_start)
        order by name nulls first, period_start nulls first""",
        period,
        timezone.key,
        view,
    )
    categories: dict[str, dict[str, Any]] = {
        row["name"]: row | {"trend": {}} for row in rows if not row["period_start"]
    }
    bars = [row for row in rows if row["period_start"]]
    for bar in bars:
        bar["scored"] = bar["total"] - bar["errors"]
        categories[bar["name"]]["trend"][bar["period_start"]] = bar
    return VerdictCounts(
        overall,
        categories,
        period,
        sorted({bar["period_start"] for bar in bars}),
        max([0.1, *((bar["reject"] + bar["review"]) / max(bar["scored"], 1) for bar in bars)]),
        max([1, *(bar["total"] for bar in bars)]),
    )


def count_defect_types(table: ResultTable, view: str = "latest") -> list[dict[str, Any]]:
    """Pareto rows (`defect_type`, `count`, `cumulative`) of the review and reject images.

    Images of no known type come last. The list is empty if no image has a type.
    """
    rows = table.run_query(
        """select defect_type, count(*) as count from query_table(?)
        where verdict in ('review', 'reject') group by defect_type
        order by defect_type is null, count desc, defect_type""",
        view,
    )
    if not any(row["defect_type"] for row in rows):
        return []
    totals = accumulate(row["count"] for row in rows)
    return [row | {"cumulative": total} for row, total in zip(rows, totals, strict=True)]
