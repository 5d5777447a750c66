"""The shapes of annotation files, and their rasterization."""

import math
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from faultline.errors import ImageError
from faultline.images.decode import Size
from faultline.images.limits import check_pixel_count
from faultline.images.masks import Mask, resize_mask

_FRACTION_BITS = 4  # of OpenCV's fixed-point coordinates
_LINE_WIDTH = 5  # pixels


@dataclass(frozen=True)
class Shape:
    """`values` are x, y pairs: a box's opposite corners, or a circle's centre and a rim point.

    For "runs" they are the lengths of alternately unset and set runs of pixels, column by column.
    """

    kind: Literal["polygon", "box", "circle", "line", "runs"]
    values: tuple[float, ...]

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, self.values)):
            raise ValueError(f"a {self.kind} has a coordinate that is not finite")
        count = len(self.values)
        is_valid_count = count == 4 if self.kind in ("box", "circle") else count and count % 2 == 0
        if self.kind != "runs" and not is_valid_count:
            raise ValueError(f"a {self.kind} has {count} coordinates")


@dataclass(frozen=True)
class ShapeSet:
    shapes: tuple[Shape, ...]
    size: Size | None = None  # of the coordinate system; None means the image's own size

    def rasterize(self, image_size: Size) -> Mask:
        size = self.size or image_size
        canvas = np.zeros(image_size[::-1], np.uint8)
        for shape in self.shapes:
            if shape.kind == "runs":
                canvas |= resize_mask(_decode_runs(shape.values, size), image_size)
            else:
                points = np.reshape(shape.values, (-1, 2)) * np.divide(image_size, size)
                _draw_shape(canvas, shape.kind, points.clip(-max(image_size), 2 * max(image_size)))
        return canvas.astype(bool)


def _draw_shape(canvas: NDArray[np.uint8], kind: str, points: NDArray[np.float64]) -> None:
    fixed = np.rint((points - 0.5) * 2**_FRACTION_BITS).astype(np.int32)  # from pixel centres
    if kind == "box":
        (left, top), (right, bottom) = np.rint(np.sort(points, axis=0)).clip(0).astype(int)
        canvas[top : max(bottom, top + 1), left : max(right, left + 1)] = 1
    elif kind == "circle":
        radius = round(math.dist(*fixed))
        cv2.circle(canvas, fixed[0].tolist(), radius, 1, cv2.FILLED, shift=_FRACTION_BITS)
    elif kind == "line":
        vertices = np.vstack([fixed[:1], fixed])  # so that a single point is drawn too
        cv2.polylines(canvas, [vertices], False, 1, _LINE_WIDTH, shift=_FRACTION_BITS)
    else:
        cv2.fillPoly(canvas, [fixed], 1, shift=_FRACTION_BITS)


def _decode_runs(lengths: tuple[float, ...], size: Size) -> Mask:
    check_pixel_count(*size)
    if sum(lengths) != size[0] * size[1] or min(lengths) < 0:
        raise ImageError(
            f"the run-length mask has {sum(lengths):,.0f} pixels; expected {size[0]}×{size[1]}"
        )
    is_set = np.arange(len(lengths)) % 2 == 1
    return np.repeat(is_set, np.array(lengths, np.int64)).reshape(size).T
