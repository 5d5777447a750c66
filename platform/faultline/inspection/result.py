"""The result of inspecting one image."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal

import cv2
import numpy as np

from faultline.errors import ImageError
from faultline.images.decode import Size
from faultline.images.exposure import Exposure
from faultline.inspection.maps import Map
from faultline.inspection.regions import Region

Verdict = Literal["pass", "review", "reject", "error"]


@dataclass(frozen=True)
class Inspection:
    verdict: Verdict
    score: float | None = None  # 1.0 is the reject threshold; None for an error
    regions: list[Region] = field(default_factory=list)
    error: str | None = None
    warning: str | None = None  # a fault of the whole frame, such as its exposure
    size: Size = (0, 0)  # of the upright image
    exposure: Exposure | None = field(default=None, repr=False)
    # The mean feature's distance from training's.
    novelty: float | None = field(default=None, repr=False)
    get_score_map: Callable[[], Map] | None = field(default=None, repr=False, compare=False)
    defect_type: str | None = None  # of the highest-scoring region

    @classmethod
    def from_error(cls, reason: object) -> "Inspection":
        return cls("error", error=str(reason))

    @cached_property
    def anomaly_map(self) -> Map:
        """At the upright image's own height and width, on the score's scale. Made on first use."""
        return self.resize_map(self.size)

    def resize_map(self, size: Size) -> Map:
        if self.get_score_map is None:
            raise ImageError(f"There is no anomaly map: {self.error}")
        return np.asarray(cv2.resize(self.get_score_map(), size), np.float32)

    def to_dict(self) -> dict[str, Any]:
        """The fields that every interface returns."""
        regions = [asdict(region) for region in self.regions]
        return {
            "score": self.score,
            "verdict": self.verdict,
            "error": self.error,
            "warning": self.warning,
            "regions": regions,
            "defect_type": self.defect_type,
        }
