"""The commands for an exported model: `export`, `inspect` and `watch`."""

import logging
from argparse import Namespace
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from faultline import filesystem
from faultline.cli.command import CommandResult, add_command
from faultline.cli.output import print_fields, print_line
from faultline.errors import StorageError

if TYPE_CHECKING:
    from faultline.cli.command import Subparsers
    from faultline.workflows.context import Context

_MODEL_HELP = "a directory that `faultline export` wrote"
_WAIT_SECONDS = 0.5  # on Windows, Ctrl-C does not interrupt a wait
log = logging.getLogger(__name__)


def register_commands(subparsers: "Subparsers") -> None:
    export = add_command(
        subparsers, "export", run_export, "write a model directory that works offline"
    )
    export.add_argument("category", metavar="CATEGORY")
    export.add_argument("directory", metavar="DIR")
    export.add_argument("--version", type=int, metavar="N", help="default: the champion")
    export.add_argument(
        "--format",
        choices=("directory", "onnx"),
        default="directory",
        help="directory: for Faultline (default); onnx: DIR/model.onnx, for ONNX Runtime alone",
    )

    inspect = add_command(
        subparsers, "inspect", run_inspect, "print an exported model's verdict on image files"
    )
    inspect.add_argument("images", nargs="+", metavar="IMAGE")
    inspect.add_argument("--model", required=True, metavar="DIR", help=_MODEL_HELP)

    watch = add_command(
        subparsers, "watch", run_watch, "inspect each image that a camera writes to a directory"
    )
    watch.add_argument("directory", metavar="DIRECTORY", help="subdirectories are included")
    watch.add_argument("--model", required=True, metavar="DIR", help=_MODEL_HELP)
    watch.add_argument("--out", required=True, metavar="DEST", help="the results directory")
    watch.add_argument(
        "--mqtt", metavar="URL", help="mqtt[s]://[USER:PASSWORD@]HOST[:PORT][/TOPIC]"
    )
    watch.add_argument("--webhook", metavar="URL", help="receives each result as a JSON POST")


def run_export(context: "Context", arguments: Namespace) -> CommandResult:
    from faultline.storage.exported_model import write_exported_model

    version = context.registry.get_version(
        arguments.category, "champion" if arguments.version is None else arguments.version
    )
    directory = filesystem.normalize_uri(arguments.directory)
    inspector = context.load_inspector(version)
    summary = {"category": version.category, "version": version.number, "folder": directory}
    if arguments.format == "onnx":
        summary["file"] = path = f"{directory}/model.onnx"
        inspector.export_onnx(path, version.category, version.number)
    else:
        write_exported_model(directory, inspector, version.category, version.number)
    return CommandResult(summary, print_fields)


def run_inspect(context: "Context", arguments: Namespace) -> CommandResult:
    from faultline.storage.exported_model import load_exported_model

    model = load_exported_model(filesystem.normalize_uri(arguments.model), context.config.runtime)
    inspections = model.inspector.inspect_many(arguments.images)
    rows = [
        {"uri": uri, "category": model.category, "model_version": model.version} | result.to_dict()
        for uri, result in zip(arguments.images, inspections, strict=True)
    ]
    return CommandResult(rows, print_inspections, any(row["error"] for row in rows))


def run_watch(context: "Context", arguments: Namespace) -> CommandResult:
    """Runs until Ctrl-C or SIGTERM."""
    from faultline.edge.watch import Watcher

    with (
        Watcher(
            arguments.directory,
            arguments.model,
            arguments.out,
            context.config,
            arguments.mqtt,
            arguments.webhook,
        ) as watcher,
        suppress(KeyboardInterrupt),
    ):
        try:
            context.home.register_results_directory(watcher.results_directory)
        except StorageError as error:
            log.warning("The console will not list these results. %s", error)
        while True:
            if row := watcher.process_next_file(_WAIT_SECONDS):
                print_inspections([row])
    return CommandResult(dict(watcher.verdict_counts), print_fields)


def print_inspections(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        details = [row["error"] or f"score {row['score']:.3f}", row["warning"]]
        print_line(f"{row['uri']}: {row['verdict']}, {', '.join(filter(None, details))}")
        for region in row["regions"]:
            box = "{width}×{height} at ({x}, {y}), score {score:.3f}".format(**region)
            print_line(f"  {region['defect_type'] or 'region'}: {box}")
