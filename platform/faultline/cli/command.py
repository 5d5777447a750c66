"""What a command module builds on: `add_command` and `CommandResult`.

A command module has `register_commands(subparsers)`, and imports heavy libraries only inside its
handlers, so that `faultline --help` is fast.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from faultline.workflows.context import Context

    Subparsers = argparse._SubParsersAction[argparse.ArgumentParser]

DATA_HELP = (
    "a directory or bucket of categories, one category, a directory of good images, "
    "or a CSV manifest"
)


@dataclass(frozen=True)
class CommandResult:
    value: Any  # what --json prints
    print_value: Callable[[Any], None]  # prints it without --json
    failed: bool = False


def add_command(
    subparsers: "Subparsers",
    name: str,
    handler: Callable[["Context", argparse.Namespace], CommandResult],
    help_text: str,
    *,
    with_categories: bool = False,
) -> argparse.ArgumentParser:
    """Adds a subcommand with --config, --set and --json, and --category if `with_categories`."""
    parser = subparsers.add_parser(name, help=help_text, description=help_text, allow_abbrev=False)
    parser.set_defaults(handler=handler)
    shared = parser.add_argument_group("for every command")
    shared.add_argument(
        "--config",
        metavar="FILE",
        help="a YAML file, or a preset: fast, accurate, paper, ocformer, cluster",
    )
    shared.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="one setting, such as decision.reject_rate=0.005",
    )
    shared.add_argument("--json", action="store_true", help="print only JSON on stdout")
    if with_categories:
        parser.add_argument(
            "--category",
            action="append",
            default=[],
            metavar="NAME",
            help="only this one; may be repeated",
        )
    return parser
