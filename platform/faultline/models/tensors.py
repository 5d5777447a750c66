"""Named arrays as safetensors bytes, for a model's file and for its hash."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray


def serialize_tensors(tensors: Mapping[str, NDArray[Any]]) -> bytes:
    return safetensors.numpy.save(
        {name: np.asarray(value, order="C") for name, value in tensors.items()}
    )
