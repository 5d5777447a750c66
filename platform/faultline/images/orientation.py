"""Applies the orientation tag of EXIF and TIFF."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_REVERSED_ROW_ORIENTATIONS = (3, 4, 7, 8)
_REVERSED_COLUMN_ORIENTATIONS = (2, 3, 6, 7)


def apply_orientation(values: NDArray[Any], orientation: object) -> NDArray[Any]:
    """Returns the upright array. An invalid `orientation` leaves it unchanged."""
    if orientation in TRANSPOSED_ORIENTATIONS:
        values = values.swapaxes(0, 1)
    row_step = -1 if orientation in _REVERSED_ROW_ORIENTATIONS else 1
    column_step = -1 if orientation in _REVERSED_COLUMN_ORIENTATIONS else 1
    return np.ascontiguousarray(values[::row_step, ::column_step])
