"""Evaluates a model on the holdout and the test images, and writes `report/` beside it."""

import heapq
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field

from faultline import filesystem
from faultline.evaluation.evaluate import evaluate_inspections
from faultline.images.decode import to_jpeg
from faultline.inspection.calibration import find_outliers
from faultline.inspection.inspector import Inspector
from faultline.inspection.overlay import render_overlay
from faultline.inspection.result import Inspection
from faultline.reporting.signoff import build_section, write_signoff
from faultline.workflows.training.plan import TrainingPlan
from faultline.workflows.training.selection import PlannedImage

_DEFECTIVE_OVERLAY_COUNT = 6
_GOOD_OVERLAY_COUNT = 3
_MAX_SET_ASIDE_OVERLAYS = 20
_OVERLAY_SIDE = 640  # pixels


@dataclass(frozen=True)
class TrainingReport:
    """Stored as report/report.json, which is written last."""

    metrics: dict[str, float | None] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    seconds: float = 0.0
    evaluation_key: str = ""  # see TrainingPlan.evaluation_key
    holdout_suspects: list[str] = field(
        default_factory=list
    )  # digests of those that look defective


def read_report(model_directory: str) -> TrainingReport | None:
    """None if it is missing or corrupt."""
    try:
        return TrainingReport(**filesystem.read_json(f"{model_directory}/report/report.json"))
    except (ValueError, TypeError):
        return None


def write_report(
    model_directory: str,
    plan: TrainingPlan,
    inspector: Inspector,
    inspect: Callable[[PlannedImage], Inspection],
    start_time: float,
) -> TrainingReport:
    """`start_time` is the job's, from `time.perf_counter`."""
    from faultline.evaluation.plots import plot_score_histogram

    directory, card = f"{model_directory}/report", inspector.card
    filesystem.remove_file(f"{directory}/report.json")
    filesystem.remove_tree(directory)
    calibration_scores = inspector.compute_held_out_scores()
    inspected = [(image, inspect(image)) for image in plan.held_out]
    suspects = _find_holdout_outliers(inspected, calibration_scores, plan.recipe.training.set_aside)
    holdout = evaluate_inspections(
        ((image.sample, inspection) for image, inspection in inspected if image not in suspects),
        pixels=False,
    )
    trained_digests = {*card.trained_on, *card.trained_on_defects}
    evaluation = evaluate_inspections(
        ((image.sample, inspect(image)) for image in plan.test_images),
        trained_uris={image.uri for image in plan.test_images if image.digest in trained_digests},
    )

    histogram = plot_score_histogram(calibration_scores, evaluation, card.thresholds.review_score)
    filesystem.write_bytes(f"{directory}/scores.png", histogram)
    _write_overlays(f"{directory}/overlays", plan, inspector, inspect, suspects)
    images = {image.uri: image for image in (*plan.test_images, *plan.held_out)}
    section = build_section(
        plan.category,
        inspector,
        evaluation,
        lambda sample: inspect(images[sample.file.uri]),
        holdout=holdout,
    )
    write_signoff(directory, [section])
    report = TrainingReport(
        evaluation.metrics | {"holdout_false_reject_rate": holdout.metrics["false_reject_rate"]},
        evaluation.problems,
        time.perf_counter() - start_time,
        plan.evaluation_key,
        [image.digest for image in suspects],
    )
    filesystem.write_json(f"{directory}/report.json", asdict(report))
    return report


def _find_holdout_outliers(
    inspected: Sequence[tuple[PlannedImage, Inspection]],
    calibration_scores: Sequence[float],
    max_fraction: float,
) -> list[PlannedImage]:
    """Applies the test that sets training images aside to the holdout.

    If most of the holdout scores high, the model is at fault, and the gate must see that.
    """
    scores = [inspection.score or 0.0 for _, inspection in inspected]
    indices = find_outliers([*scores, *calibration_scores], max_fraction)
    outliers = [inspected[index][0] for index in indices if index < len(scores)]
    return outliers if 2 * len(outliers) <= len(scores) else []


def _write_overlays(
    directory: str,
    plan: TrainingPlan,
    inspector: Inspector,
    inspect: Callable[[PlannedImage], Inspection],
    holdout_suspects: Sequence[PlannedImage],
) -> None:
    def sample_images(images: Iterable[PlannedImage], count: int) -> list[PlannedImage]:
        return heapq.nsmallest(count, images, key=lambda image: image.digest)

    train_images = {image.uri: image for image in plan.train_images}
    set_aside = [train_images[uri] for uri in inspector.card.set_aside if uri in train_images]
    set_aside += holdout_suspects
    good = [image for image in plan.test_images if not image.sample.defective]
    good = good or [i for i in plan.held_out or plan.train_images if i not in set_aside]
    defective = [image for image in plan.test_images if image.sample.defective]
    groups = {
        "defective": sample_images(defective, _DEFECTIVE_OVERLAY_COUNT),
        "good": sample_images(good, _GOOD_OVERLAY_COUNT),
        "set-aside": set_aside[:_MAX_SET_ASIDE_OVERLAYS],
    }
    for group, images in groups.items():
        for number, image in enumerate(images, 1):
            inspection = inspect(image)
            if inspection.score is not None:
                overlay = render_overlay(inspector, image.uri, inspection, _OVERLAY_SIDE)
                uri = f"{directory}/{group}-{number}-{inspection.verdict}.jpg"
                filesystem.write_bytes(uri, to_jpeg(overlay), durable=False)
