"""Decodes a file, bytes, a PIL image or an array to upright 8-bit RGB pixels."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from faultline import filesystem
from faultline.errors import FaultlineError, ImageError, StorageError, TooLargeError
from faultline.images.array_image import ArrayImage
from faultline.images.jpeg import JPEG_SIGNATURE, StrictJpegImage
from faultline.images.limits import MAX_PIXELS, check_byte_count, check_pixel_count
from faultline.images.orientation import TRANSPOSED_ORIENTATIONS, apply_orientation
from faultline.images.value_range import (
    Scale,
    ValueQuantiles,
    ValueRange,
    apply_scale,
    fit_value_range,
    measure_quantiles,
)

FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM")
_TIFF_SIGNATURES = (b"II*\x00", b"MM\x00*", b"II+\x00", b"MM\x00+")

Source = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any]
Pixels = NDArray[np.uint8]  # (height, width, 3)
Size = tuple[int, int]  # (width, height)

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS applies


@dataclass(frozen=True)
class DecodedImage:
    pixels: Pixels  # resized, if a size was requested
    size: Size  # of the upright original
    peak: int | None  # the maximum value of an integer image that is deeper than 8 bits
    quantiles: ValueQuantiles | None = None  # of a 16-bit or floating-point image


class _LoadedImage(NamedTuple):
    image: Image.Image  # not yet decoded, if the format allows; only metadata if `values` is set
    values: NDArray[Any] | None = None  # of a 16-bit or floating-point image
    white_level: int | None = None  # if the header states one


def read_image(uri: str, size: int | None = None) -> bytes:
    """Returns the file's bytes. Passing the `size` from a listing saves a request.

    Raises ImageError if this file is unreadable, and StorageError if its store is unreachable.
    """
    try:
        if size is None:
            size = file.size if (file := filesystem.stat_file(uri)) else 0
        check_byte_count(size)
        return filesystem.read_bytes(uri)
    except FileNotFoundError:
        raise ImageError(f"there is no file {filesystem.redact_credentials(uri)}") from None
    except StorageError as error:
        if filesystem.is_local(uri) or isinstance(error.__cause__, PermissionError):
            raise ImageError(str(error)) from error
        raise


def decode_image(
    source: Source, size: Size | None = None, scale: Scale | None = None, draft_margin: int = 1
) -> DecodedImage:
    """Returns the upright image, resized to `size`.

    `scale` maps 16-bit and floating-point values to 8 bits. None estimates it from this image,
    which suits a preview but not scoring. A JPEG is decoded at no less than `draft_margin` times
    `size`.
    """
    with _translate_decode_errors():
        image, values, white_level = _load_source(source)
        orientation = _get_orientation(image)
        peak = quantiles = None
        is_learned_range = isinstance(scale, ValueRange) and scale.bits is None
        if values is not None:
            quantiles, is_float = measure_quantiles(values), values.dtype.kind == "f"
            peak = None if is_float else int(values.max())
            if white_level and not is_learned_range:
                converted = cv2.convertScaleAbs(values, alpha=255 / white_level)
            else:
                scale = scale or fit_value_range([quantiles.low], [quantiles.high], is_float)
                converted = apply_scale(values, quantiles, scale)
            image = Image.fromarray(converted)
        elif is_learned_range and not isinstance(source, np.ndarray):
            raise ImageError(
                f"an 8-bit image is on another scale than the {scale} of training: save it as the "
                "training images were saved"
            )
        is_transposed = orientation in TRANSPOSED_ORIENTATIONS
        width, height = image.size[::-1] if is_transposed else image.size
        if size is not None:
            stored_size = size[::-1] if is_transposed else size
            # `draft` would modify the caller's own image.
            image = _downscale_image(image, stored_size, None if image is source else draft_margin)
        pixels = apply_orientation(np.asarray(_convert_to_grey_or_rgb(image)), orientation)
        if pixels.ndim == 2:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
        return DecodedImage(pixels, (width, height), peak, quantiles)


def decode_unscaled(data: bytes) -> NDArray[Any]:
    """Returns the upright image's own values: (height, width, 1, 3 or 4), with alpha as fourth."""
    with _translate_decode_errors():
        image, values, _ = _load_bytes(data)
        if values is None:
            has_alpha = image.has_transparency_data
            values = np.asarray(
                image.convert("RGBA") if has_alpha else _convert_to_grey_or_rgb(image)
            )
        return np.atleast_3d(apply_orientation(values, _get_orientation(image)))


def open_header(data: bytes) -> ImageFile.ImageFile:
    """Returns Pillow's image with only its header read. Raises Pillow's own errors."""
    # Pillow calls getbuffer() on a plain BytesIO, which copies the whole file.
    return Image.open(io.BufferedReader(io.BytesIO(data)), formats=FORMATS)


def to_png(pixels: NDArray[Any]) -> bytes:
    return _encode_image(pixels, "PNG", compress_level=1)


def to_jpeg(pixels: Pixels) -> bytes:
    return _encode_image(pixels, "JPEG", quality=88)


