"""The commands `score` and `relocate`."""

import argparse
import logging
import re
from argparse import Namespace
from dataclasses import asdict
from datetime import date, datetime, timedelta
from typing import TYPE_CHECKING, Any

from faultline import filesystem
from faultline.cli.command import CommandResult, add_command
from faultline.cli.output import print_fields, print_line, print_table

if TYPE_CHECKING:
    from faultline.cli.command import Subparsers
    from faultline.workflows.context import Context

log = logging.getLogger(__name__)


def register_commands(subparsers: "Subparsers") -> None:
    score = add_command(
        subparsers,
        "score",
        run_score,
        "score the files of an archive that are new, changed or failed",
    )
    score.add_argument("source", metavar="SOURCE", help="a file, directory or bucket")
    score.add_argument("--out", required=True, metavar="DEST", help="the results directory")
    score.add_argument("--category", metavar="NAME", help="of every file (default: from its path)")
    score.add_argument(
        "--since",
        type=parse_day,
        metavar="DAY",
        help="the first day: 2027-01-31, or 7d for a week ago",
    )
    score.add_argument("--until", type=parse_day, metavar="DAY", help="the last day")
    score.add_argument(
        "--rescore",
        action="store_true",
        help="also score files whose row has an earlier champion or lacks a pattern field",
    )
    score.add_argument(
        "--version",
        type=int,
        metavar="N",
        help="a shadow run: score with version N, into DEST/_shadow/N",
    )
    score.add_argument(
        "--fail-on-drift", action="store_true", help="exit with 1 if a camera has drifted"
    )

    relocate = add_command(
        subparsers, "relocate", run_relocate, "update the results of an archive that has moved"
    )
    relocate.add_argument("results", metavar="RESULTS", help="the --out of `score`")
    relocate.add_argument("old", metavar="OLD", help="the archive's previous path or URL")
    relocate.add_argument("new", metavar="NEW", help="its current path or URL")


def run_score(context: "Context", arguments: Namespace) -> CommandResult:
    names = ("category", "since", "until", "rescore", "version", "fail_on_drift")
    options = {name: getattr(arguments, name) for name in names}
    return score_and_report(context, arguments.source, arguments.out, **options)


def score_and_report(
    context: "Context", source: str, out: str, fail_on_drift: bool = False, **options: Any
) -> CommandResult:
    from faultline.evaluation.drift import ALARMS
    from faultline.workflows.scoring.nightly import read_file_inspection, run_nightly_scoring

    result = run_nightly_scoring(context, source, out, **options)
    failures = [result.summary.failure] if result.summary.failure else []
    if fail_on_drift and (count := sum(drift.state in ALARMS for drift in result.drift)):
        failures.append(f"--fail-on-drift: {count} of {len(result.drift)} cameras have drifted.")
    for failure in failures:
        log.error("%s", filesystem.redact_credentials(failure))
    value = vars(result.summary) | {
        name: filesystem.redact_credentials(getattr(result.summary, name))
        for name in ("source", "results")
    }
    value |= {
        "report": result.report,
        "drift": [asdict(drift) for drift in result.drift],
        "shadow_version": options.get("version"),
        "inspection": read_file_inspection(result.summary),
    }
    return CommandResult(value, print_score_summary, bool(failures))


def run_relocate(context: "Context", arguments: Namespace) -> CommandResult:
    from faultline.workflows.scoring.relocation import relocate_results

    counts = relocate_results(arguments.results, arguments.old, arguments.new)
    return CommandResult(counts, print_fields)


def print_score_summary(value: dict[str, Any]) -> None:
    print_line(
        "{listed:,} listed = {scored:,} scored + {already_done:,} already done + "
        "{errors:,} errors + {not_images:,} not images".format(**value)
    )
    if (inspection := value["inspection"]) and not inspection["error"]:
        _print_inspection(inspection)
    elif counts := value["verdicts"]:
        verdicts = ("pass", "review", "reject")
        print_line(", ".join(f"{counts.get(verdict, 0):,} {verdict}" for verdict in verdicts))
    for uri, error in value["some_errors"].items():
        print_line(f"  error: {uri}: {error}")
    for message in value["unreadable_directories"].values():
        print_line(f"  skipped: {message}")
    if drifts := [drift for drift in value["drift"] if drift["state"] != "too few images"]:
        print_table(
            ("category", "camera", "drift", "since (UTC)", ""),
            [
                (d["category"], d["camera"], d["state"], _format_onset(d["onset"]), d["reason"])
                for d in drifts
            ],
        )
    if value["other_categories"]:
        print_line(
            "{other_categories:,} images were left out: their category has no version "
            "{shadow_version}.".format(**value)
        )
    if value["shadow_version"] is not None:
        print_line(f"Shadow results: {value['results']}")
    if value["report"]:
        print_line(f"Report: {value['report']}")


def _format_onset(onset: datetime | None) -> str | None:
    return f"{onset:%Y-%m-%d %H:%M}" if onset else None


def _print_inspection(inspection: dict[str, Any]) -> None:
    print_line(
        "{verdict}, score {score:.2f} (reject from 1.00), by {category} version "
        "{model_version}".format(**inspection)
    )
    if inspection["warning"]:
        print_line(f"  warning: {inspection['warning']}")
    if regions := inspection["regions"]:
        columns = ("x", "y", "width", "height", "area")
        print_table(
            (*columns, "score", "defect type"),
            [
                (
                    *(region[name] for name in columns),
                    f"{region['score']:.2f}",
                    region["defect_type"],
                )
                for region in regions
            ],
        )


def parse_day(text: str) -> date:
    if re.fullmatch(r"\d{1,5}d", text):
        return date.today() - timedelta(int(text[:-1]))
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a day such as 2027-01-31 or 7d"
        ) from None
