"""The promotion gate's decision, from two models' verdicts on the same images."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from faultline.evaluation.rate_limits import Outcome, RateLimit
from faultline.inspection.result import Verdict

Group = Literal[
    "held-out good", "validation good", "marked good", "training good", "replayed", "test good",
    "gross defects", "painted defects", "validation defects", "marked defects", "test defects",
]  # fmt: skip

# Good images that were not selected by their scores.
_RANDOM_GOOD_GROUPS: tuple[Group, ...] = ("held-out good", "validation good")
_UNLABELLED_GROUPS = ("painted defects", "replayed")  # no person confirmed their labels
_MIN_SEVERITY: dict[Outcome, int] = {"rejected": 2, "stopped": 1}
_ACTIONS: dict[Outcome, str] = {"rejected": "rejects", "stopped": "reviews or rejects"}
_SEVERITY: dict[Verdict, int] = {"pass": 0, "review": 1, "reject": 2, "error": 2}
# Refusing a first version leaves its category with no model, which takes stronger evidence.
_FIRST_VERSION_FACTOR = 0.1


@dataclass(frozen=True)
class VerdictPair:
    group: Group
    name: str
    challenger: Verdict
    champion: Verdict | None
    # The champion's verdict with its thresholds set for the challenger's configured rates.
    recalibrated: Verdict | None = None
    challenger_trained_on: bool = False
    champion_trained_on: bool = False


@dataclass(frozen=True)
class Rates:
    """The fraction of a group's images that each model "rejected" and "stopped" (did not pass)."""

    group: Group
    images: int
    challenger: dict[str, float]
    champion: dict[str, float] | None
    is_trained_on: bool = False  # by either model


@dataclass(frozen=True)
class LimitCheck:
    """The challenger's count of good images with one outcome, against its absolute limit."""

    source: Literal["cross-validated", "held-out"]
    outcome: Outcome
    setting: str
    rate: float
    images: int
    count: int
    max_count: int


@dataclass(frozen=True)
class GateResult:
    reasons: list[str] = field(default_factory=list)  # for refusing
    rates: list[Rates] = field(default_factory=list)
    flips: list[VerdictPair] = field(default_factory=list)
    blind: bool = False
    limits: list[LimitCheck] = field(default_factory=list)


def evaluate_gate(
    pairs: Sequence[VerdictPair],
    significance: float = 0.05,
    tolerance: float = 0.1,
    limits: Sequence[RateLimit] = (),
) -> GateResult:
    """Finds every reason to refuse the challenger. `limits` are the challenger's."""
    reasons = []
    gross = _select_pairs(pairs, "gross defects")
    flagged_count = sum(pair.challenger in ("review", "reject") for pair in gross)
    if is_blind := flagged_count <= len(gross) // 2:
        reasons.append(
            f"The challenger is blind: it flagged {flagged_count} of {len(gross)} gross synthetic "
            f"defects, and at least {len(gross) // 2 + 1} are required."
        )
    if escapes := [
        p.name for p in _select_pairs(pairs, "marked defects") if p.challenger == "pass"
    ]:
        reasons.append(
            f"The challenger passes {len(escapes)} of the images marked defective, "
            f"such as {escapes[0]}."
        )

    has_champion = any(pair.champion for pair in pairs)
    level = significance / 2 * (1 if has_champion else _FIRST_VERSION_FACTOR)  # two limits share it
    # An error counts as a reject, unless neither model can inspect the image.
    good = [
        pair
        for pair in _select_pairs(pairs, *_RANDOM_GOOD_GROUPS)
        if (pair.challenger, pair.champion) != ("error", "error")
    ]
    verdicts = [pair.challenger for pair in good if not pair.challenger_trained_on]
    checks = [*map(_check_cross_validated, limits), *_check_held_out(verdicts, limits, level)]
    reasons += [_describe_excess(check) for check in checks if check.count > check.max_count]

    # A champion that flags too many good images flags defects for the wrong reason.
    champion_verdicts = [
        pair.recalibrated
        for pair in (*good, *_select_pairs(pairs, "training good"))
        if pair.recalibrated and not pair.champion_trained_on
    ]
    is_champion_valid = all(
        check.count <= check.max_count
        for check in _check_held_out(champion_verdicts, limits, level * _FIRST_VERSION_FACTOR)
    )
    reasons += _find_regressions(pairs, significance, tolerance, is_champion_valid)
    return GateResult(reasons, compute_rates(pairs), list_flips(pairs), is_blind, checks)


