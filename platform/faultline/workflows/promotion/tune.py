"""Changes a champion's decision settings without training, and provides the data to choose them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from faultline import filesystem
from faultline.errors import UsageError
from faultline.evaluation.gate import Group, is_defective
from faultline.evaluation.gate_samples import (
    GateSample,
    TrainingDigests,
    generate_synthetic_defects,
)
from faultline.evaluation.rate_limits import MAX_RATE, compute_automatic_thresholds, get_rate_limits
from faultline.inspection import references
from faultline.inspection.inspector import Inspector
from faultline.recipe import DecisionSettings, from_dict
from faultline.registry import tracking
from faultline.registry.versions import Version
from faultline.storage.tuning import Tuning
from faultline.workflows.context import Context
from faultline.workflows.promotion.gate_dataset import GateDataset
from faultline.workflows.promotion.promote import (
    PromotionResult,
    decide_promotion,
    lock_aliases,
    read_last_decision,
)
from faultline.workflows.training.plan import compute_fingerprint, get_network_key

_MAX_SCORES = 100  # for each source that needs inference
_SYNTHETIC_COUNT = 36
_SOURCE_LABELS: dict[Group, str] = {
    "held-out good": "Good images in the holdout",
    "validation good": "Good validation images",
    "marked good": "Images marked good",
    "marked defects": "Images marked defective",
    "validation defects": "Defective validation images",
    "painted defects": "Synthetic defects",
}


@dataclass(frozen=True)
class ScoreSource:
    """One source of evidence. Its scores are in the unit of decision.reject_threshold."""

    name: str
    label: str
    is_defective: bool
    is_synthetic: bool
    scores: list[float]
    total: int  # images in the source
    trained_on: int  # of those, how many have no score because the model trained on them


@dataclass(frozen=True)
class TuningState:
    """The registry's champion. Thresholds are in the unit of decision.reject_threshold."""

    version: Version
    inspector: Inspector
    directory: str
    reject: float
    review: float
    default_reject: float
    default_review: float
    max_reject_rate: float  # the highest cross-validated rates that the gate accepts
    max_review_rate: float
    last_decision: dict[str, Any] | None


def compute_score_sources(
    context: Context, category: str, inspector: Inspector
) -> list[ScoreSource]:
    """Every source of evidence that has images. Test images are never among them."""
    dataset, thresholds = GateDataset(context.home, category), inspector.card.thresholds
    scale = thresholds.reject / thresholds.automatic
    synthetic = generate_synthetic_defects(dataset.list_base_images(), _SYNTHETIC_COUNT, inspector)
    samples = [
        *dataset.list_holdout(),
        *dataset.iterate_validation(skip_missing=True),
        *dataset.list_marked("good"),
        *dataset.list_marked("defective"),
        *(replace(sample, group="painted defects") for sample in synthetic),
    ]
    scores = [score * scale for score in inspector.compute_held_out_scores()]
    label = "Good training images, cross-validated"
    sources = [ScoreSource("cross-validated good", label, False, False, scores, len(scores), 0)]
    for group in _SOURCE_LABELS:
        if members := [sample for sample in samples if sample.group == group]:
            sources.append(_score_source(group, members, inspector, scale))
    return sources


def get_tuning_state(context: Context, category: str) -> TuningState:
    version = context.registry.get_version(category)
    inspector = context.load_inspector(version)
    thresholds, decision = inspector.card.thresholds, inspector.card.recipe.decision
    automatic = compute_automatic_thresholds(inspector, decision)
    max_reject_rate, max_review_rate = [
        (limit.max_count + 1) / (limit.image_count + 1) for limit in get_rate_limits(inspector)
    ] or (1.0, 1.0)
    return TuningState(
        version,
        inspector,
        context.registry.fetch_model_directory(version),
        thresholds.reject / thresholds.automatic,
        thresholds.review / thresholds.automatic,
        1.0,
        automatic.review / automatic.reject,
        max_reject_rate,
        max_review_rate,
        read_last_decision(context.home, category),
    )


def tune_champion(
    context: Context,
    category: str,
    changes: Mapping[str, Any],
    who: str,
    *,
    expected_version: int | None = None,
    accept_rates: bool = False,
) -> PromotionResult:
    """Registers the champion with `changes` to its decision settings, and runs the gate on that.

    `accept_rates` raises the configured rates to those that the chosen thresholds give.
    """
    registry = context.registry
    with lock_aliases(context.home, category) as check_lock:
        champion = registry.get_version(category)
        if expected_version not in (None, champion.number):
            raise UsageError(
                f"The champion of {category} is now version {champion.number}, not "
                f"{expected_version}. Reload the page, and tune that version."
            )
        inspector = context.load_inspector(champion)
        current = inspector.card.recipe.decision
        current = replace(current, roi=current.roi and context.home.resolve_moved_uri(current.roi))
        decision = from_dict(DecisionSettings, asdict(current) | dict(changes))
        tuned = inspector.with_decision_settings(decision)
        if accept_rates:
            tuned = _raise_configured_rates(tuned)
        version = (
            champion if decision == current else _register_tuned(context, champion, tuned, current)
        )
        return decide_promotion(context, version, check_lock, who)


def _score_source(
    group: Group, samples: Sequence[GateSample], inspector: Inspector, scale: float
) -> ScoreSource:
    training_digests = TrainingDigests(inspector)
    images = [sample.image for sample in samples if sample not in training_digests]
    inspections = inspector.inspect_many(images[:_MAX_SCORES])
    return ScoreSource(
        group,
        _SOURCE_LABELS[group],
        is_defective(group),
        group == "painted defects",
        [inspection.score * scale for inspection in inspections if inspection.score is not None],
        len(samples),
        len(samples) - len(images),
    )


def _raise_configured_rates(inspector: Inspector) -> Inspector:
    """The same thresholds, with configured rates that allow them."""
    limits = get_rate_limits(inspector)
    if all(limit.count <= limit.max_count for limit in limits):
        return inspector
    reject_rate, review_rate = (
        min(MAX_RATE, max(limit.rate, limit.stated_rate)) for limit in limits
    )
    decision, thresholds = inspector.card.recipe.decision, inspector.card.thresholds
    decision = replace(decision, reject_rate=reject_rate, review_rate=review_rate)
    # The thresholds' unit is the automatic threshold, which depends on reject_rate.
    unit = inspector.with_decision_settings(decision).card.thresholds.automatic
    return inspector.with_decision_settings(
        replace(
            decision,
            reject_threshold=thresholds.reject / unit,
            review_threshold=thresholds.review / unit,
        )
    )


def _register_tuned(
    context: Context, champion: Version, tuned: Inspector, previous: DecisionSettings
) -> Version:
    registry, category, decision = context.registry, champion.category, tuned.card.recipe.decision
    fingerprint = compute_fingerprint(get_network_key(champion.fingerprint), decision)
    for version in registry.list_versions(category):
        if version.fingerprint == fingerprint:
            return version
    source = registry.fetch_model_directory(champion)
    directory = context.home.get_model_directory(category, fingerprint)
    changes = {
        name: value for name, value in asdict(decision).items() if value != getattr(previous, name)
    }
    tuning = Tuning.read_from(source)
    replace(tuning, tuned=tuning.tuned | changes).write_to(directory)
    with suppress(FileNotFoundError):
        data = filesystem.read_bytes(f"{source}/{references.FILENAME}")
        filesystem.write_bytes(f"{directory}/{references.FILENAME}", data)
    tuned.save(directory)
    return tracking.register_model(registry, category, fingerprint)
