"""Measures OpenCV's linear filters as matrices, so that the graph applies the same filters."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from faultline.models.views import Shape


def measure_filter(
    apply_filter: Callable[[NDArray[np.float32]], NDArray[Any]], shape: Shape
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Returns `left` and `right`, where `apply_filter(x)` is `left @ x @ right` for `shape`.

    The filter must be separable, and must leave a constant input unchanged.
    """

    def measure_axis(axis: int) -> NDArray[np.float32]:
        responses = []
        for index in range(shape[axis]):
            impulse = np.zeros(shape, np.float32)
            np.moveaxis(impulse, axis, 0)[index] = 1
            responses.append(apply_filter(impulse).take(0, 1 - axis))
        return np.stack(responses, 1 - axis)

    return measure_axis(0), measure_axis(1)
