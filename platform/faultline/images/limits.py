"""Limits on an image's size, checked before it is decoded."""

from faultline.errors import TooLargeError

MAX_PIXELS = 150_000_000
MAX_BYTES = 512 * 2**20


def check_byte_count(byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise TooLargeError(
            f"the file has {byte_count:,} bytes, more than the limit of {MAX_BYTES:,}"
        )


def check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise TooLargeError(f"{width}×{height} is more than the limit of {MAX_PIXELS:,} pixels")
