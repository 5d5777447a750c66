"""One category's job, on a Ray Train worker or in this process: fit, save and evaluate."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from faultline import filesystem
from faultline.images.decode import decode_image, fit_within
from faultline.inspection import references
from faultline.inspection.inspector import Inspector, load
from faultline.inspection.training import LabelledDefect, train_inspector
from faultline.models.runtime import Runtime
from faultline.storage.feature_cache import CacheEntry
from faultline.storage.home import Home
from faultline.storage.tuning import Tuning
from faultline.workflows.training.feature_extraction import FeatureReader
from faultline.workflows.training.plan import TrainingPlan
from faultline.workflows.training.report import TrainingReport, write_report
from faultline.workflows.training.selection import PlannedImage

_REFERENCE_SIDE = 448  # pixels


@dataclass(frozen=True)
class TrainingJob:
    plan: TrainingPlan
    tuning: Tuning = field(default_factory=Tuning)
    # A stored model with the plan's network, which makes a fit unnecessary.
    base_model_uri: str | None = None
    # The stored report, if the model exists and the report is current. Then nothing has to run.
    report: TrainingReport | None = None
    cache_entries: Mapping[str, CacheEntry] = field(default_factory=dict)  # by digest

    @property
    def images(self) -> tuple[PlannedImage, ...]:
        """Those whose features the job reads."""
        plan = self.plan
        trained = () if self.base_model_uri else (*plan.train_images, *plan.defects)
        return () if self.report else (*trained, *plan.held_out, *plan.test_images)

    def open_features(self, home: Home, runtime: Runtime) -> FeatureReader:
        return FeatureReader(home, self.plan.encoding, self.cache_entries, runtime)


def fit_plan(
    plan: TrainingPlan, features: FeatureReader, runtime: Runtime, checkpoint_uri: str | None = None
) -> Inspector:
    images = [features.load_image(image) for image in plan.train_images]
    defects = [
        LabelledDefect(features.load_image(image), image.sample.defect_type, image.read_mask)
        for image in plan.defects
    ]
    return train_inspector(images, plan.recipe, plan.encoding, runtime, checkpoint_uri, defects)


def run_job(home: Home, job: TrainingJob, runtime: Runtime) -> TrainingReport:
    """Completes the plan's model directory."""
    start_time, plan, features = time.perf_counter(), job.plan, job.open_features(home, runtime)
    directory = home.get_model_directory(plan.category, plan.fingerprint)
    if job.base_model_uri:
        inspector = load(
            job.base_model_uri, weights=plan.encoding.backbone.weights, runtime=runtime
        )
    else:
        inspector = fit_plan(plan, features, runtime, f"{directory}/checkpoints")
    if job.base_model_uri != directory:
        if job.base_model_uri:
            inspector = inspector.with_decision_settings(plan.recipe.decision)
        job.tuning.write_to(directory)
        inspector.save(directory)
    if not filesystem.stat_file(references_uri := f"{directory}/{references.FILENAME}"):
        filesystem.write_bytes(references_uri, _pack_references(plan, inspector))
    inspect = partial(features.inspect_image, inspector)
    report = write_report(directory, plan, inspector, inspect, start_time)
    filesystem.remove_tree(f"{directory}/checkpoints")
    return report


def _pack_references(plan: TrainingPlan, inspector: Inspector) -> bytes:
    good = [image for image in plan.train_images if image.uri not in inspector.card.set_aside]
    return references.pack_references(
        decode_image(
            image.uri,
            fit_within((image.metadata.width, image.metadata.height), _REFERENCE_SIDE),
            plan.encoding.scale,
        ).pixels
        for image in good[: references.MAX_REFERENCES]
    )
