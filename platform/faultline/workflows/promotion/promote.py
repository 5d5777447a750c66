"""Moves a category's aliases: `promote`, `rollback`, `retire`, and the last step of `train`."""

import getpass
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any

from faultline import filesystem
from faultline.errors import ModelError, NotFoundError
from faultline.evaluation.gate import GateResult
from faultline.locks import acquire_lock
from faultline.notifications import Notifier
from faultline.registry.tracking import record_decision
from faultline.registry.versions import CHALLENGER, CHAMPION, Registry, Version
from faultline.storage.home import Home
from faultline.workflows.context import Context
from faultline.workflows.promotion.gate_run import list_marked_escapes, run_gate

REFUSED, ROLLED_BACK = "refused", "rolled back"
_SUPERSEDED = "superseded"  # `train` replaced this champion with an older version

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PromotionResult:
    category: str
    challenger: int
    champion: int | None  # before the decision
    promoted: bool
    judgement: GateResult
    accepted: bool = True  # equal to `promoted`, except in a dry run
    dry_run: bool = False
    # Why the champion that stays is not acceptable either.
    champion_problems: list[str] = field(default_factory=list)

    @property
    def problems(self) -> list[str]:
        return ([] if self.accepted else self.judgement.reasons) + self.champion_problems


@dataclass(frozen=True)
class Submission:
    """The state in which `train` leaves a category."""

    version: int
    alias: str | None
    problems: list[str]
    promotion: PromotionResult | None  # None if the gate did not run


@contextmanager
def lock_aliases(home: Home, category: str) -> Iterator[Callable[[], None]]:
    """Held from reading a category's aliases until the decision that depends on them is written."""
    with acquire_lock(home.get_lock_uri(f"promote-{filesystem.escape_name(category)}")) as check:
        yield check


def promote_version(
    context: Context,
    category: str,
    number: int | None = None,
    *,
    reason: str | None = None,
    who: str | None = None,
    dry_run: bool = False,
) -> PromotionResult:
    """Sends a version through the gate. A `reason` overrules the gate, unless the model is blind.

    The default version is the challenger, or else the newest version if it was refused.
    """
    registry = context.registry
    with lock_aliases(context.home, category) as check_lock:
        versions = registry.require_versions(category)
        if number is None and not _find_alias(versions, CHALLENGER):
            number = versions[-1].number if versions[-1].status == REFUSED else None
        version = registry.get_version(category, CHALLENGER if number is None else number)
        who = who or _get_user_name()
        return decide_promotion(context, version, check_lock, who, reason, dry_run)


def decide_promotion(
    context: Context,
    version: Version,
    check_lock: Callable[[], None],
    who: str,
    reason: str | None = None,
    dry_run: bool = False,
) -> PromotionResult:
    """Runs the gate, and applies its decision. The caller holds `lock_aliases`."""
    category = version.category
    champion = _find_alias(context.registry.list_versions(category), CHAMPION)
    champion_number = champion.number if champion else None
    if champion == version:
        problems = _check_champion(context, version)
        return PromotionResult(
            category, version.number, version.number, True, GateResult(), True, dry_run, problems
        )
    challenger_inspector = context.load_inspector(version)
    try:
        champion_inspector = context.load_inspector(champion) if champion else None
    except ModelError as error:
        if not reason:
            raise ModelError(
                f"The champion cannot be compared: {error} --force replaces it."
            ) from error
        champion_inspector = None
    judgement = run_gate(context, category, challenger_inspector, champion_inspector)
    accepted = not judgement.blind and bool(reason or not judgement.reasons)
    result = PromotionResult(
        category,
        version.number,
        champion_number,
        accepted and not dry_run,
        judgement,
        accepted,
        dry_run,
        _check_champion(context, champion)
        if champion and champion_inspector and not accepted
        else [],
    )
    if not dry_run:
        check_lock()
        _apply_decision(context, version, result, who, reason)
    return result


def submit_version(context: Context, version: Version, promote: bool) -> Submission:
    """Gives the version that `train` produced its alias.

    The gate runs if `promote` is set or the category has no champion.
    """
    registry, category = context.registry, version.category
    with lock_aliases(context.home, category) as check_lock:
        if registry.is_retired(category):
            log.warning("%s is retired. `faultline promote --version` restores it.", category)
            return Submission(version.number, None, [], None)
        versions = registry.list_versions(category)
        version, champion = versions[versions.index(version)], _find_alias(versions, CHAMPION)
        is_candidate = version != champion and not _is_withdrawn(registry, version, champion)
        runs_gate = is_candidate and (promote or not champion)
        if runs_gate or (is_candidate and version.status != REFUSED):
            registry.set_challenger(version)
        promotion, problems = None, []
        if runs_gate:
            promotion = decide_promotion(context, version, check_lock, "train")
            problems = promotion.problems
            if promotion.promoted and champion and champion.number > version.number:
                registry.set_status(champion, _SUPERSEDED)
        elif champion and not is_candidate:  # nothing is waiting to replace it
            problems = _check_champion(context, champion)
        aliases = registry.get_version(category, version.number).aliases
    alias = next((alias for alias in (CHAMPION, CHALLENGER) if alias in aliases), None)
    return Submission(version.number, alias, problems, promotion)


