"""The metadata of an image, read before training."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from faultline import filesystem
from faultline.errors import ImageError
from faultline.hashing import compute_sha256
from faultline.images.colour import measure_colour
from faultline.images.decode import Source, decode_image, read_image
from faultline.images.exposure import measure_exposure
from faultline.images.pose import THUMBNAIL_SIDE, measure_part_geometry
from faultline.images.value_range import ValueRange, fit_value_range


@dataclass(frozen=True)
class ImageMetadata:
    """The metadata cache stores these fields by position."""

    digest: str = ""  # of the file's bytes
    width: int = 0
    height: int = 0
    peak: int | None = None  # see DecodedImage.peak
    contrast: float = 0.0
    error: str | None = None
    low: float | None = None  # see ValueQuantiles; None for an 8-bit image
    high: float | None = None
    colour: Sequence[float] = ()  # see ColourStatistics
    geometry: Sequence[float] = ()  # see PartGeometry


def read_metadata(source: Source | filesystem.FileInfo) -> ImageMetadata:
    """An image that cannot be read gives metadata with only `error` set."""
    try:
        if isinstance(source, filesystem.FileInfo):
            source = read_image(source.uri, source.size)
        elif isinstance(source, str | os.PathLike):
            source = read_image(filesystem.normalize_uri(source))
        thumbnail = decode_image(source, (THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    except ImageError as error:
        return ImageMetadata(error=str(error))
    digest = compute_sha256(source if isinstance(source, bytes) else np.asarray(source).tobytes())
    quantiles = thumbnail.quantiles
    return ImageMetadata(
        digest,
        *thumbnail.size,
        thumbnail.peak,
        measure_exposure(thumbnail.pixels).contrast,
        low=quantiles.low if quantiles else None,
        high=quantiles.high if quantiles else None,
        colour=tuple(measure_colour(thumbnail.pixels)),
        geometry=measure_part_geometry(thumbnail.pixels, thumbnail.size),
    )


def estimate_value_range(images: Sequence[ImageMetadata]) -> ValueRange:
    """Returns the range of the 16-bit and floating-point `images`, or 8 bits if there is none."""
    lows = [image.low for image in images if image.low is not None]
    highs = [image.high for image in images if image.high is not None]
    if not lows:
        return ValueRange.from_bits(8)
    return fit_value_range(lows, highs, is_float=all(image.peak is None for image in images))
