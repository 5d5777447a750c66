"""Raw camera frames, which are wrapped in a TIFF and then treated like any other upload."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from faultline.errors import ImageError, TooLargeError
from faultline.images.limits import MAX_BYTES, MAX_PIXELS


class _Layout(NamedTuple):
    channel_count: int
    conversion_to_bgr: int | None  # None if OpenCV encodes it as it is


_LAYOUTS = {
    "Mono": _Layout(1, None),
    "RGB": _Layout(3, cv2.COLOR_RGB2BGR),
    "BGR": _Layout(3, None),
    "BayerRG": _Layout(1, cv2.COLOR_BayerRGGB2BGR),
    "BayerGR": _Layout(1, cv2.COLOR_BayerGRBG2BGR),
    "BayerGB": _Layout(1, cv2.COLOR_BayerGBRG2BGR),
    "BayerBG": _Layout(1, cv2.COLOR_BayerBGGR2BGR),
}
# By GenICam name. 16-bit values are little-endian.
PIXEL_FORMATS = {
    f"{name}{bits}": (layout, np.dtype(f"<u{bits // 8}"))
    for name, layout in _LAYOUTS.items()
    for bits in (8, 16)
}


@dataclass(frozen=True)
class FrameFormat:
    width: int
    height: int
    pixel_format: str  # a key of PIXEL_FORMATS


def encode_raw_frame(data: bytes, frame_format: FrameFormat) -> bytes:
    """Returns an uncompressed TIFF. `data` holds the rows from the top, with no padding."""
    width, height = frame_format.width, frame_format.height
    layout, dtype = PIXEL_FORMATS[frame_format.pixel_format]
    description = f"a {width}×{height} {frame_format.pixel_format} frame"
    output_channel_count = layout.channel_count if layout.conversion_to_bgr is None else 3
    max_pixels = min(MAX_PIXELS, MAX_BYTES // (output_channel_count * dtype.itemsize))
    if width * height > max_pixels:
        raise TooLargeError(f"{description} has more than the limit of {max_pixels:,} pixels")
    expected_size = width * height * layout.channel_count * dtype.itemsize
    if len(data) != expected_size:
        raise ImageError(f"{description} has {expected_size:,} bytes, got {len(data):,}")
    pixels: cv2.typing.MatLike = np.frombuffer(data, dtype).reshape(height, width, -1)
    if layout.conversion_to_bgr is not None:
        pixels = cv2.cvtColor(pixels, layout.conversion_to_bgr)
    options = [cv2.IMWRITE_TIFF_COMPRESSION, cv2.IMWRITE_TIFF_COMPRESSION_NONE]
    return cv2.imencode(".tiff", pixels, options)[1].tobytes()
