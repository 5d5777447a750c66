"""The entry point: parses the arguments, runs one command and maps errors to an exit status."""

import argparse
import gc
import importlib
import json
import logging
import pkgutil
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from types import ModuleType

import faultline
from faultline import cli
from faultline.errors import FaultlineError, UsageError
from faultline.filesystem import redact_credentials
from faultline.telemetry import disable_telemetry

# The order of command modules in --help. Any other module follows these, sorted by name.
_HELP_ORDER = ("demo", "training", "evaluation", "scoring", "report", "service", "registry", "edge")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 success, 1 full or partial failure, 2 usage error."""
    arguments = build_parser().parse_args(argv)
    # Imports create a million long-lived objects, and collecting takes a fifth of the start-up.
    gc.set_threshold(100_000)
    disable_telemetry()

    log = logging.getLogger("faultline")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _run_command(arguments)
    except (FaultlineError, OSError) as error:
        print(f"faultline: {redact_credentials(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except ModuleNotFoundError as error:
        print(
            f"faultline: `{arguments.command}` needs the package {error.name}, which is not "
            "installed. The edge install runs `inspect`, `watch` and `serve --model`.",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        print("faultline: stopped. Run the same command to resume.", file=sys.stderr)
        return 130


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="faultline", description=faultline.__doc__)
    parser.add_argument("--version", action="version", version=f"faultline {faultline.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in _import_command_modules():
        module.register_commands(subparsers)
    return parser


def _import_command_modules() -> list[ModuleType]:
    """Returns each module of `faultline.cli` that defines `register_commands`."""
    names = {module.name for module in pkgutil.iter_modules(cli.__path__)}
    ordered_names = [name for name in _HELP_ORDER if name in names]
    ordered_names += sorted(names - set(_HELP_ORDER))
    modules = [importlib.import_module(f"{cli.__name__}.{name}") for name in ordered_names]
    return [module for module in modules if hasattr(module, "register_commands")]


def _run_command(arguments: argparse.Namespace) -> int:
    from faultline.config import load_config
    from faultline.workflows.context import Context

    config = load_config(arguments.config, arguments.set)
    with redirect_stdout(sys.stderr), Context(config) as context:  # libraries print, too
        result = arguments.handler(context, arguments)
    if arguments.json:
        print(json.dumps(result.value, indent=1, default=str))
    else:
        result.print_value(result.value)
    return int(result.failed)
