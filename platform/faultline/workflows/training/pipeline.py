"""`faultline train`: scans, plans, encodes, fits and registers every category of a data set."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain

from faultline import filesystem
from faultline.config import Config
from faultline.errors import FaultlineError, ModelError, UsageError
from faultline.images.metadata import ImageMetadata
from faultline.inspection.serialization import read_model
from faultline.locks import acquire_lock
from faultline.models.backbone import resolve_backbone
from faultline.registry import tracking
from faultline.storage.holdout import list_holdout
from faultline.workflows.context import Context
from faultline.workflows.training import stages
from faultline.workflows.training.plan import TrainingPlan, get_network_key, make_plan
from faultline.workflows.training.registration import CategoryResult, register_category
from faultline.workflows.training.registry_state import RegistryState, read_registry_state
from faultline.workflows.training.report import read_report
from faultline.workflows.training.selection import HoldoutRequest, select_images
from faultline.workflows.training.worker import TrainingJob, run_job

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainSummary:
    categories: list[CategoryResult]
    encoded: int

    @property
    def failed(self) -> bool:
        return any(result.error or result.refused for result in self.categories)


def train_categories(
    context: Context,
    data: str | None = None,
    category_names: Sequence[str] = (),
    promote: bool = False,
) -> TrainSummary:
    """A category's first version always goes to the gate; with `promote`, later ones do too."""
    source = filesystem.normalize_uri(data or _get_default_source(context))
    datasets = stages.find_datasets(context, source, category_names)
    registry = context.registry
    params = _make_run_params(context.config, source, [dataset.name for dataset in datasets])
    results: dict[str, CategoryResult] = {}
    with (
        acquire_lock(context.home.get_lock_uri("train")) as check_lock,
        tracking.start_run(registry, "train", params) as run_id,
    ):
        categories = {}
        for dataset in datasets:
            try:
                state = read_registry_state(registry, dataset.name)
                categories[dataset.name] = stages.read_inputs(context, dataset, state)
            except FaultlineError as error:
                results[dataset.name] = CategoryResult(dataset.name, error=str(error))
        _require_backbones(context.config, categories)
        prepared = stages.prepare_jobs(context, categories, partial(_make_job, context))
        for name, planning_error in prepared.errors.items():
            results[name] = CategoryResult(name, error=str(planning_error))

        current = [(name, job.report) for name, job in prepared.jobs.items() if job.report]
        pending = {name: job for name, job in prepared.jobs.items() if not job.report}
        for name, report in chain(
            current, stages.run_jobs(context, "Training", run_job, pending, source)
        ):
            job = prepared.jobs[name]
            try:
                if isinstance(report, FaultlineError):
                    raise report
                check_lock()
                results[name] = register_category(
                    context, categories[name], job, report, run_id, promote
                )
            except (FaultlineError, OSError) as error:
                findings = list(job.plan.findings)
                results[name] = CategoryResult(name, error=str(error), findings=findings)
        summary = TrainSummary(
            [replace(results[d.name], directories=d.directories) for d in datasets],
            prepared.encoded_count,
        )
        _log_summary(context, run_id, summary)
    return summary


def _get_default_source(context: Context) -> str:
    source = context.config.data.source
    if source is None:
        raise UsageError("Name the images to learn from: faultline train DATA, or set data.source.")
    if source != "demo":
        return source
    from faultline.datasets.synthetic import generate_demo_dataset

    log.warning("No data was named, so this trains the demo plant. Its images are synthetic.")
    generate_demo_dataset(demo_directory := f"{context.home.uri}/demo/plant")
    return demo_directory


def _make_run_params(config: Config, source: str, category_names: list[str]) -> dict[str, object]:
    """Only the sections that affect training. notify.webhook, for one, is a secret."""
    values = asdict(config)
    return asdict(config.get_recipe()) | {
        **{section: values[section] for section in ("runtime", "cluster", "gate")},
        "data": values["data"] | {"labels": json.dumps(config.data.labels)},
        "source": source,
        "categories": ", ".join(category_names),
        "category_settings": json.dumps(config.categories, ensure_ascii=False),
    }


def _require_backbones(config: Config, categories: Mapping[str, stages.CategoryInputs]) -> None:
    """Stops the run before it reads an image if a backbone that the config names is unavailable."""
    for backbone in {
        backbone
        for name, inputs in categories.items()
        if (backbone := config.get_recipe(name).backbone) == inputs.settings.recipe.backbone
    }:
        resolve_backbone(backbone)


def _make_job(
    context: Context, inputs: stages.CategoryInputs, metadata: Mapping[str, ImageMetadata]
) -> TrainingJob:
    name, recipe, card = inputs.dataset.name, inputs.settings.recipe, inputs.state.champion_card
    holdout = HoldoutRequest(
        context.config.data.holdout,
        list_holdout(context.home, name, with_suspects=True).keys(),
        set(card.trained_on if card else ()),
    )
    selection = select_images(
        inputs.dataset, metadata, inputs.marks, recipe.max_training_images, holdout
    )
    plan = make_plan(name, recipe, selection)
    base_model_uri, report = _find_base_model(context, plan, inputs.state), None
    if base_model_uri == context.home.get_model_directory(name, plan.fingerprint):
        report = read_report(base_model_uri)
    if report and report.evaluation_key != plan.evaluation_key:
        report = None
    return TrainingJob(plan, inputs.settings.tuning, base_model_uri, report)


def _find_base_model(context: Context, plan: TrainingPlan, state: RegistryState) -> str | None:
    """The directory of an intact model with the plan's network, preferably the plan's own.

    That one may be unregistered, if a run was killed after its fit.
    """
    with suppress(ModelError):
        read_model(directory := context.home.get_model_directory(plan.category, plan.fingerprint))
        return directory
    for version in sorted(state.versions, key=lambda v: v.fingerprint != plan.fingerprint):
        if get_network_key(version.fingerprint) == get_network_key(plan.fingerprint):
            with suppress(ModelError):
                read_model(directory := context.registry.fetch_model_directory(version))
                return directory
    return None


def _log_summary(context: Context, run_id: str, summary: TrainSummary) -> None:
    errors = {result.category: result.error for result in summary.categories if result.error}
    for category, message in errors.items():
        tracking.record_failure(context.registry, category, message, run_id)
    metrics = {"encoded_images": summary.encoded, "failed_categories": len(errors)}
    try:
        tracking.log_metrics(context.registry, run_id, metrics)
    except FaultlineError as error:  # the categories' results are still printed
        log.warning("%s", error)
