"""The range of 16-bit and floating-point values that is mapped to 8 bits.

The range is learned in training and then fixed: no scored image is stretched to its own range.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from faultline.errors import ImageError
from faultline.images.bit_depth import BIT_DEPTHS, convert_bit_depth, infer_bit_depth

_MAX_SAMPLED_PIXELS = 2**16
_OUTLIER_PIXEL_FRACTION = 0.001
_MIN_BIT_DEPTH_USAGE = 0.25  # images that span less of their bit depth get a range of their own
_MARGIN = 0.25  # of the training span, on each side, so that defects keep their contrast
_MAX_FLOAT_MAGNITUDE = 1e30  # depth sensors write the largest float for a missing measurement


@dataclass(frozen=True)
class ValueRange:
    low: float  # mapped to 0
    high: float  # mapped to 255

    @classmethod
    def from_bits(cls, bits: int) -> "ValueRange":
        return cls(0.0, 2.0**bits - 1)

    @property
    def bits(self) -> int | None:
        """The bit depth whose whole range this is, if any."""
        return next((bits for bits in BIT_DEPTHS if self == self.from_bits(bits)), None)

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}"


Scale = int | ValueRange  # an int is a bit depth, applied with no tolerance for outlier pixels


class ValueQuantiles(NamedTuple):
    """Of one image, without outlier pixels."""

    low: float
    median: float
    upper_decile: float
    high: float


def measure_quantiles(values: NDArray[Any]) -> ValueQuantiles:
    """Ignores the values that mark a dead, saturated or missing pixel: 0, 65535 and NaN."""
    step = math.isqrt(values.shape[0] * values.shape[1] // _MAX_SAMPLED_PIXELS) | 1
    sample = values[::step, ::step].astype(np.float64).ravel()
    sample = sample[np.abs(sample) < _MAX_FLOAT_MAGNITUDE]
    if not sample.size:
        raise ImageError(
            "the floating-point image has no finite value; expected values from 0 to 1, or in the "
            "range of training"
        )
    valid = sample[(sample != 0) & (sample != 65535)]
    if valid.size > _OUTLIER_PIXEL_FRACTION * sample.size:
        sample = valid
    levels = (_OUTLIER_PIXEL_FRACTION, 0.5, 0.9, 1 - _OUTLIER_PIXEL_FRACTION)
    return ValueQuantiles(*np.quantile(sample, levels, method="nearest").tolist())


def fit_value_range(lows: Sequence[float], highs: Sequence[float], is_float: bool) -> ValueRange:
    """Returns the range for images with these `ValueQuantiles.low` and `.high`.

    An image far from the median image, such as one saved on another scale, is ignored.
    """
    bounds = np.array([lows, highs], np.float64)  # (2, images)
    middle = np.quantile(bounds, 0.5, axis=1, method="lower")
    deviations = np.abs(bounds - middle[:, None]).max(axis=0)
    tolerance = 2 * (middle[1] - middle[0]) + 6 * np.quantile(deviations, 0.5, method="lower")
    inliers = bounds[:, deviations <= tolerance]
    low, high = float(inliers.min()), float(inliers.max())

    bits = 8 if is_float else infer_bit_depth(high)
    white = 1 if is_float else 2**bits - 1
    if low >= 0 and high <= white and (high - low >= _MIN_BIT_DEPTH_USAGE * white or low == high):
        return ValueRange.from_bits(bits)
    margin = _MARGIN * (high - low or 1)
    return ValueRange(low - margin, high + margin)


def apply_scale(values: NDArray[Any], quantiles: ValueQuantiles, scale: Scale) -> NDArray[np.uint8]:
    """Maps `values` to 8 bits. Raises ImageError if they are on an unknown other scale."""
    if isinstance(scale, ValueRange):
        if scale.bits is None:
            return _apply_learned_range(values, quantiles, scale)
        if values.dtype.kind != "f":
            return _apply_bit_depth(values, quantiles, scale.bits)
    elif values.dtype.kind != "f":
        return convert_bit_depth(values, int(values.max()), scale)
    if quantiles.low < 0 or quantiles.high > 1:
        raise ImageError(
            f"a floating-point image has values from {quantiles.low:g} to {quantiles.high:g}; this "
            "model reads values from 0 to 1"
        )
    return np.asarray(np.rint(_replace_missing(values, 0).clip(0, 1) * 255.0), np.uint8)


def _apply_bit_depth(
    values: NDArray[Any], quantiles: ValueQuantiles, bits: int
) -> NDArray[np.uint8]:
    peak = int(quantiles.high)
    if quantiles.upper_decile < 2**bits and infer_bit_depth(peak) < 16:
        peak = min(peak, 2**bits - 1)  # a small bright defect saturates
    if quantiles.low >= 0 and values.dtype != np.uint16:
        values = values.astype(np.int64).clip(0, 65535)
    return convert_bit_depth(values, peak, bits)


def _apply_learned_range(
    values: NDArray[Any], quantiles: ValueQuantiles, value_range: ValueRange
) -> NDArray[np.uint8]:
    low, high = value_range.low, value_range.high
    span = high - low
    if not low - span <= quantiles.median <= high + span:
        raise ImageError(
            f"the image has values from {quantiles.low:g} to {quantiles.high:g}, another scale "
            f"than the {value_range} of training: save it as the training images were saved"
        )
    offsets = _replace_missing(values, low).astype(np.result_type(values, np.float32)) - low
    return np.asarray(np.rint(offsets.clip(0, span) * (255 / span)), np.uint8)


def _replace_missing(values: NDArray[Any], replacement: float) -> NDArray[Any]:
    if values.dtype.kind != "f":
        return values
    return np.where(np.abs(values) < np.float32(_MAX_FLOAT_MAGNITUDE), values, replacement)
