"""An inspector's metrics on labelled images."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Literal

from faultline.datasets.masks import read_mask
from faultline.datasets.samples import Sample
from faultline.errors import ImageError
from faultline.evaluation.metrics import PixelMetrics, compute_auroc
from faultline.evaluation.rates import Rate
from faultline.inspection.result import Inspection, Verdict

METRICS = ("image_auroc", "pixel_auroc", "pro", "pixel_ap", "false_reject_rate", "escape_rate")
_MIN_MAP_SIDE = 256

Outcome = Literal["correct", "escape", "false reject", "false review", "trained on", "error"]


@dataclass(frozen=True)
class ImageResult:
    sample: Sample
    verdict: Verdict
    score: float | None
    defect_type: str | None  # as the model named it
    error: str | None
    is_trained_on: bool

    @property
    def outcome(self) -> Outcome:
        if self.score is None:
            return "error"
        if self.is_trained_on:
            return "trained on"
        if self.sample.defective:
            return "escape" if self.verdict == "pass" else "correct"
        if self.verdict == "pass":
            return "correct"
        return "false reject" if self.verdict == "reject" else "false review"


@dataclass
class Evaluation:
    metrics: dict[str, float | None] = field(default_factory=lambda: dict.fromkeys(METRICS))
    images: list[ImageResult] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def good(self) -> list[float]:
        """The scores of the good images."""
        return [image.score or 0.0 for image in self.list_evidence(defective=False)]

    @property
    def defective(self) -> list[float]:
        """The scores of the defective images."""
        return [image.score or 0.0 for image in self.list_evidence(defective=True)]

    def list_evidence(self, *, defective: bool) -> list[ImageResult]:
        """Returns the scored images with this label that the model was not trained on."""
        return [
            image
            for image in self.images
            if image.sample.defective == defective and image.outcome not in ("error", "trained on")
        ]

    def compute_rate(self, *outcomes: Outcome) -> Rate:
        """Escapes are relative to the defective images, and other outcomes to the good ones."""
        images = self.list_evidence(defective="escape" in outcomes)
        return Rate(sum(image.outcome in outcomes for image in images), len(images))


def evaluate_inspections(
    inspected: Iterable[tuple[Sample, Inspection]],
    pixels: bool = True,
    trained_uris: Container[str] = (),
) -> Evaluation:
    """Keeps each image's score, but not its map.

    An image that cannot be scored, or is in `trained_uris`, counts in no metric. With `pixels`,
    maps are compared with masks at the model's map resolution, or at 256×256 if that is finer.
    """
    evaluation, pixel_metrics = Evaluation(), PixelMetrics()
    for sample, inspection in inspected:
        uri = sample.file.uri
        image = ImageResult(
            sample,
            inspection.verdict,
            inspection.score,
            inspection.defect_type,
            inspection.error,
            uri in trained_uris,
        )
        evaluation.images.append(image)
        if image.outcome in ("error", "trained on"):
            evaluation.problems.append(f"{uri}: {image.error or 'the model was trained on it'}")
        elif pixels and inspection.get_score_map and (sample.mask or not sample.defective):
            rows, columns = inspection.get_score_map().shape
            size = (max(_MIN_MAP_SIDE, columns), max(_MIN_MAP_SIDE, rows))
            try:
                mask = read_mask(sample, inspection.size, size)
            except ImageError as error:
                evaluation.problems.append(f"the mask of {uri}: {error}")
                continue
            pixel_metrics.add_map(inspection.resize_map(size), mask)
    good, defective = evaluation.good, evaluation.defective
    values = (
        compute_auroc(good + defective, [False] * len(good) + [True] * len(defective)),
        pixel_metrics.compute_auroc(),
        pixel_metrics.compute_pro(),
        pixel_metrics.compute_average_precision(),
        evaluation.compute_rate("false reject").value,
        evaluation.compute_rate("escape").value,
    )
    evaluation.metrics = dict(zip(METRICS, values, strict=True))
    return evaluation
