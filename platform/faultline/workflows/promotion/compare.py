"""`faultline compare` and `faultline models`: how versions differ. Neither changes the registry."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from faultline import filesystem
from faultline.datasets.layouts import find_categories
from faultline.errors import FaultlineError, ModelError
from faultline.evaluation.evaluate import Evaluation
from faultline.evaluation.gate import GateResult, Rates, VerdictPair, compute_rates, list_flips
from faultline.inspection.serialization import read_card
from faultline.registry.changes import Changes, diff_cards
from faultline.registry.tracking import read_metrics
from faultline.registry.versions import Registry, Version
from faultline.workflows.context import Context
from faultline.workflows.evaluate import evaluate_dataset
from faultline.workflows.promotion.gate_run import run_gate

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class VersionSummary:
    version: Version
    images: int | None = None  # None if the model's files are missing or damaged
    reject_rate: float | None = None  # the one that its thresholds support
    metrics: Metrics = field(default_factory=dict)  # on the test images, at training
    changes: Changes | None = None  # from the version before it


@dataclass(frozen=True)
class TestComparison:
    metrics: list[Metrics]  # in the order of the versions
    rates: list[Rates]
    flips: list[VerdictPair]
    problems: list[str]  # the images left out


@dataclass(frozen=True)
class Comparison:
    """The first version takes the champion's role, and the second the challenger's."""

    category: str
    versions: tuple[int, int]
    changes: Changes
    metrics: list[Metrics]  # at training
    judgement: GateResult
    test: TestComparison | None


def summarize_versions(registry: Registry, category: str) -> Iterator[VersionSummary]:
    previous_card = None
    for version in registry.require_versions(category):
        try:
            card = read_card(directory := registry.fetch_model_directory(version))
        except ModelError:
            yield VersionSummary(version)
            continue
        changes = diff_cards(previous_card, card) if previous_card else None
        image_count, reject_rate = len(card.trained_on), card.thresholds.reject_rate
        yield VersionSummary(version, image_count, reject_rate, read_metrics(directory), changes)
        previous_card = card


def compare_versions(
    context: Context, category: str, numbers: tuple[int, int], data: str | None = None
) -> Comparison:
    """With `data`, also inspects that data set's test images with both versions."""
    versions = [context.registry.get_version(category, number) for number in numbers]
    first, second = map(context.load_inspector, versions)
    test = None
    if data:
        (dataset,) = find_categories(data, [category], context.config.data.labels)
        test = _compare_evaluations(*(evaluate_dataset(m, dataset) for m in (first, second)))
        if not test.rates:
            raise FaultlineError(
                f"{filesystem.redact_credentials(data)} has no test images of {category}."
            )
    return Comparison(
        category,
        numbers,
        diff_cards(first.card, second.card),
        [read_metrics(context.registry.fetch_model_directory(version)) for version in versions],
        run_gate(context, category, second, first),
        test,
    )


def _compare_evaluations(first: Evaluation, second: Evaluation) -> TestComparison:
    second_images = {image.sample.file.uri: image for image in second.images}
    pairs = [
        VerdictPair(
            "test defects" if old.sample.defective else "test good",
            old.sample.file.uri,
            new.verdict,
            old.verdict,
            challenger_trained_on=new.is_trained_on,
            champion_trained_on=old.is_trained_on,
        )
        for old in first.images
        if (new := second_images.get(old.sample.file.uri))
    ]
    problems = sorted({*first.problems, *second.problems})
    metrics = [first.metrics, second.metrics]
    return TestComparison(metrics, compute_rates(pairs), list_flips(pairs), problems)
