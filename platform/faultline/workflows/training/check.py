"""`faultline check`: reports the problems of a training set. Nothing is registered."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from faultline import filesystem
from faultline.datasets.samples import DirectoryReading
from faultline.datasets.validation import Finding
from faultline.errors import FaultlineError
from faultline.images.decode import to_jpeg
from faultline.images.metadata import ImageMetadata
from faultline.inspection.overlay import render_overlay
from faultline.locks import acquire_lock
from faultline.models.runtime import Runtime
from faultline.storage.home import Home
from faultline.workflows.context import Context
from faultline.workflows.training import stages
from faultline.workflows.training.plan import make_plan
from faultline.workflows.training.registry_state import RegistryState
from faultline.workflows.training.selection import HoldoutRequest, select_images
from faultline.workflows.training.worker import TrainingJob, fit_plan

_MAX_OUTLIER_CANDIDATES = 10


@dataclass(frozen=True)
class OutlierCandidate:
    uri: str
    score: float  # cross-validated; 1.0 is the reject threshold
    set_aside: bool
    overlay: str


@dataclass(frozen=True)
class CheckResult:
    error: str | None = None
    images: int = 0
    findings: list[Finding] = field(default_factory=list)
    suspects: list[OutlierCandidate] = field(default_factory=list)  # the most anomalous first
    directories: list[DirectoryReading] = field(default_factory=list)


def check_dataset(
    context: Context, data: str, category_names: Sequence[str] = ()
) -> dict[str, CheckResult]:
    source = filesystem.normalize_uri(data)
    datasets = stages.find_datasets(context, source, category_names)
    results, categories = {}, {}
    with acquire_lock(context.home.get_lock_uri("train")):
        for dataset in datasets:
            try:
                categories[dataset.name] = stages.read_inputs(context, dataset, RegistryState())
            except FaultlineError as error:
                results[dataset.name] = CheckResult(str(error))
        prepared = stages.prepare_jobs(context, categories, _make_job)
        results |= {name: CheckResult(str(error)) for name, error in prepared.errors.items()}
        for name, result in stages.run_jobs(
            context, "Ranking", _rank_outliers, prepared.jobs, source
        ):
            if isinstance(result, FaultlineError):
                result = CheckResult(str(result))
            findings = (*prepared.jobs[name].plan.findings, *categories[name].settings.findings)
            results[name] = replace(result, findings=[*findings, *result.findings])
    return {d.name: replace(results[d.name], directories=d.directories) for d in datasets}


def _make_job(inputs: stages.CategoryInputs, metadata: Mapping[str, ImageMetadata]) -> TrainingJob:
    """A fit on all the good images, and on no others."""
    recipe = inputs.settings.recipe
    selection = select_images(
        inputs.dataset, metadata, inputs.marks, recipe.max_training_images, HoldoutRequest()
    )
    selection = replace(selection, defects=(), test_images=())
    return TrainingJob(make_plan(inputs.dataset.name, recipe, selection))


def _rank_outliers(home: Home, job: TrainingJob, runtime: Runtime) -> CheckResult:
    plan, features = job.plan, job.open_features(home, runtime)
    inspector = fit_plan(plan, features, runtime)
    card, images = inspector.card, {image.uri: image for image in plan.train_images}
    scores = dict(zip(card.calibrated_on, inspector.compute_held_out_scores(), strict=True))
    highest_uris = sorted(scores, key=lambda uri: -scores[uri])[:_MAX_OUTLIER_CANDIDATES]
    directory, candidates = home.get_category_directory("checks", plan.category), []
    filesystem.remove_tree(directory)
    for rank, uri in enumerate([*card.set_aside, *highest_uris], 1):
        inspection = features.inspect_image(inspector, images[uri])
        overlay_uri = f"{directory}/{rank:02}.jpg"
        filesystem.write_bytes(overlay_uri, to_jpeg(render_overlay(inspector, uri, inspection)))
        score = scores.get(uri) or inspection.score or 0.0
        candidates.append(OutlierCandidate(uri, score, uri in card.set_aside, overlay_uri))
    return CheckResult(None, len(plan.train_images), card.list_findings(), candidates)
