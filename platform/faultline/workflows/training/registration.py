"""Registers a category's trained model, submits it to the gate and describes the result."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from faultline.datasets.samples import DirectoryReading
from faultline.datasets.validation import Finding, make_findings
from faultline.errors import ModelError
from faultline.inspection.card import ModelCard
from faultline.inspection.serialization import read_card
from faultline.registry import tracking
from faultline.registry.versions import Version
from faultline.storage.holdout import save_holdout
from faultline.storage.settings_history import record_settings
from faultline.workflows.context import Context
from faultline.workflows.promotion.gate_dataset import GateDataset
from faultline.workflows.promotion.promote import PromotionResult, submit_version
from faultline.workflows.training.plan import TrainingPlan
from faultline.workflows.training.report import TrainingReport
from faultline.workflows.training.stages import CategoryInputs
from faultline.workflows.training.worker import TrainingJob

# False rejects score a little above 1.0, the reject threshold.
_MIN_QUESTIONED_MARK_SCORE = 3.0


@dataclass(frozen=True)
class CategoryResult:
    category: str
    status: Literal["trained", "unchanged", "failed"] = "failed"
    error: str | None = None
    version: int | None = None
    alias: str | None = None
    refused: list[str] = field(default_factory=list)  # the gate's reasons
    images: int = 0  # good images trained on
    defects: int = 0  # labelled defects trained on
    promise: str = ""
    reject_rate: float | None = None  # the false-reject rate that calibration supports
    metrics: dict[str, float | None] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    folder: str | None = None  # the model directory
    signoff: str | None = None  # the sign-off page
    promotion: PromotionResult | None = None  # None if the gate did not run
    directories: list[DirectoryReading] = field(default_factory=list)


def register_category(
    context: Context,
    inputs: CategoryInputs,
    job: TrainingJob,
    report: TrainingReport,
    parent_run_id: str,
    promote: bool,
) -> CategoryResult:
    """The model of `job` must be complete in the home."""
    plan = job.plan
    directory = context.home.get_model_directory(plan.category, plan.fingerprint)
    card = read_card(directory)
    existing_version = inputs.state.find_version(plan.fingerprint)
    version = _register_version(context, job, report, existing_version, parent_run_id)
    record_settings(context.home, plan.category, plan.fingerprint, inputs.settings.chosen)
    _save_gate_images(context, plan, card, report)
    findings = [
        *plan.findings,
        *inputs.settings.findings,
        *_question_good_marks(context, inputs, plan),
        *_list_model_findings(directory, plan, card, report),
    ]
    submission = submit_version(context, version, promote)
    return CategoryResult(
        plan.category,
        "unchanged" if existing_version and job.base_model_uri == directory else "trained",
        version=submission.version,
        alias=submission.alias,
        refused=submission.problems,
        images=len(card.trained_on),
        defects=len(card.trained_on_defects),
        promise=card.promise,
        reject_rate=card.thresholds.reject_rate,
        metrics=report.metrics,
        findings=findings,
        folder=directory,
        signoff=f"{directory}/report/report.html",
        promotion=submission.promotion,
    )


def _register_version(
    context: Context,
    job: TrainingJob,
    report: TrainingReport,
    existing_version: Version | None,
    parent_run_id: str,
) -> Version:
    registry, plan = context.registry, job.plan
    if not existing_version:
        return tracking.register_model(registry, plan.category, plan.fingerprint, parent_run_id)
    tracking.restore_artifacts(registry, existing_version, force=not job.report)
    if not job.report:
        tracking.log_metrics(registry, existing_version.run, report.metrics)
    return existing_version


def _save_gate_images(
    context: Context, plan: TrainingPlan, card: ModelCard, report: TrainingReport
) -> None:
    """No image that looks defective is given to the gate as a good one."""
    source_uris = {image.digest: image.uri for image in plan.held_out}
    save_holdout(context.home, plan.category, source_uris, set(report.holdout_suspects))
    good = tuple(image for image in plan.train_images if image.uri not in card.set_aside)
    gate_dataset = GateDataset(context.home, plan.category)
    gate_dataset.save_validation_manifest(replace(plan, train_images=good))


def _question_good_marks(
    context: Context, inputs: CategoryInputs, plan: TrainingPlan
) -> list[Finding]:
    """Names the new good marks that the champion scores far above its reject threshold."""
    champion, card = inputs.state.champion, inputs.state.champion_card
    if not champion or not card:
        return []
    trained_digests = set(card.trained_on)
    images = [
        i for i in plan.train_images if i.sample.is_marked_good and i.digest not in trained_digests
    ]
    descriptions = []
    with suppress(ModelError):  # a corrupt champion is the gate's to report
        uris = [image.uri for image in images]
        inspections = context.load_inspector(champion).inspect_many(uris) if uris else ()
        for image, inspection in zip(images, inspections, strict=True):
            mark = inputs.marks.get(image.digest)
            if mark and (inspection.score or 0) >= _MIN_QUESTIONED_MARK_SCORE:
                descriptions.append(
                    f"{mark.uri or image.uri}: score {inspection.score:.1f}, marked by {mark.who}"
                )
    message = (
        "Marked good, but far above the reject threshold of 1.0. If one is defective, correct its "
        "mark and run `faultline train --promote` again:"
    )
    return make_findings("questioned mark", message, descriptions)


def _list_model_findings(
    directory: str, plan: TrainingPlan, card: ModelCard, report: TrainingReport
) -> list[Finding]:
    suspect_uris = [i.uri for i in plan.held_out if i.digest in report.holdout_suspects]
    findings = [
        *make_findings(
            "suspect", "Set aside from the holdout, since they look defective:", suspect_uris
        ),
        *card.list_findings(),
        *make_findings("unreadable", "Left out of the metrics:", report.problems),
    ]
    if suspect_uris or card.set_aside:
        message = f"Overlays of the images set aside are in {directory}/report/overlays."
        findings.append(Finding("overlays", message))
    return findings
