"""The commands `models`, `compare`, `promote`, `rollback`, `retire` and `prune`."""

from argparse import Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from faultline.cli.command import DATA_HELP, CommandResult, add_command
from faultline.cli.output import print_fields, print_line, print_table
from faultline.cli.promotion_output import print_comparison, print_versions
from faultline.cli.promotion_output import print_promotion_result as print_promotion_result
from faultline.errors import UsageError

if TYPE_CHECKING:
    from faultline.cli.command import Subparsers
    from faultline.workflows.context import Context


def register_commands(subparsers: "Subparsers") -> None:
    add_command(
        subparsers,
        "models",
        run_models,
        "list the registered versions, with their metrics and changes",
        with_categories=True,
    )

    compare = add_command(
        subparsers, "compare", run_compare, "compare two versions, and change nothing"
    )
    compare.add_argument("category", metavar="CATEGORY")
    compare.add_argument("versions", type=int, nargs=2, metavar="VERSION")
    compare.add_argument("--data", metavar="DATA", help=f"also use the test images of {DATA_HELP}")

    promote = add_command(
        subparsers, "promote", run_promote, "make a challenger champion, if the gate accepts it"
    )
    promote.add_argument("category", metavar="CATEGORY")
    promote.add_argument("--version", type=int, metavar="N", help="default: the challenger")
    promote.add_argument(
        "--force", action="store_true", help="overrule the gate, unless the model is blind"
    )
    promote.add_argument("--reason", metavar="TEXT", help="why; --force needs it")
    promote.add_argument("--dry-run", action="store_true", help="run the gate, and change nothing")

    rollback = add_command(subparsers, "rollback", run_rollback, "restore the previous champion")
    rollback.add_argument("category", metavar="CATEGORY")

    retire = add_command(subparsers, "retire", run_retire, "stop serving and scoring a category")
    retire.add_argument("category", metavar="CATEGORY")

    prune = add_command(
        subparsers, "prune", run_prune, "delete unused versions, features, graphs and overlays"
    )
    prune.add_argument("--dry-run", action="store_true", help="list them, and delete nothing")


def run_models(context: "Context", arguments: Namespace) -> CommandResult:
    from faultline.workflows.promotion.compare import summarize_versions

    registry = context.registry
    categories = arguments.category or filter(
        registry.list_versions, sorted(registry.list_aliases())
    )
    rows = [asdict(summary) for c in categories for summary in summarize_versions(registry, c)]
    return CommandResult([row.pop("version") | row for row in rows], print_versions)


def run_compare(context: "Context", arguments: Namespace) -> CommandResult:
    from faultline.workflows.promotion.compare import compare_versions

    first, second = arguments.versions
    comparison = compare_versions(context, arguments.category, (first, second), arguments.data)
    return CommandResult(asdict(comparison), print_comparison)


def run_promote(context: "Context", arguments: Namespace) -> CommandResult:
    if arguments.force != bool((arguments.reason or "").strip()):
        raise UsageError("--force and --reason TEXT go together.")
    from faultline.workflows.promotion.promote import promote_version

    result = promote_version(
        context,
        arguments.category,
        arguments.version,
        reason=arguments.reason if arguments.force else None,
        dry_run=arguments.dry_run,
    )
    return CommandResult(asdict(result), print_promotion_result, bool(result.problems))


def run_rollback(context: "Context", arguments: Namespace) -> CommandResult:
    from faultline.workflows.promotion.promote import roll_back_champion

    previous_champion, restored = roll_back_champion(context, arguments.category)
    previous_number = previous_champion.number if previous_champion else None
    value = {"category": restored.category, "champion": restored.number, "was": previous_number}
    return CommandResult(value, print_fields)


def run_retire(context: "Context", arguments: Namespace) -> CommandResult:
    from faultline.workflows.promotion.promote import retire_category

    champion = retire_category(context, arguments.category)
    value = {"category": arguments.category, "was": champion.number if champion else None}
    return CommandResult(value, print_retirement)


def run_prune(context: "Context", arguments: Namespace) -> CommandResult:
    from faultline.workflows.promotion.prune import prune_home

    return CommandResult(asdict(prune_home(context, arguments.dry_run)), print_prune_summary)


def print_retirement(value: dict[str, Any]) -> None:
    print_line(f"{value['category']} is retired. Its versions, marks and results are kept.")
    if value["was"]:
        print_line(f"`faultline rollback` restores version {value['was']}.")


def print_prune_summary(summary: dict[str, Any]) -> None:
    from rich.filesize import decimal

    if rows := [(i["kind"], i["name"], i["files"], decimal(i["bytes"])) for i in summary["items"]]:
        print_table(("unused", "", "files", "size"), rows)
    action = "Pruning would free" if summary["dry_run"] else "Freed"
    print_line(f"{action} {decimal(summary['freed_bytes'])}.")
