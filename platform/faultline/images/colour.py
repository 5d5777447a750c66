"""Colour statistics that identify a frame in another pixel format than the training images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from faultline.images.decode import Pixels

_SAMPLED_PIXELS = 96 * 96
_MAX_MONOCHROME_CHROMA = 0.25  # grey levels
_MIN_COLOUR_CHROMA = 1.0
_RELATIVE_MARGIN = 0.35
_ABSOLUTE_MARGIN = 1.5


class ColourStatistics(NamedTuple):
    """In grey levels. Swapping red and blue negates all but `chroma`."""

    chroma: float  # mean absolute difference of red and of blue from green
    mean: float  # of red minus blue
    brightness_covariance: float  # its covariance with standardised brightness


@dataclass(frozen=True)
class ColourBaseline:
    """The 5th and 95th percentiles of each of `ColourStatistics` over the training images."""

    low: tuple[float, ...]
    high: tuple[float, ...]

    @classmethod
    def from_statistics(cls, statistics: Sequence[Sequence[float]]) -> "ColourBaseline":
        low, high = np.quantile(statistics, [0.05, 0.95], axis=0).tolist()
        return cls(tuple(low), tuple(high))


def measure_colour(pixels: Pixels) -> ColourStatistics:
    step = max(1, math.isqrt(pixels.shape[0] * pixels.shape[1] // _SAMPLED_PIXELS))
    red, green, blue = pixels[::step, ::step].reshape(-1, 3).T.astype(np.float32, order="C")
    difference, brightness = red - blue, red + green + blue
    standardised = (brightness - brightness.mean()) / max(float(brightness.std()), 1.0)
    return ColourStatistics(
        float((np.abs(red - green) + np.abs(blue - green)).mean() / 2),
        float(difference.mean()),
        float((difference * standardised).mean()),
    )


def describe_colour_mismatch(baseline: ColourBaseline, frame: ColourStatistics) -> str | None:
    """Names the cause if `frame` is monochrome, raw Bayer or BGR and training was in colour."""
    if baseline.low[0] < _MIN_COLOUR_CHROMA:
        return None
    if frame.chroma < _MAX_MONOCHROME_CHROMA:
        return (
            "the frame has no colour, but the training images do: it is monochrome or a raw Bayer "
            "mosaic, so set the camera's pixel format to RGB"
        )
    low, high, signed = np.array(baseline.low[1:]), np.array(baseline.high[1:]), np.array(frame[1:])
    margin = _RELATIVE_MARGIN * np.maximum(abs(low), abs(high)) + _ABSOLUTE_MARGIN
    distance, swapped_distance = (
        (np.maximum(low - values, values - high) / margin).max() for values in (signed, -signed)
    )
    if swapped_distance <= 1 and distance > 2:
        return (
            "red and blue are swapped relative to the training images: convert the frame from BGR "
            "to RGB, or check the camera's Bayer pattern"
        )
    return None
