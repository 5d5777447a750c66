"""Runs two models on a category's gate dataset, and evaluates the gate. Changes nothing."""

from collections.abc import Iterator

from faultline import filesystem
from faultline.config import GateSettings
from faultline.errors import FaultlineError
from faultline.evaluation.gate import GateResult, evaluate_gate
from faultline.evaluation.gate_samples import (
    LARGE_DEFECT_COUNT,
    GateSample,
    compare_verdicts,
    generate_synthetic_defects,
)
from faultline.evaluation.rate_limits import get_rate_limits
from faultline.inspection.inspector import Inspector
from faultline.registry.versions import Version
from faultline.workflows.context import Context
from faultline.workflows.promotion.gate_dataset import GateDataset

_MAX_MARKED_GOOD = 100  # the newest; every marked defect is inspected


def run_gate(
    context: Context, category: str, challenger: Inspector, champion: Inspector | None
) -> GateResult:
    dataset, settings = GateDataset(context.home, category), context.config.gate
    samples = _iterate_samples(dataset, settings, challenger, champion is not None)
    pairs = compare_verdicts(samples, challenger, champion)
    if not any(pair.group == "gross defects" for pair in pairs):
        raise FaultlineError(
            f"{filesystem.redact_credentials(context.home.uri)} holds no acceptance images for "
            f"{category}. Run `faultline train` with this home."
        )
    limits = get_rate_limits(challenger)
    return evaluate_gate(pairs, settings.significance, settings.tolerance, limits)


def list_marked_escapes(context: Context, version: Version) -> list[str]:
    """The names of the images marked defective that `version` passes."""
    if not (samples := GateDataset(context.home, version.category).list_marked("defective")):
        return []
    inspections = context.load_inspector(version).inspect_many(s.image for s in samples)
    return [s.name for s, i in zip(samples, inspections, strict=True) if i.verdict == "pass"]


def _iterate_samples(
    dataset: GateDataset, settings: GateSettings, challenger: Inspector, has_champion: bool
) -> Iterator[GateSample]:
    """Without a champion, only the samples that the absolute checks use."""
    synthetic_count = settings.synthetic if has_champion else LARGE_DEFECT_COUNT
    yield from generate_synthetic_defects(dataset.list_base_images(), synthetic_count, challenger)
    yield from dataset.list_marked("defective")
    yield from (holdout := dataset.list_holdout())
    for sample in dataset.iterate_validation():
        if has_champion or sample.group == "validation good":
            yield sample
    if has_champion:
        yield from dataset.list_marked("good")[:_MAX_MARKED_GOOD]
        if not holdout:
            yield from dataset.list_training_copies()
        if settings.replay:
            yield from dataset.list_replay_samples(settings.replay, settings.replay_images)
