"""The model card: the contents of model.json."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from faultline.datasets.validation import Finding, make_findings
from faultline.errors import ImageError
from faultline.images.colour import ColourBaseline
from faultline.images.decode import Size
from faultline.images.exposure import Exposure
from faultline.inspection.calibration import Thresholds
from faultline.models.encoder import EncoderSpec
from faultline.recipe import Recipe

BAD_EXPOSURE_SCORE = 2.0  # the lowest score of a frame with an exposure warning
_ASPECT_MARGIN = 1.3
_EXPOSURE_MARGIN = 3.0


@dataclass(frozen=True)
class Quantiles:
    """Of one statistic over the training images."""

    least: float
    low: float  # 5th percentile
    middle: float
    high: float  # 95th percentile
    most: float

    @classmethod
    def from_values(cls, values: Sequence[float]) -> "Quantiles":
        return cls(*np.quantile(values, [0, 0.05, 0.5, 0.95, 1]).tolist())


@dataclass(frozen=True)
class Baseline:
    """Statistics of the training images."""

    size: Size  # a typical image's
    aspect: Quantiles
    brightness: Quantiles
    contrast: Quantiles
    sharpness: Quantiles
    novelty: Quantiles
    colour: ColourBaseline | None = None  # None in format 1

    @property
    def min_contrast(self) -> float:
        return self.contrast.least / _EXPOSURE_MARGIN

    @property
    def brightness_range(self) -> tuple[float, float]:
        return self.brightness.least / _EXPOSURE_MARGIN, self.brightness.most * _EXPOSURE_MARGIN

    @property
    def aspect_range(self) -> tuple[float, float]:
        # Frames that varied in training may vary a little further.
        margin = _ASPECT_MARGIN * (self.aspect.high / self.aspect.low) ** 0.5
        return self.aspect.least / margin, self.aspect.most * margin

    def check_aspect(self, size: Size) -> None:
        if not self.aspect_range[0] <= size[0] / size[1] <= self.aspect_range[1]:
            raise ImageError(
                f"the image is {size[0]}×{size[1]}, another shape than the "
                f"{self.size[0]}×{self.size[1]} of training: check the camera and the category"
            )

    def get_exposure_warning(self, exposure: Exposure) -> str | None:
        """Returns why the frame must be rejected regardless of its score, or None."""
        if exposure.contrast < self.min_contrast:
            return "the frame is nearly blank: check the lens and the lighting"
        if exposure.brightness < self.brightness_range[0]:
            return "the frame is far darker than any in training"
        if exposure.brightness > self.brightness_range[1]:
            return "the frame is far brighter than any in training"
        return None


@dataclass(frozen=True)
class ModelCard:
    recipe: Recipe
    encoding: EncoderSpec
    thresholds: Thresholds
    baseline: Baseline
    trained_on: tuple[str, ...]  # digests
    calibrated_on: tuple[str, ...]  # names, in the order of the stored held-out errors
    set_aside: tuple[str, ...]  # the names of "good" images that looked defective
    trained_on_defects: tuple[str, ...] = ()  # digests of the labelled defects
    defect_types: tuple[str, ...] = ()

    @property
    def promise(self) -> str:
        return self.thresholds.describe_rates(self.recipe.decision)

    def list_findings(self) -> list[Finding]:
        """Returns the problems that training found in the data set."""
        findings = make_findings("suspect", "Set aside, since they look defective:", self.set_aside)
        if (self.thresholds.reject_rate or 1) > self.recipe.decision.reject_rate + 1e-9:
            has_few_images = self.thresholds.images < 1 / self.recipe.decision.reject_rate - 1
            findings.append(Finding("too few images" if has_few_images else "rate", self.promise))
        return findings
