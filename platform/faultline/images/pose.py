"""The position and orientation of a part on a plain background.

`segment_foreground` and `estimate_pose` accept numpy arrays or torch tensors, so that an exported
graph runs the same code. Coordinates are (x, y) from the frame's centre, in units of √(frame area).
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np

from faultline.images.decode import Pixels, Size
from faultline.linear_algebra import solve_positive_definite

THUMBNAIL_SIDE = 96  # pixels; the thumbnail is square for any aspect ratio
_BACKGROUND_ITERATIONS = 4
_MIN_PART_CONTRAST = 8.0  # grey levels; a blank frame has no foreground
_EXTENT_CONTRAST = 0.2  # of the part's contrast; lower than the pose's, to include faint features


class ThumbnailGrid(NamedTuple):
    """Constants of a thumbnail, with one column for each pixel."""

    coordinates: Any  # (2, pixels)
    polynomial: Any  # (6, pixels): the terms of a quadratic surface
    border_weights: Any  # (pixels,)
    identity: Any  # (6, 6)


class Pose(NamedTuple):
    centre: Any  # (2,)
    direction: Any  # (2,): the unit vector of the long axis, toward the part's narrower end
    covariance: Any  # (2, 2)


class PartGeometry(NamedTuple):
    """One image's measurements for planning a part window. Boxes are left, top, right, bottom."""

    background_noise: float  # as a fraction of the part's contrast
    elongation: float  # the ratio of the variances along the two principal axes
    frame_box: tuple[float, ...]
    centred_box: tuple[float, ...]  # from the part's centre
    rotated_box: tuple[float, ...]  # from the part's centre, with its long axis pointing down

    @classmethod
    def from_values(cls, values: Any) -> "PartGeometry":
        noise, elongation, *boxes = values
        return cls(noise, elongation, tuple(boxes[:4]), tuple(boxes[4:8]), tuple(boxes[8:]))


@lru_cache(maxsize=16)
def build_thumbnail_grid(size: Size) -> ThumbnailGrid:
    """For a frame of `size`."""
    steps = (np.arange(THUMBNAIL_SIDE, dtype=np.float32) + 0.5) / THUMBNAIL_SIDE * 2 - 1
    x, y = (axis.ravel() for axis in np.meshgrid(steps, steps))
    half_size = np.array(size, np.float32) / math.sqrt(size[0] * size[1]) / 2
    return ThumbnailGrid(
        np.stack([x, y]) * half_size[:, None],
        np.stack([np.ones_like(x), x, y, x * x, x * y, y * y]),
        np.where(np.maximum(abs(x), abs(y)) > 0.9, 1, 0.01).astype(np.float32),
        np.eye(6, dtype=np.float32),
    )


def make_thumbnail(pixels: Pixels) -> Any:
    """Returns (3, pixels) float32."""
    thumbnail = cv2.resize(pixels, (THUMBNAIL_SIDE,) * 2, interpolation=cv2.INTER_AREA)
    return thumbnail.reshape(-1, 3).T.astype(np.float32, order="C")


def segment_foreground(thumbnail: Any, grid: ThumbnailGrid) -> Any:
    """Returns each pixel's distance from the background colour, about 1 on the part.

    The background is a quadratic surface, fitted by iteratively reweighted least squares.
    """
    weights = grid.border_weights
    for _ in range(_BACKGROUND_ITERATIONS):
        weighted = grid.polynomial * weights
        coefficients = solve_positive_definite(
            weighted @ grid.polynomial.T + 1e-3 * grid.identity,
            weighted @ thumbnail.T,
            grid.identity,
        )
        residuals = thumbnail - coefficients.T @ grid.polynomial
        squares = (residuals * residuals).sum(0)
        part_square = (squares * squares).sum() / (squares.sum() + 1e-6)
        squares = squares / part_square.clip(min=_MIN_PART_CONTRAST**2)
        weights = 1 / (1 + (squares / 0.15**2) ** 2)
    return squares**0.5


def estimate_pose(contrast: Any, grid: ThumbnailGrid, max_radius: float = 2.0) -> Pose:
    """From the foreground's moments. Objects beyond `max_radius` of the part are ignored."""
    mask = ((contrast - 0.35) / 0.2).clip(0, 1) + 1e-6
    weights = mask / mask.sum()
    for _ in range(2):
        offsets = grid.coordinates - (grid.coordinates @ weights)[:, None]
        radii = (offsets * offsets).sum(0) ** 0.5
        weights = mask * ((1.1 - radii / max_radius) * 10).clip(1e-6, 1)
        weights = weights / weights.sum()
    centre = grid.coordinates @ weights
    offsets = grid.coordinates - centre[:, None]
    covariance = (offsets * weights) @ offsets.T
    projector = covariance
    for _ in range(6):  # repeated squaring converges to the projector onto the long axis
        projector = projector @ projector
        projector = projector / (projector[0, 0] + projector[1, 1])
    third_moment = offsets @ (weights * ((projector @ offsets) * offsets).sum(0))
    direction = projector @ (third_moment * 1e4 + 1e-6)
    return Pose(centre, direction / (direction * direction).sum() ** 0.5, covariance)


def measure_part_geometry(pixels: Pixels, size: Size) -> tuple[float, ...]:
    """Returns the values of a PartGeometry, or none if the frame of `size` has no foreground."""
    grid = build_thumbnail_grid(size)
    contrast = segment_foreground(make_thumbnail(pixels), grid)
    mask = (contrast > _EXTENT_CONTRAST).astype(np.uint8).reshape(THUMBNAIL_SIDE, -1)
    # A single pixel is dust or noise.
    is_part = (mask * cv2.boxFilter(mask, -1, (3, 3), normalize=False)).ravel() >= 3
    if not is_part.any():
        return ()
    centre, (x, y), covariance = estimate_pose(contrast, grid)
    minor, major = np.linalg.eigvalsh(covariance)
    points = grid.coordinates[:, is_part]
    offsets = points - centre[:, None]
    variants = points, offsets, np.array([[y, -x], [x, y]]) @ offsets
    boxes = np.concatenate([[*variant.min(1), *variant.max(1)] for variant in variants])
    values = np.median(contrast), major / max(minor, 1e-6), *boxes
    return tuple(round(float(value), 3) for value in values)
