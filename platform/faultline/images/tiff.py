"""Reads a TIFF of any layout, byte order, compression and photometric interpretation."""

import io
from itertools import islice
from typing import Any

import cv2
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, Image
from tifffile import PHOTOMETRIC

from faultline.errors import ImageError, TooLargeError
from faultline.images.limits import check_pixel_count
from faultline.images.orientation import apply_orientation

_MAX_SAMPLES_PER_PIXEL = 8


def decode_tiff(data: bytes) -> NDArray[Any]:
    """Returns the upright image at its own depth: (height, width) or (height, width, channels)."""
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = _select_page(file, len(data))
        if page.photometric == PHOTOMETRIC.YCBCR and page.bitspersample == 8:
            image = Image.open(io.BytesIO(data))  # tifffile cannot upsample chroma outside JPEG
            image.seek(page.index)
            return np.asarray(image.convert("RGB"))
        values = _convert_colour(_read_samples(page), page)
        return apply_orientation(values, page.tags.valueof(ExifTags.Base.Orientation))


def _select_page(file: tifffile.TiffFile, byte_count: int) -> Any:
    """Returns the only page that is neither a reduced copy nor a transparency mask."""
    if not file.pages:
        raise ImageError("the TIFF is damaged or cut short: it has no image directory")
    all_pages: Any = file.pages
    pages = list(islice((p for p in all_pages if not p.is_reduced and not p.is_mask), 2))
    if len(pages) > 1 or (pages and pages[0].imagedepth > 1):
        raise ImageError("a multi-page TIFF is not read: save each page as its own file")
    if not pages:
        raise ImageError("the TIFF's pages are all reduced copies: export the image at full size")
    (page,) = pages
    check_pixel_count(page.imagewidth, page.imagelength)
    check_pixel_count(page.tilewidth, page.tilelength)
    if page.samplesperpixel > _MAX_SAMPLES_PER_PIXEL:
        raise TooLargeError(
            f"the TIFF has {page.samplesperpixel} samples for each pixel, more than the limit of "
            f"{_MAX_SAMPLES_PER_PIXEL}"
        )
    extents = zip(page.dataoffsets, page.databytecounts, strict=True)
    if not page.dataoffsets or any(not count or at + count > byte_count for at, count in extents):
        raise ImageError("the TIFF is damaged or cut short: a strip or tile is missing")
    return page


def _read_samples(page: Any) -> NDArray[Any]:
    """Returns (height, width, samples), whether the samples are interleaved or planar."""
    try:
        values = page.asarray(squeeze=False, maxworkers=1)
    except (ValueError, ImportError, NotImplementedError) as error:
        if "imagecodecs" in str(error):
            raise ImageError(f"{error}: run `pip install imagecodecs`") from error
        raise
    planes = values[:, 0]  # (planes, height, width, interleaved samples)
    return np.asarray(np.moveaxis(planes, 0, -1).reshape(*planes.shape[1:3], -1))


def _convert_colour(values: NDArray[Any], page: Any) -> NDArray[Any]:
    """Converts samples to grey or RGB, and drops extra samples such as alpha."""
    if page.photometric == PHOTOMETRIC.PALETTE:
        palette = page.colormap.T
        palette = palette >> 8 if palette.max() > 255 else palette
        return np.asarray(palette.astype(np.uint8)[values[..., 0].astype(np.uint16)])
    if page.bitspersample < 8:
        values = values.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
    white = 1.0 if values.dtype.kind == "f" else 2 ** max(page.bitspersample, 8) - 1
    match page.photometric:
        case PHOTOMETRIC.MINISBLACK:
            return values[..., 0]
        case PHOTOMETRIC.MINISWHITE:
            return ~values[..., 0] if values.dtype.kind == "i" else white - values[..., 0]
        case PHOTOMETRIC.RGB | PHOTOMETRIC.LINEAR_RAW:
            return values[..., :3]
        case PHOTOMETRIC.YCBCR:
            return cv2.cvtColor(np.ascontiguousarray(values[..., [0, 2, 1]]), cv2.COLOR_YCrCb2RGB)
        case PHOTOMETRIC.SEPARATED | PHOTOMETRIC.CIELAB if values.dtype.kind != "f":
            mode = "LAB" if page.photometric == PHOTOMETRIC.CIELAB else "CMYK"
            high_bytes = (values[..., : len(mode)] >> max(page.bitspersample - 8, 0)).astype("u1")
            image = Image.frombytes(mode, values.shape[1::-1], high_bytes.tobytes())
            return np.asarray(image.convert("RGB"))
        case PHOTOMETRIC.CFA:
            raise ImageError("the TIFF holds a raw Bayer mosaic: demosaic it to RGB")
    raise ImageError(
        f"the TIFF's photometric interpretation is {int(page.photometric)}; expected grey, RGB, "
        "palette, CMYK, YCbCr or CIELAB"
    )
