"""A window around a small part on a plain background, so that tokens are spent on the part.

The backbone sees the window in place of the frame. Token errors are projected back to the frame,
and any object outside the window is an anomaly. Coordinates are those of images/pose.py.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np

from faultline.images.decode import Pixels, Size
from faultline.images.metadata import ImageMetadata
from faultline.images.pose import (
    THUMBNAIL_SIDE,
    PartGeometry,
    ThumbnailGrid,
    build_thumbnail_grid,
    estimate_pose,
    make_thumbnail,
    segment_foreground,
)
from faultline.models.runtime import Array
from faultline.models.views import Shape

Motion = Literal["fixed", "translation", "rotation"]

# Fewer do not show how far the part moves, which matters less once the window follows its pose.
_MIN_IMAGE_COUNT = {"fixed": 10, "translation": 10, "rotation": 3}
_MAX_BACKGROUND_NOISE = 0.08
_MIN_ELONGATION = 2.0  # below it the long axis is unstable
# Of the frame. A larger window gains too little resolution, but removing rotation is a gain too.
_MAX_AREA = {"fixed": 0.5, "translation": 0.5, "rotation": 0.8}
_MIN_AREA = 0.1  # bounds the size at which frames are decoded
_MIN_GAIN = 1.25  # in area, for a window to follow more of the part's motion
_MARGIN = 0.015
_BOX_STEP = 1 / 32  # coarse, so that new images rarely invalidate the feature cache
STRAY_OBJECT_ERROR = 10.0  # a good image's highest error is about 2


class Placement(NamedTuple):
    """A window's position in one frame."""

    transform: Array  # (2, 3): from the window's pixels to the frame's
    foreground: Array  # (THUMBNAIL_SIDE, THUMBNAIL_SIDE), from 0 to 1


@dataclass(frozen=True)
class PartWindow:
    motion: Motion  # what the window follows
    box: tuple[float, float, float, float]  # from the frame's centre if fixed, else the part's
    frame_aspect: float

    @property
    def extent(self) -> tuple[float, float]:
        left, top, right, bottom = self.box
        return right - left, bottom - top

    @property
    def radius(self) -> float:
        return math.hypot(*np.abs(self.box).reshape(2, 2).max(0))

    def get_frame_grid(self, window_grid: Shape) -> Shape:
        """The frame's size in tokens, at the window's resolution."""
        scale = math.sqrt(math.prod(window_grid) / math.prod(self.extent))
        return round(scale / self.frame_aspect**0.5), round(scale * self.frame_aspect**0.5)

    def locate_part(self, frame: Pixels, window_size: Size) -> Placement:
        frame_size = frame.shape[1], frame.shape[0]
        grid = build_thumbnail_grid(frame_size)
        contrast = segment_foreground(make_thumbnail(frame), grid)
        origin, axes = np.zeros(2), np.eye(2)
        if self.motion != "fixed":
            origin, (x, y), _ = estimate_pose(contrast, grid, self.radius)
            if self.motion == "rotation":
                axes = np.array([[y, x], [-x, y]])
        scale = math.sqrt(math.prod(frame_size))
        linear = scale * axes * (np.array(self.extent) / window_size)
        corner = scale * (origin + axes @ self.box[:2]) + np.array(frame_size) / 2
        transform = np.column_stack([linear, corner + linear.sum(1) / 2 - 0.5])
        return Placement(transform, compute_foreground(contrast, grid))


def compute_foreground(contrast: Any, grid: ThumbnailGrid) -> Any:
    """From `segment_foreground`'s array or tensor to a square mask with values from 0 to 1.

    It omits the frame's border, where a fixture or the next part may show.
    """
    contrast = contrast * (1 - grid.border_weights)
    return ((contrast - 0.3) / 0.2).clip(0, 1).reshape(THUMBNAIL_SIDE, THUMBNAIL_SIDE)


def plan_part_window(images: Sequence[ImageMetadata], frame_aspect: float) -> PartWindow | None:
    """Returns the window that holds the part in `images`, or None if the whole frame is needed.

    The window follows only the motion that good parts show, so a part that is always upright is
    still an anomaly when it is rotated.
    """
    parts = [PartGeometry.from_values(image.geometry) for image in images if image.geometry]
    if (
        len(parts) < max(1, 0.9 * len(images))
        or np.quantile([part.background_noise for part in parts], 0.9) > _MAX_BACKGROUND_NOISE
    ):
        return None
    candidates: dict[Motion, list[tuple[float, ...]]] = {
        "fixed": [part.frame_box for part in parts],
        "translation": [part.centred_box for part in parts],
    }
    if np.quantile([part.elongation for part in parts], 0.05) > _MIN_ELONGATION:
        candidates["rotation"] = [part.rotated_box for part in parts]
    windows = [
        PartWindow(motion, _compute_enclosing_box(np.array(boxes)), frame_aspect)
        for motion, boxes in candidates.items()
    ]
    smallest_area = min(math.prod(window.extent) for window in windows)
    window = next(w for w in windows if math.prod(w.extent) <= _MIN_GAIN * smallest_area)
    is_small = math.prod(window.extent) <= _MAX_AREA[window.motion]
    return window if is_small and len(parts) >= _MIN_IMAGE_COUNT[window.motion] else None


def crop_window(frame: Pixels, placement: Placement, window_size: Size) -> Pixels:
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return np.asarray(
        cv2.warpAffine(
            frame, placement.transform, window_size, flags=flags, borderMode=cv2.BORDER_REPLICATE
        ),
        np.uint8,
    )


def project_to_frame(values: Array, placement: Placement, frame_grid: Shape, patch: int) -> Array:
    """Resamples one value for each of the window's tokens to the frame's grid, with 0 outside."""
    return cv2.warpAffine(
        values, _get_token_transform(placement, patch), frame_grid[::-1], borderValue=0
    )


def project_to_window(values: Array, placement: Placement, window_grid: Shape, patch: int) -> Array:
    """The inverse of `project_to_frame`."""
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(
        values, _get_token_transform(placement, patch), window_grid[::-1], flags=flags
    )


def compute_frame_errors(
    errors: Array, placement: Placement, frame_grid: Shape, patch: int
) -> Array:
    """From the window's token errors to the frame's. Foreground outside the window is an error."""
    coverage = project_to_frame(np.ones_like(errors), placement, frame_grid, patch)
    foreground = cv2.resize(placement.foreground, frame_grid[::-1], interpolation=cv2.INTER_AREA)
    outside_errors = errors.min() + STRAY_OBJECT_ERROR * foreground**2
    return project_to_frame(errors, placement, frame_grid, patch) + (1 - coverage) * outside_errors


def _get_token_transform(placement: Placement, patch: int) -> Array:
    linear, offset = placement.transform[:, :2], placement.transform[:, 2]
    return np.column_stack([linear, (offset + (linear.sum(1) - 1) * (patch - 1) / 2) / patch])


def _compute_enclosing_box(boxes: Array) -> tuple[float, float, float, float]:
    """Ignores an edge far beyond the others, which is dirt on the background."""
    signs = np.array([-1, -1, 1, 1])
    edges = boxes * signs
    median, high = np.quantile(edges, [0.5, 0.9], axis=0)
    outer = np.where(edges <= high + 2 * (high - median), edges, -np.inf).max(0) + _MARGIN
    extent = outer[:2] + outer[2:]
    outer += np.tile(extent, 2) / 2 * max(0, math.sqrt(_MIN_AREA / extent.prod()) - 1)
    left, top, right, bottom = (np.ceil(outer / _BOX_STEP) * _BOX_STEP * signs).tolist()
    return left, top, right, bottom
