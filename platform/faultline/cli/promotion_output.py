"""Prints versions, comparisons and the gate's decisions, from the values that --json prints."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from faultline.cli.output import format_percent, print_line, print_table

_MAX_FLIPS = 25
_OUTCOME_LABELS = {"rejected": "rejected", "stopped": "not passed"}
_METRIC_LABELS = {
    "image_auroc": "image AUROC",
    "false_reject_rate": "false rejects (test)",
    "escape_rate": "escapes (test)",
}


def print_versions(versions: list[dict[str, Any]]) -> None:
    if not versions:
        print_line(
            "No model is registered yet. Start with `faultline train DATA` or `faultline demo`."
        )
        return
    header = ("category", "version", "alias", "last decision", "trained", "images")
    rows = [
        (
            version["category"],
            version["number"],
            ", ".join(version["aliases"]),
            version["status"],
            f"{datetime.fromtimestamp(version['created']):%Y-%m-%d %H:%M}",
            version["images"],
            format_percent(version["reject_rate"]),
            *_format_metrics(version["metrics"]),
            "\n".join(_describe_changes(version["changes"])) if version["changes"] else None,
        )
        for version in versions
    ]
    print_table((*header, "false rejects (calibration)", *_METRIC_LABELS.values(), "changes"), rows)


def print_promotion_result(result: dict[str, Any]) -> None:
    """Prints `asdict` of a PromotionResult."""
    labels = f"champion v{result['champion'] or '–'}", f"challenger v{result['challenger']}"
    _print_judgement(result["judgement"], labels)
    if result["champion"] == result["challenger"]:
        outcome = "is champion"
    elif result["dry_run"]:
        outcome = f"would be {'promoted' if result['accepted'] else 'refused'}. Nothing was changed"
    else:
        outcome = "is champion" if result["promoted"] else "is refused"
    print_line(f"Version {result['challenger']} of {result['category']} {outcome}.")
    for problem in result["champion_problems"]:
        print_line(problem)


def print_comparison(comparison: dict[str, Any]) -> None:
    first, second = labels = [f"v{number}" for number in comparison["versions"]]
    changes = "; ".join(_describe_changes(comparison["changes"]))
    print_line(f"{comparison['category']}, from {first} to {second}: {changes}")
    test = comparison["test"]
    metrics = (test or comparison)["metrics"]
    print_table(
        ("on --data" if test else "at training", *_METRIC_LABELS.values()),
        [(label, *_format_metrics(row)) for label, row in zip(labels, metrics, strict=True)],
    )
    if test:
        _print_rates(test["rates"], labels)
        _print_flips(test["flips"])
        for problem in test["problems"]:
            print_line(f"Left out: {problem}")
    _print_judgement(comparison["judgement"], labels)
    outcome = "refuse" if comparison["judgement"]["reasons"] else "accept"
    print_line(f"With {first} as champion, the gate would {outcome} {second}.")


def _print_judgement(judgement: dict[str, Any], labels: Sequence[str]) -> None:
    _print_rates(judgement["rates"], labels)
    if judgement["limits"]:
        rows = [
            (
                f"{limit['source']} good, {_OUTCOME_LABELS[limit['outcome']]}",
                limit["images"],
                limit["count"],
                limit["max_count"],
                f"{limit['setting']}={limit['rate']:.3g}",
            )
            for limit in judgement["limits"]
        ]
        print_table(("absolute limits", "images", labels[1], "allowed", "from"), rows)
    _print_flips(judgement["flips"])
    for reason in judgement["reasons"]:
        print_line(reason)


def _print_rates(groups: list[dict[str, Any]], labels: Sequence[str]) -> None:
    def format_rates(rates: dict[str, float] | None) -> str:
        return f"{rates['rejected']:.0%} / {rates['stopped']:.0%}" if rates else "–"

    rows = [
        (
            group["group"] + " (trained on)" * group["is_trained_on"],
            group["images"],
            format_rates(group["champion"]),
            format_rates(group["challenger"]),
        )
        for group in groups
    ]
    if rows:
        print_table(("rejected / not passed", "images", *labels), rows)


def _print_flips(flips: list[dict[str, Any]]) -> None:
    rows = [(f["name"], f["group"], f["champion"], f["challenger"]) for f in flips[:_MAX_FLIPS]]
    if rows:
        print_table(("verdicts that flip", "", "from", "to"), rows)
    if len(flips) > _MAX_FLIPS:
        print_line(f"and {len(flips) - _MAX_FLIPS} more: see --json")


def _format_metrics(metrics: dict[str, float | None]) -> list[str]:
    return [format_percent(metrics.get(name)) for name in _METRIC_LABELS]


def _describe_changes(changes: dict[str, Any]) -> list[str]:
    counts = [
        f"{kind} +{added} -{removed}"
        for kind in ("images", "defects")
        for added, removed in [(changes[f"{kind}_added"], changes[f"{kind}_removed"])]
        if added or removed
    ]
    settings = [f"{name}: {old} -> {new}" for name, (old, new) in changes["settings"].items()]
    return [*counts, *settings] or ["the same images and settings"]
