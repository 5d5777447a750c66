"""Heat maps on one colour scale, tied to the threshold, so that a good part has no colour."""

import cv2
import numpy as np
from numpy.typing import NDArray

from faultline.images.decode import Pixels, Source, decode_image, fit_within
from faultline.inspection.inspector import Inspector
from faultline.inspection.result import Inspection

_MAX_SIDE = 1024
# score, then red, green, blue and opacity
_COLOUR_STOPS = np.array(
    [
        (0.6, 255, 220, 60, 0),
        (0.85, 255, 205, 40, 70),
        (1.0, 255, 130, 20, 130),
        (2.0, 235, 30, 30, 130),
        (5.0, 190, 0, 110, 100),
    ]
)
_STEPS = np.linspace(0, _COLOUR_STOPS[-1, 0], 256)
_COLOURS = np.stack(
    [np.interp(_STEPS, _COLOUR_STOPS[:, 0], channel) for channel in _COLOUR_STOPS.T[1:]], -1
).astype(np.uint8)


def decode_for_display(
    inspector: Inspector, image: Source, inspection: Inspection, max_side: int = _MAX_SIDE
) -> Pixels:
    """The image at a size for screens."""
    return decode_image(
        image, fit_within(inspection.size, max_side), inspector.card.encoding.scale
    ).pixels


def render_heatmap(inspection: Inspection, max_side: int = _MAX_SIDE) -> NDArray[np.uint8]:
    """RGBA, transparent where the score is low."""
    score_map = inspection.resize_map(fit_within(inspection.size, max_side))
    steps = np.asarray(cv2.convertScaleAbs(score_map, alpha=255 / _STEPS[-1]), np.uint8)
    return np.asarray(_COLOURS[steps])


def render_overlay(
    inspector: Inspector, image: Source, inspection: Inspection, max_side: int = _MAX_SIDE
) -> Pixels:
    pixels, layer = (
        decode_for_display(inspector, image, inspection, max_side),
        render_heatmap(inspection, max_side),
    )
    opacity = layer[..., 3] / np.float32(255)
    overlay = cv2.blendLinear(np.ascontiguousarray(layer[..., :3]), pixels, opacity, 1 - opacity)
    scale = pixels.shape[1] / inspection.size[0]
    for region in inspection.regions:
        box = [round(value * scale) for value in (region.x, region.y, region.width, region.height)]
        for colour, thickness in (((0, 0, 0), 3), ((255, 255, 255), 1)):
            cv2.rectangle(overlay, box, colour, thickness)
    return np.asarray(overlay, np.uint8)
