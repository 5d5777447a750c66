"""Paints seeded synthetic defects on good images."""

import cv2
import numpy as np
from numpy.typing import NDArray

from faultline.images.decode import Pixels

DEFECT_TYPES = ("stain", "scratch", "foreign body")


def paint_defect(
    pixels: Pixels,
    rng: np.random.Generator,
    defect_type: str,
    extent: float,
    roi: NDArray[np.bool_] | None = None,
) -> tuple[Pixels, NDArray[np.bool_]]:
    """Returns the painted image and the defect's mask.

    `extent` is the defect's radius as a fraction of the frame. Its centre lies in the mask
    `roi`, of any size, or else in the middle 40% of each side.
    """
    height, width = pixels.shape[:2]
    if roi is None:
        centre = rng.uniform(0.3, 0.7, 2) * (width, height)
    else:
        roi_points = np.argwhere(roi)
        row, column = (roi_points[rng.integers(len(roi_points))] + 0.5) / roi.shape
        centre = np.array([column * width, row * height])
    radius = max(2.0, extent * np.sqrt(height * width))
    stencil = np.zeros((height, width), np.uint8)
    if defect_type == "scratch":
        heading = rng.uniform(0, np.pi) + np.cumsum(rng.normal(0, 0.25, 8))
        path = np.cumsum(np.stack([np.cos(heading), np.sin(heading)], 1), 0) * radius / 2
        points = (centre + path - path.mean(0)).astype(np.int32)
        cv2.polylines(stencil, [points], False, 255, max(2, round(radius / 5)), cv2.LINE_AA)
    else:
        angles = np.linspace(0, 2 * np.pi, 14, endpoint=False)
        outline = np.stack([np.cos(angles), np.sin(angles)], 1) * rng.uniform(0.65, 1.1, (14, 1))
        cv2.fillPoly(stencil, [(centre + outline * radius).astype(np.int32)], 255, cv2.LINE_AA)

    mask = stencil > 127
    background_level = float(pixels[mask].mean()) if mask.any() else 128.0
    colour = np.full(pixels.shape, 15.0 if background_level > 90 else 215.0, np.float32)
    if defect_type == "foreign body":
        speckle = rng.uniform(-70, 70, (height // 6 + 1, width // 6 + 1, 3)).astype(np.float32)
        colour += cv2.resize(speckle, (width, height)) + rng.uniform(-30, 60, 3)
    alpha = cv2.GaussianBlur(
        stencil / np.float32(255), (0, 0), radius / 10 if defect_type == "stain" else 0.6
    )
    alpha = alpha[..., None] * (0.7 if defect_type == "stain" else 0.95)
    return (pixels * (1 - alpha) + colour * alpha).clip(0, 255).astype(np.uint8), mask
