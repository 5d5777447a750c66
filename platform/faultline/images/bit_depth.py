"""The bit depth of 16-bit images, in which cameras store 10, 12 or 14 bits without a tag."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from faultline.errors import ImageError

BIT_DEPTHS = (8, 10, 12, 14, 16)


def infer_bit_depth(peak: float) -> int:
    """Returns the smallest of `BIT_DEPTHS` that can represent `peak`."""
    return next((bits for bits in BIT_DEPTHS if peak < 2**bits), BIT_DEPTHS[-1])


def convert_bit_depth(values: NDArray[Any], peak: int, bits: int) -> NDArray[np.uint8]:
    """Maps [0, 2**bits - 1] to [0, 255]. `peak` shows whether `values` have another bit depth."""
    if peak >= 2**16 or values.min() < 0:
        raise ImageError(
            f"the image has values from {values.min()} to {peak}, outside [0, 65535]: save it as "
            "the training images were saved"
        )
    values = np.ascontiguousarray(values, np.uint16)
    if peak >= 2**bits:
        # Only a 16-bit peak, or 8-bit values widened to 16 bits, identify the other depth.
        if infer_bit_depth(peak) != 16 and (values % 257).any() and (values % 256).any():
            raise ImageError(
                f"a 16-bit image with values up to {peak} is on another scale than the {bits} bits "
                "of training: save it as the training images were saved, or train with views.bits"
            )
        bits = 16
    elif infer_bit_depth(peak) <= bits - 4 and peak > 0:
        raise ImageError(
            f"a 16-bit image with values up to {peak} is almost black, or on another scale than "
            f"the {bits} bits of training"
        )
    return np.asarray(cv2.convertScaleAbs(values, alpha=255 / (2**bits - 1)), np.uint8)