def roll_back_champion(context: Context, category: str) -> tuple[Version | None, Version]:
    """Returns the version that was champion, and the restored one. Undoes a retirement too."""
    registry = context.registry
    with lock_aliases(context.home, category) as check_lock:
        history = registry.get_champion_history(category)
        champion = (
            None if history and registry.is_retired(category) else registry.get_version(category)
        )
        if champion and len(history) < 2:
            raise NotFoundError(f"{category} had no champion before version {champion.number}.")
        restored = registry.get_version(category, history[-2 if champion else -1])
        context.load_inspector(restored)  # raises if its files are damaged
        check_lock()
        # Recorded first: without this status, the next `train` would promote the version again.
        decision = ROLLED_BACK if champion else "restored"
        evidence = {"champion": restored.number}
        record_decision(registry, champion or restored, decision, _get_user_name(), evidence)
        registry.set_champion(restored, rolling_back=champion is not None)
    return champion, restored


def retire_category(context: Context, category: str) -> Version | None:
    """Stops serving and scoring a category, and deletes nothing. Returns its last champion."""
    registry = context.registry
    with lock_aliases(context.home, category):
        champion = _find_alias(registry.require_versions(category), CHAMPION)
        if champion:
            record_decision(registry, champion, "retired", _get_user_name(), {})
        registry.retire_category(category)
    return champion


def read_last_decision(home: Home, category: str) -> dict[str, Any] | None:
    """The gate's last PromotionResult as a dict, with the keys `decision`, `who` and `when`."""
    record: dict[str, Any] | None = filesystem.read_json(_get_decision_uri(home, category))
    return record


def _apply_decision(
    context: Context, version: Version, result: PromotionResult, who: str, reason: str | None
) -> None:
    registry = context.registry
    decision = (
        REFUSED if not result.promoted else "forced" if result.judgement.reasons else "promoted"
    )
    evidence = {"champion": result.champion, "reason": reason, **asdict(result.judgement)}
    record_decision(registry, version, decision, who, evidence)
    if result.promoted:
        registry.set_champion(version)
    elif result.champion is not None:
        registry.delete_alias(version, CHALLENGER)
    when = datetime.now(UTC).isoformat(timespec="seconds")
    filesystem.write_json(
        _get_decision_uri(context.home, version.category),
        asdict(result) | {"decision": decision, "who": who, "when": when},
    )
    _notify_decision(context, result)


def _notify_decision(context: Context, result: PromotionResult) -> None:
    """One event for each refused version, however often a nightly job submits it."""
    notifier = Notifier(context.config.notify.webhook, context.home.alerts)
    kind, subject = "promotion_refused", f"{result.category} v{result.challenger}"
    if result.promoted:
        notifier.resolve_event(kind, subject)
        return
    details = {
        "category": result.category,
        "version": result.challenger,
        "champion": result.champion,
        "reasons": [filesystem.redact_credentials(problem) for problem in result.problems],
    }
    message = f"Version {result.challenger} of {result.category} was refused. {result.problems[0]}"
    notifier.send_event(kind, subject, message, details=details)


def _is_withdrawn(registry: Registry, version: Version, champion: Version | None) -> bool:
    """Whether a person went back from `version` to an older one. `train` does not undo that."""
    return version.status == ROLLED_BACK or (
        champion is not None
        and champion.number < version.number
        and version.status not in (_SUPERSEDED, REFUSED)
        and version.number in registry.get_champion_history(version.category)
    )


def _check_champion(context: Context, champion: Version) -> list[str]:
    escapes = list_marked_escapes(context, champion)
    if not escapes:
        return []
    return [
        f"The champion, version {champion.number}, passes {len(escapes)} of the images marked "
        f"defective, such as {escapes[0]}. Train again, or correct the marks."
    ]


def _find_alias(versions: Sequence[Version], alias: str) -> Version | None:
    return next((version for version in versions if alias in version.aliases), None)


def _get_decision_uri(home: Home, category: str) -> str:
    return f"{home.get_category_directory('evidence', category)}/decision.json"


def _get_user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"
