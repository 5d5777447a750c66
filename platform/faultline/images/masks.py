"""Decodes mask images of defects and of regions of interest."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from faultline.images.decode import Size, decode_unscaled
from faultline.images.jpeg import JPEG_SIGNATURE

Mask = NDArray[np.bool_]  # (height, width)

_MAX_CLASS_INDEX = 32  # lower values are class indices, as in VisA
_MAX_CLASS_COLOURS = 12  # more levels than this come from soft edges or lossy compression
_MAX_BLACK_LEVEL = 8
_MIN_FLAT_FRACTION = 0.9
_KERNEL = np.ones((3, 3), np.uint8)


def decode_mask(data: bytes, *, may_be_inverted: bool = False) -> Mask:
    """Returns where the mask differs from its background.

    It may hold 0/1, 0/255, class indices, class colours or soft edges. The background is black if
    the mask has any black, and otherwise the commonest colour of its border. With
    `may_be_inverted`, black counts as the background only if it touches the border.
    """
    values = decode_unscaled(data)
    if values.shape[2] == 4:
        alpha = values[..., 3:]
        values = alpha if alpha.min() == 0 < alpha.max() else values[..., :3]
    is_lossy = data.startswith(JPEG_SIGNATURE)
    distance = _compute_background_distance(values, may_be_inverted)
    peak = distance.max()
    if peak == 0 or (peak <= _MAX_CLASS_INDEX and values.dtype.kind != "f"):
        return np.asarray(distance > 0)

    # Each component is thresholded at half its own maximum, so that a dark class is kept.
    count, labels = cv2.connectedComponents((distance > peak / 16).astype(np.uint8))
    components = np.asarray(labels, np.int32)
    inside = components > 0
    component_peaks = np.zeros(count, np.float32)
    np.maximum.at(component_peaks, components[inside], distance[inside])
    mask = inside & (distance > component_peaks[components] / 2)
    if not is_lossy and len(np.unique(distance[distance > 0])) <= _MAX_CLASS_COLOURS:
        is_flat = cv2.erode(distance, _KERNEL) == cv2.dilate(distance, _KERNEL)
        return np.asarray(mask | np.isin(distance, np.unique(distance[is_flat & (distance > 0)])))
    is_signal = component_peaks > peak / 2  # compression noise is both faint and thin
    is_signal[components[cv2.erode(mask.astype(np.uint8), _KERNEL) > 0]] = True
    return np.asarray(mask & is_signal[components])


def is_mask_image(data: bytes) -> bool:
    """Whether the image consists of flat areas, as a mask does and a photograph does not."""
    values = decode_unscaled(data)
    is_flat = (values[:, 1:] == values[:, :-1]).all(axis=2)
    return bool(is_flat.sum() >= _MIN_FLAT_FRACTION * is_flat.size)


def resize_mask(mask: Mask, size: Size) -> Mask:
    return np.asarray(
        cv2.resize(mask.astype(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT) > 0
    )


def _compute_background_distance(
    values: NDArray[Any], may_be_inverted: bool
) -> NDArray[np.float32]:
    """Returns each pixel's largest difference from the background, over the channels."""
    channels = list(np.moveaxis(values, 2, 0))
    brightness = np.maximum.reduce(channels).astype(np.float32)
    candidates = _get_border(brightness) if may_be_inverted else brightness
    is_class_indexed = values.dtype.kind == "f" or brightness.max() <= _MAX_CLASS_INDEX
    if candidates.min() <= (0 if is_class_indexed else _MAX_BLACK_LEVEL):
        return np.asarray(brightness)
    colours, counts = np.unique(_get_border(values), axis=0, return_counts=True)
    background = colours[counts.argmax()].astype(np.float32)
    if background.min() == background.max():  # grey
        if not may_be_inverted and background[0] == brightness.max():
            background[:] = brightness.min()
        if brightness.min() == brightness.max():
            return np.asarray(brightness)  # the whole frame is set
    differences = [abs(c - level) for c, level in zip(channels, background, strict=True)]
    return np.asarray(np.maximum.reduce(differences), np.float32)


def _get_border(values: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
