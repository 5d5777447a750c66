"""Regions: the connected areas of an anomaly map that exceed a threshold."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from faultline.images.decode import Size
from faultline.images.masks import Mask
from faultline.inspection.maps import Map
from faultline.models.views import Shape
from faultline.recipe import MapSettings

MAX_REGIONS = 100
BISECTION_STEPS = 12
# Radius in tokens, and the exponent of `maps.region_fraction` that applies within it.
HALO_LIMITS = ((3, 1), (12, 3))


@dataclass(frozen=True)
class Region:
    """A box in the upright image's own pixels."""

    x: int
    y: int
    width: int
    height: int
    area: int  # of the region itself, not of its box
    score: float  # its highest value
    defect_type: str | None = None  # None if it resembles no labelled type

    def to_mask(self, size: Size, grid: Shape) -> Mask:
        """Returns the cells of `grid` that the box touches, on an image of `size`."""
        mask = np.zeros(grid, bool)
        y_scale, x_scale = grid[0] / size[1], grid[1] / size[0]
        rows = slice(int(self.y * y_scale), math.ceil((self.y + self.height) * y_scale))
        mask[rows, int(self.x * x_scale) : math.ceil((self.x + self.width) * x_scale)] = True
        return mask


def suppress_halos(score_map: Map, settings: MapSettings) -> Map:
    """Sets to 0 what is far below a nearby peak.

    Attention and blurring spread a strong defect's score, which would give it a wide region.
    """
    if not settings.region_fraction:
        return score_map
    is_kept = np.ones(score_map.shape, bool)
    for radius, exponent in HALO_LIMITS:
        kernel = np.ones((2 * radius * settings.upsample + 1,) * 2, np.uint8)
        is_kept &= score_map >= settings.region_fraction**exponent * cv2.dilate(score_map, kernel)
    return score_map * is_kept


def find_regions(score_map: Map, level: float, size: Size, min_area: int = 0) -> list[Region]:
    """The connected regions at or above `level`, by descending score, on an image of `size`."""
    x_scale, y_scale = size[0] / score_map.shape[1], size[1] / score_map.shape[0]
    count, labels, boxes, _ = cv2.connectedComponentsWithStats(
        (score_map >= np.float64(level)).astype(np.uint8)
    )
    regions = []
    for label in range(1, count):
        x, y, width, height, area = boxes[label].tolist()
        if area * x_scale * y_scale >= min_area:
            box = slice(y, y + height), slice(x, x + width)
            left, top = int(x * x_scale), int(y * y_scale)
            right = min(size[0], math.ceil((x + width) * x_scale))
            bottom = min(size[1], math.ceil((y + height) * y_scale))
            peak = float(score_map[box][labels[box] == label].max())
            regions.append(
                Region(
                    left, top, right - left, bottom - top, math.ceil(area * x_scale * y_scale), peak
                )
            )
    return sorted(regions, key=lambda region: -region.score)[:MAX_REGIONS]


def cap_by_area(score: float, score_map: Map, size: Size, min_area: int) -> float:
    """Lowers `score` to the highest level at which some region covers `min_area` pixels."""
    if not min_area or find_regions(score_map, score, size, min_area):
        return score
    low, high = 0.0, score
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if find_regions(score_map, middle, size, min_area) else (low, middle)
        )
    return low
