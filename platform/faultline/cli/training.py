"""The commands `check` and `train`."""

import logging
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from faultline.cli.command import DATA_HELP, CommandResult, add_command
from faultline.cli.output import format_percent, print_line, print_table
from faultline.cli.registry import print_promotion_result

if TYPE_CHECKING:
    from faultline.cli.command import Subparsers
    from faultline.workflows.context import Context

_TRAIN_COLUMNS = ("category", "status", "version", "alias", "images", "defects")
_TRAIN_METRIC_LABELS = {
    "false_reject_rate": "false rejects (test)",
    "escape_rate": "escapes (test)",
    "image_auroc": "image AUROC",
    "pro": "PRO",
}

log = logging.getLogger(__name__)


def register_commands(subparsers: "Subparsers") -> None:
    check = add_command(
        subparsers,
        "check",
        run_check,
        "say what is wrong with a training set",
        with_categories=True,
    )
    check.add_argument("data", metavar="DATA", help=DATA_HELP)

    train = add_command(
        subparsers, "train", run_train, "train and register every category", with_categories=True
    )
    train.add_argument(
        "data", metavar="DATA", nargs="?", help=f"{DATA_HELP} (default: data.source)"
    )
    train.add_argument(
        "--promote", action="store_true", help="send the challengers through the gate"
    )


def run_check(context: "Context", arguments: Namespace) -> CommandResult:
    from faultline.workflows.training.check import check_dataset

    results = check_dataset(context, arguments.data, arguments.category)
    return CommandResult(
        {name: asdict(result) for name, result in results.items()},
        print_check_result,
        any(result.error for result in results.values()),
    )


def run_train(context: "Context", arguments: Namespace) -> CommandResult:
    from faultline.workflows.training.pipeline import train_categories

    summary = train_categories(context, arguments.data, arguments.category, arguments.promote)
    return CommandResult(asdict(summary), print_train_summary, summary.failed)


def print_check_result(value: dict[str, Any]) -> None:
    for category, result in value.items():
        print_line(f"{category}: {result['error'] or str(result['images']) + ' good images'}")
        _print_directories(category, result["directories"])
        _print_findings(category, result["findings"])
        rows = [
            (f"{row['score']:.2f}", "set aside" * row["set_aside"], row["uri"], row["overlay"])
            for row in result["suspects"]
        ]
        if rows:
            print_table(("score", "", "most anomalous good images", "overlay"), rows)


def print_train_summary(value: dict[str, Any]) -> None:
    results = value["categories"]
    for result in results:
        _print_directories(result["category"], result["directories"])
    rows = [
        (
            *(result[key] for key in _TRAIN_COLUMNS),
            format_percent(result["reject_rate"]),
            *(format_percent(result["metrics"].get(key)) for key in _TRAIN_METRIC_LABELS),
        )
        for result in results
    ]
    print_table(
        (*_TRAIN_COLUMNS, "false rejects (calibration)", *_TRAIN_METRIC_LABELS.values()), rows
    )
    for result in results:
        category, promotion = result["category"], result["promotion"]
        _print_findings(category, result["findings"])
        if result["error"]:
            print_line(f"{category} failed: {result['error']}")
        printed_reasons = []
        # A first version that passes has nothing to be compared with.
        if promotion and (promotion["champion"] or not promotion["promoted"]):
            print_promotion_result(promotion)
            printed_reasons = promotion["judgement"]["reasons"]
        for reason in result["refused"]:
            if reason not in printed_reasons:
                print_line(f"{category}: {reason}")
        if result["signoff"]:
            print_line(f"{category}: Sign-off page: {result['signoff']}")
    print_line(f"Encoded {value['encoded']:,} images.")


def _print_findings(category: str, findings: Iterable[dict[str, Any]]) -> None:
    from faultline.datasets.validation import Finding

    for finding in findings:
        print_line(f"{category}: {Finding(**finding)}")


def _print_directories(category: str, directories: Iterable[dict[str, Any]]) -> None:
    from faultline.datasets.samples import DirectoryReading

    for directory in directories:
        print_line(f"{category}: {DirectoryReading(**directory)}")