def compute_rates(pairs: Sequence[VerdictPair]) -> list[Rates]:
    """One row for each group, and a separate one for its images that a model trained on."""
    rows: dict[tuple[Group, bool], list[VerdictPair]] = {}
    for pair in pairs:
        is_trained_on = pair.challenger_trained_on or pair.champion_trained_on
        rows.setdefault((pair.group, is_trained_on), []).append(pair)
    return [
        Rates(
            group,
            len(row),
            _compute_fractions([pair.challenger for pair in row]),
            _compute_fractions([pair.champion for pair in row]) if row[0].champion else None,
            is_trained_on,
        )
        for (group, is_trained_on), row in rows.items()
    ]


def list_flips(pairs: Sequence[VerdictPair]) -> list[VerdictPair]:
    return [pair for pair in pairs if pair.champion not in (None, pair.challenger)]


def is_defective(group: Group) -> bool:
    return group.endswith("defects")


def _select_pairs(pairs: Sequence[VerdictPair], *groups: Group) -> list[VerdictPair]:
    return [pair for pair in pairs if pair.group in groups]


def _check_cross_validated(limit: RateLimit) -> LimitCheck:
    counts = limit.image_count, limit.count, limit.max_count
    return LimitCheck("cross-validated", limit.outcome, limit.setting, limit.rate, *counts)


def _check_held_out(
    verdicts: Sequence[Verdict], limits: Sequence[RateLimit], significance: float
) -> Iterator[LimitCheck]:
    image_count = len(verdicts)
    for limit in limits if image_count else ():
        count = sum(_SEVERITY[verdict] >= _MIN_SEVERITY[limit.outcome] for verdict in verdicts)
        counts = image_count, count, limit.compute_max_count(image_count, significance)
        yield LimitCheck("held-out", limit.outcome, limit.setting, limit.rate, *counts)


def _describe_excess(check: LimitCheck) -> str:
    return (
        f"The challenger {_ACTIONS[check.outcome]} {check.count} of {check.images} {check.source} "
        f"good images ({check.count / check.images:.0%}); {check.setting}={check.rate:.3g} allows "
        f"at most {check.max_count}."
    )


def _find_regressions(
    pairs: Sequence[VerdictPair], significance: float, tolerance: float, compare_defects: bool
) -> Iterator[str]:
    """A one-sided sign test for each pool. The good groups are small, so they form one pool."""
    pools = {
        "good images": _select_pairs(pairs, *_RANDOM_GOOD_GROUPS, "marked good"),
        "replayed images": _select_pairs(pairs, "replayed"),
    }
    if compare_defects:
        pools["painted defects"] = _select_pairs(pairs, "painted defects")
        pools["validation defects"] = _select_pairs(pairs, "validation defects")
    for name, pool in pools.items():
        changes = [_compare_costs(pair) for pair in pool]
        worse, better = changes.count(1), changes.count(-1)
        margin = tolerance * sum(pair.group in _UNLABELLED_GROUPS for pair in pool)
        if worse - better > margin and _compute_sign_test(worse, better) < significance:
            action = "lets through" if is_defective(pool[0].group) else _ACTIONS["stopped"]
            yield (
                f"Compared with the champion, the challenger {action} {worse} of the {len(pool)} "
                f"{name}, and improves on {better}."
            )


def _compare_costs(pair: VerdictPair) -> int:
    """1 if the challenger's verdict is worse than the champion's, -1 if better, else 0.

    The change must hold against the champion's own thresholds and the recalibrated ones, so a
    change of the configured rates is neither. No model gains from an image that it trained on.
    Images were marked good because the champion flagged them, so they are never a gain either.
    """
    sign = -1 if is_defective(pair.group) else 1
    cost = sign * _SEVERITY[pair.challenger]
    if pair.champion is None:
        return 0
    baselines = [sign * _SEVERITY[v] for v in (pair.champion, pair.recalibrated or pair.champion)]
    if cost > max(baselines) and not pair.champion_trained_on:
        return 1
    can_improve = not pair.challenger_trained_on and pair.group != "marked good"
    return -1 if can_improve and cost < min(baselines) else 0


def _compute_sign_test(worse: int, better: int) -> float:
    """The probability of at least `worse` regressions if both directions are equally likely."""
    flip_count = worse + better
    tail = sum(math.comb(flip_count, k) for k in range(worse, flip_count + 1))
    return float(tail / 2**flip_count)


def _compute_fractions(verdicts: Sequence[Verdict | None]) -> dict[str, float]:
    return {
        "rejected": verdicts.count("reject") / len(verdicts),
        "stopped": 1 - verdicts.count("pass") / len(verdicts),
    }
