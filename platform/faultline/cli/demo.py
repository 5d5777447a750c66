"""The command `demo`: generates a synthetic data set, then trains, scores and reports."""

import logging
from argparse import Namespace
from dataclasses import asdict, replace
from datetime import date, timedelta
from typing import TYPE_CHECKING, Any

from faultline.cli.command import CommandResult, add_command
from faultline.cli.output import print_line
from faultline.cli.scoring import print_score_summary, score_and_report
from faultline.cli.training import print_train_summary

if TYPE_CHECKING:
    from faultline.cli.command import Subparsers
    from faultline.workflows.context import Context

log = logging.getLogger(__name__)


def register_commands(subparsers: "Subparsers") -> None:
    parser = add_command(
        subparsers, "demo", run_demo, "draw a synthetic plant, then train, score and write a report"
    )
    parser.set_defaults(config="fast")  # the synthetic defects are large enough for its grid


def run_demo(context: "Context", arguments: Namespace) -> CommandResult:
    from faultline.datasets.synthetic import generate_demo_archive, generate_demo_dataset
    from faultline.workflows.training.pipeline import train_categories

    root, config = context.home.demo, context.config
    log.info("Drawing three synthetic products in %s. None of these images is real.", root)
    generate_demo_dataset(f"{root}/plant")
    generate_demo_archive(
        f"{root}/archive", [str(date.today() - timedelta(days)) for days in range(5)]
    )
    summary = train_categories(context, f"{root}/plant")
    context.close()
    context.config = replace(
        config, archive=replace(config.archive, pattern="{category}/{camera}/{date}", category=None)
    )
    scored = score_and_report(context, f"{root}/archive", f"{root}/results")
    from faultline.reporting.report import write_report

    write_report(f"{root}/results", report := f"{root}/report.html")
    value = {
        "train": asdict(summary),
        "score": scored.value,
        "report": report,
        "overlays": f"{root}/results/_overlays",
    }
    return CommandResult(value, print_demo_summary, summary.failed or scored.failed)


def print_demo_summary(value: dict[str, Any]) -> None:
    print_train_summary(value["train"])
    print_score_summary(value["score"] | {"report": None})
    print_line("\nThese parts are synthetic, so the figures say nothing of real ones.")
    print_line(
        f"Overlays: {value['overlays']}\nReport:   {value['report']}\n"
        "Console:  run `faultline serve`, and open http://127.0.0.1:8000"
    )
