"""Small copies of good images, to show the most similar one beside a suspect."""

from collections.abc import Iterable

import cv2
import numpy as np
import safetensors.numpy

from faultline.images.decode import Pixels, to_jpeg
from faultline.models.runtime import Array

FILENAME = "references.safetensors"  # beside a model in the home
MAX_REFERENCES = 200


def pack_references(good: Iterable[Pixels]) -> bytes:
    tensors, thumbnails = {}, []
    for index, pixels in enumerate(good):
        tensors[str(index)] = np.frombuffer(to_jpeg(pixels), np.uint8)
        thumbnails.append(_make_thumbnail(pixels))
    return safetensors.numpy.save(tensors | {"thumbnails": np.stack(thumbnails).astype(np.float16)})


def find_most_similar(packed: bytes, pixels: Pixels) -> bytes:
    """The JPEG of the good image whose pose and lighting are closest."""
    tensors = safetensors.numpy.load(packed)
    # Absolute differences, since a defect moves few pixels a long way.
    distances = np.abs(tensors["thumbnails"] - _make_thumbnail(pixels)).sum(axis=1)
    return tensors[str(distances.argmin())].tobytes()


def get_first_reference(packed: bytes) -> bytes:
    return safetensors.numpy.load(packed)["0"].tobytes()


def _make_thumbnail(pixels: Pixels) -> Array:
    return cv2.resize(pixels, (24, 24), interpolation=cv2.INTER_AREA).ravel() / np.float32(255)
