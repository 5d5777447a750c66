"""Reads the mask of a sample, from files or from shapes."""

import numpy as np

from faultline.datasets.samples import Sample
from faultline.datasets.shapes import ShapeSet
from faultline.errors import ImageError
from faultline.filesystem import redact_credentials
from faultline.images.decode import Size, read_image
from faultline.images.masks import Mask, decode_mask, resize_mask


def read_mask(sample: Sample, image_size: Size, output_size: Size | None = None) -> Mask | None:
    """Returns the mask at `output_size`, which defaults to the upright image's `image_size`."""
    source, output_size = sample.mask, output_size or image_size
    if not source:
        return None
    if isinstance(source, ShapeSet):
        _check_orientation(source.size or image_size, image_size)
        return resize_mask(source.rasterize(image_size), output_size)
    union = np.zeros(output_size[::-1], bool)
    for uri in (source,) if isinstance(source, str) else source:
        try:
            mask = decode_mask(read_image(uri), may_be_inverted=True)
            _check_orientation((mask.shape[1], mask.shape[0]), image_size)
        except ImageError as error:
            raise ImageError(f"{redact_credentials(uri)}: {error}") from error
        union |= resize_mask(mask, output_size)
    return union


def _check_orientation(mask_size: Size, image_size: Size) -> None:
    if mask_size == image_size[::-1] != image_size:
        raise ImageError(
            f"the mask is {mask_size[0]}×{mask_size[1]}, but the upright image is "
            f"{image_size[0]}×{image_size[1]}: draw the mask on the upright image"
        )