def fit_within(size: Size, max_side: int) -> Size:
    """Returns `size`, scaled down if necessary so that neither side exceeds `max_side`."""
    scale = min(1.0, max_side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _encode_image(pixels: NDArray[Any], image_format: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, **options)
    return buffer.getvalue()


@contextmanager
def _translate_decode_errors() -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        raise ImageError(str(error)) from error
    except (FaultlineError, MemoryError):
        raise
    except ModuleNotFoundError as error:
        raise ImageError(f"this format needs a library: run `pip install {error.name}`") from None
    except UnidentifiedImageError:
        raise ImageError(f"not an image in a supported format ({', '.join(FORMATS)})") from None
    except Image.DecompressionBombError:
        raise TooLargeError(f"the image has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # decoders raise many exception types for a damaged file
        raise ImageError(f"the image is damaged or cut short ({error})") from error


def _load_source(source: Source) -> _LoadedImage:
    if isinstance(source, np.ndarray):
        return _load_array(source)
    if isinstance(source, Image.Image):
        return _load_pillow_image(source)
    if isinstance(source, str | os.PathLike):
        return _load_bytes(read_image(filesystem.normalize_uri(source)))
    if isinstance(source, bytes):
        return _load_bytes(source)
    raise ImageError(
        f"expected a path, bytes, a PIL image or an array, not {type(source).__name__}"
    )


def _load_bytes(data: bytes) -> _LoadedImage:
    check_byte_count(len(data))
    if not data:
        raise ImageError("the file is empty")
    if data.startswith(JPEG_SIGNATURE):
        return _load_pillow_image(StrictJpegImage(data))
    if data.startswith(_TIFF_SIGNATURES):
        from faultline.images.tiff import decode_tiff

        return _load_array(decode_tiff(data))
    image = open_header(data)
    _check_header(image)
    if image.format == "PNG" and data.rfind(b"IEND") < 0:
        raise ImageError("the PNG is damaged or cut short: it has no IEND chunk")
    if image.format == "BMP":
        return _LoadedImage(ArrayImage.from_bmp(image, data) or image)
    arguments = image.tile[0].args if image.tile else None
    max_value = arguments[-1] if image.format == "PPM" and isinstance(arguments, tuple) else None
    is_deep_ppm = isinstance(max_value, int) and max_value > 255
    is_deep_colour_png = image.format == "PNG" and image.mode != "I;16" and ";16" in str(arguments)
    if not is_deep_ppm and not is_deep_colour_png:
        return _load_pillow_image(image)
    # Pillow would keep only 8 bits of each colour sample, and decodes a deep PPM in Python.
    values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ImageError(f"the {image.format} is damaged or cut short")
    white_level = max_value if is_deep_ppm and max_value != 65535 else None
    return _LoadedImage(image, values[..., 2::-1] if values.ndim == 3 else values, white_level)


def _load_pillow_image(image: Image.Image) -> _LoadedImage:
    _check_header(image)
    return _LoadedImage(image, np.asarray(image) if image.mode.startswith(("I", "F")) else None)


def _load_array(values: NDArray[Any]) -> _LoadedImage:
    if values.ndim not in (2, 3) or not values.size or values.shape[2:] > (4,):
        raise ImageError(
            f"an array must be (height, width) or (height, width, channels), not {values.shape}"
        )
    check_pixel_count(values.shape[1], values.shape[0])
    if values.ndim == 3:
        values = values[..., :3] if values.shape[2] >= 3 else values[..., 0]
    if values.dtype == np.bool_:
        values = values * np.uint8(255)
    if values.dtype == np.uint8:
        return _LoadedImage(ArrayImage(values) if values.ndim == 3 else Image.fromarray(values))
    return _LoadedImage(Image.Image(), values)


def _check_header(image: Image.Image) -> None:
    check_pixel_count(*image.size)
    # The second frame of an MPO is a camera's preview, not another page.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        raise ImageError(f"a multi-page {image.format} is not read: save each page as its own file")


def _get_orientation(image: Image.Image) -> object:
    """Returns the EXIF orientation that remains to be applied. Pillow applies a TIFF's itself."""
    return None if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation)


def _convert_to_grey_or_rgb(image: Image.Image) -> Image.Image:
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _downscale_image(image: Image.Image, size: Size, draft_margin: int | None) -> Image.Image:
    """Box-filters by a power of two, then resizes bicubically.

    A JPEG decoder can do the first step at almost no cost, but rounds, clips and filters colour
    differently. With a `draft_margin` of 2 it leaves the last halving to the box filter.
    """
    width, height = image.size
    factor = next(
        f for f in (8, 4, 2, 1) if f == 1 or (width >= f * size[0] and height >= f * size[1])
    )
    draft_factor = 1
    if draft_margin and (
        draft := image.draft(None, (draft_margin * size[0], draft_margin * size[1]))
    ):
        draft_factor = round(width / draft[1][2])
    reduced = _convert_to_grey_or_rgb(image)
    if factor > draft_factor:
        reduced = reduced.reduce(factor // draft_factor)
    box = (0, 0, width / factor, height / factor)
    return reduced.resize(size, Image.Resampling.BICUBIC, box)
