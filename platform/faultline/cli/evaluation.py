"""The command `evaluate`."""

import logging
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from faultline.cli.command import DATA_HELP, CommandResult, add_command
from faultline.cli.output import format_percent, print_table
from faultline.filesystem import redact_credentials

if TYPE_CHECKING:
    from faultline.cli.command import Subparsers
    from faultline.workflows.context import Context

_METRIC_LABELS = {
    "image_auroc": "image AUROC",
    "pixel_auroc": "pixel AUROC",
    "pro": "PRO",
    "pixel_ap": "pixel AP",
    "false_reject_rate": "false rejects (test)",
    "escape_rate": "escapes (test)",
}

log = logging.getLogger(__name__)


def register_commands(subparsers: "Subparsers") -> None:
    parser = add_command(
        subparsers,
        "evaluate",
        run_evaluate,
        "measure models on labelled test images, and write a sign-off report",
        with_categories=True,
    )
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument("--version", type=int, metavar="N", help="default: the champion")
    parser.add_argument(
        "--out", metavar="DIR", help="write report.html and images.csv to this directory"
    )


def run_evaluate(context: "Context", arguments: Namespace) -> CommandResult:
    from faultline.workflows.evaluate import evaluate_categories

    summary = evaluate_categories(
        context, arguments.data, arguments.category, arguments.version, arguments.out
    )
    for category, error in summary.errors.items():
        log.error("%s: %s", category, error)
    for evaluation in summary.evaluations.values():
        for problem in evaluation.problems:
            log.warning("Left out: %s", problem)
    if summary.report_uri:
        log.info("Sign-off report: %s", redact_credentials(summary.report_uri))
    metrics = {name: evaluation.metrics for name, evaluation in summary.evaluations.items()}
    return CommandResult(metrics, print_evaluation, bool(summary.errors))


def print_evaluation(value: dict[str, Any]) -> None:
    rows = [
        (category, *(format_percent(metrics[key]) for key in _METRIC_LABELS))
        for category, metrics in value.items()
    ]
    print_table(("category", *_METRIC_LABELS.values()), rows)
