"""`faultline evaluate`: measures registered models on the test images of a data set."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from faultline import filesystem
from faultline.config import flatten_settings
from faultline.datasets.layouts import find_categories
from faultline.datasets.samples import CategoryDataset, Sample
from faultline.errors import FaultlineError, ImageError, UsageError
from faultline.evaluation.evaluate import Evaluation, evaluate_inspections
from faultline.hashing import compute_sha256
from faultline.images.decode import read_image
from faultline.inspection.card import ModelCard
from faultline.inspection.inspector import Inspector
from faultline.inspection.result import Inspection
from faultline.prefetch import prefetch_map
from faultline.recipe import Recipe
from faultline.registry.versions import CHAMPION, Version
from faultline.reporting.signoff import Section, build_section, write_signoff
from faultline.storage.tuning import Tuning
from faultline.workflows.context import Context, show_progress

log = logging.getLogger(__name__)

_ROI_KEY = "decision.roi"


@dataclass
class EvaluationSummary:
    evaluations: dict[str, Evaluation] = field(default_factory=dict)  # by category
    errors: dict[str, FaultlineError] = field(default_factory=dict)
    report_uri: str | None = None


def evaluate_categories(
    context: Context,
    data: str,
    category_names: Sequence[str] = (),
    number: int | None = None,
    output_directory: str | None = None,
) -> EvaluationSummary:
    """Inspects each image from its bytes, with version `number` or the champion.

    With `output_directory`, also writes the sign-off report there.
    """
    summary = EvaluationSummary()
    sections: list[Section] = []
    for dataset in find_categories(data, category_names, context.config.data.labels):
        name = dataset.name
        try:
            version = context.registry.get_version(name, CHAMPION if number is None else number)
            inspector, overrides = _load_inspector(context, name, version)
            summary.evaluations[name] = evaluation = evaluate_dataset(inspector, dataset)
        except UsageError:
            raise
        except FaultlineError as error:
            summary.errors[name] = error
            continue
        if output_directory:
            section = build_section(
                name,
                inspector,
                evaluation,
                partial(_inspect_sample, inspector),
                version=version.number,
                overrides=overrides,
            )
            log.info("%s: %s", name, section.conclusion)
            sections.append(section)
    if output_directory and sections:
        summary.report_uri = write_signoff(output_directory, sections)
    return summary


def _load_inspector(
    context: Context, category: str, version: Version
) -> tuple[Inspector, list[str]]:
    """Applies the decision settings that --set or --config name, and describes the changes."""
    inspector, config = context.load_inspector(version), context.config
    recipe = config.get_recipe(category)
    stored, configured = _to_json_values(inspector.card.recipe), _to_json_values(recipe)
    file_keys, command_line_keys = config.list_named_keys(category)
    for key in sorted(command_line_keys - {"backbone.weights", "backbone.sha256"}):
        if not key.startswith("decision.") and configured[key] != stored[key]:
            raise UsageError(
                f"{key} is {json.dumps(stored[key])} in version {version.number} of {category}, "
                "and only `train` can change it: `evaluate` applies only decision settings."
            )

    tuning = Tuning.read_from(context.registry.fetch_model_directory(version))
    tuned_keys = {f"decision.{name}" for name in tuning.drop_overridden(recipe.decision).tuned}
    named_keys = ((file_keys or set()) - tuned_keys) | command_line_keys
    values = {key: value for key, value in stored.items() if key.startswith("decision.")}
    changes = {k: configured[k] for k in values if k in named_keys and configured[k] != values[k]}
    if values[_ROI_KEY]:
        values[_ROI_KEY] = context.home.resolve_moved_uri(values[_ROI_KEY])
        if changes.get(_ROI_KEY) and _compute_digest(changes[_ROI_KEY]) == _compute_digest(
            values[_ROI_KEY]
        ):
            del changes[_ROI_KEY]  # training stores a copy of the mask
    if not changes:
        return inspector, []
    overrides = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in changes.items()]
    log.info("%s: evaluated with %s.", category, ", ".join(overrides))
    decision = config.get_recipe(category, values | changes).decision
    return inspector.with_decision_settings(decision), overrides


def evaluate_dataset(inspector: Inspector, dataset: CategoryDataset) -> Evaluation:
    """Inspects the test images. Those that the model was trained on count in no metric."""
    samples = _select_samples(inspector.card, dataset)
    defects = [sample for sample in samples if sample.defective]
    if any(sample.mask for sample in defects):
        for sample in (sample for sample in defects if not sample.mask):
            log.warning("%s has no mask, so it is left out of the pixel metrics.", sample.file.uri)
    trained_uris = set(_iterate_trained_uris(inspector.card, samples))

    def inspect_samples() -> Iterator[tuple[Sample, Inspection]]:
        inspections = inspector.inspect_many(sample.file.uri for sample in samples)
        with show_progress(dataset.name, len(samples)) as advance:
            for pair in zip(samples, inspections, strict=True):
                advance(1)
                yield pair

    return evaluate_inspections(inspect_samples(), trained_uris=trained_uris)


def _select_samples(card: ModelCard, dataset: CategoryDataset) -> list[Sample]:
    """Returns the test images. In a new set with only good/ and bad/, the good ones count too."""
    samples = [sample for sample in dataset.samples if sample.split == "test"]
    if all(sample.defective for sample in samples):
        good = [s for s in dataset.samples if s.split == "train" and not s.defective]
        if not any(_iterate_trained_uris(card, good)):
            return [*samples, *good]
    return samples


def _iterate_trained_uris(card: ModelCard, samples: Sequence[Sample]) -> Iterator[str]:
    trained_digests = {*card.trained_on, *card.trained_on_defects}
    uris = [sample.file.uri for sample in samples]
    digests = prefetch_map(_compute_digest, uris)
    return (uri for uri, digest in zip(uris, digests, strict=True) if digest in trained_digests)


def _compute_digest(uri: str) -> str | None:
    try:
        return compute_sha256(read_image(filesystem.normalize_uri(uri)))
    except ImageError:
        return None


def _inspect_sample(inspector: Inspector, sample: Sample) -> Inspection:
    return inspector.inspect(sample.file.uri)


def _to_json_values(recipe: Recipe) -> dict[str, Any]:
    return flatten_settings(json.loads(json.dumps(asdict(recipe))))
