"""The command `report`."""

import argparse
from argparse import Namespace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from faultline import filesystem
from faultline.cli.command import CommandResult, add_command
from faultline.cli.output import print_fields
from faultline.cli.scoring import parse_day

if TYPE_CHECKING:
    from faultline.cli.command import Subparsers
    from faultline.workflows.context import Context


def register_commands(subparsers: "Subparsers") -> None:
    parser = add_command(
        subparsers, "report", run_report, "write a page and CSV files on scored images and parts"
    )
    parser.add_argument(
        "results", metavar="RESULTS", help="the --out of `score`, or FAULTLINE_HOME/online"
    )
    parser.add_argument("--out", required=True, metavar="FILE.html", help="FILE.csv writes no page")
    parser.add_argument(
        "--since",
        type=_parse_start_time,
        metavar="WHEN",
        help="2027-01-31, 2027-01-31T06:00 or 7d; in --timezone unless it has an offset",
    )
    parser.add_argument(
        "--until",
        type=_parse_end_time,
        metavar="WHEN",
        help="the last day, or the time at which to stop",
    )
    parser.add_argument(
        "--run", metavar="ID", help="only one scoring run's rows; 'last' for the newest"
    )
    parser.add_argument(
        "--timezone",
        type=_parse_timezone,
        default="UTC",
        metavar="ZONE",
        help="of every day and time, such as Europe/Berlin (default: UTC)",
    )


def run_report(context: "Context", arguments: Namespace) -> CommandResult:
    from faultline.reporting.report import ReportFiles, write_report

    since, until = (
        time and time.replace(tzinfo=time.tzinfo or arguments.timezone)
        for time in (arguments.since, arguments.until)
    )
    write_report(
        arguments.results,
        arguments.out,
        since,
        until,
        arguments.run,
        cameras=context.config.parts.cameras,
        timezone=arguments.timezone,
    )
    files = ReportFiles.from_output(arguments.out)
    part_csv = filesystem.stat_file(files.part_csv) and files.part_csv
    uris = {"report": files.page, "csv": files.image_csv, "parts_csv": part_csv}
    return CommandResult({name: uri for name, uri in uris.items() if uri}, print_fields)


def _parse_start_time(text: str) -> datetime:
    """The result is naive unless `text` has an offset."""
    try:
        return datetime.fromisoformat(text if ":" in text else str(parse_day(text)))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a time such as 2027-01-31T06:00"
        ) from None


def _parse_end_time(text: str) -> datetime:
    """A day without a time includes that whole day."""
    return _parse_start_time(text) + timedelta(days=0 if ":" in text else 1)


def _parse_timezone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise argparse.ArgumentTypeError(
            f"{name!r} is not an IANA time zone such as Europe/Berlin"
        ) from None
