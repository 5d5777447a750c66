"""The image, overlay and regions of a result row, for display."""

from typing import Any

from faultline import filesystem
from faultline.errors import FaultlineError, ImageError, NotFoundError
from faultline.hashing import compute_sha256
from faultline.images.decode import decode_image, fit_within, read_image, to_jpeg, to_png
from faultline.images.value_range import Scale
from faultline.inspection.serialization import read_card
from faultline.storage import results
from faultline.storage.recorded_images import read_recorded_image

_THUMBNAIL_SIDE = 420
_MAX_BROWSER_SIDE = 16_384  # the common limit of a GPU texture
_JPEG_SIGNATURE = b"\xff\xd8\xff"


def read_overlay(row: results.Row) -> bytes | None:
    try:
        return filesystem.read_bytes(f"{row['root']}/{results.get_overlay_path(row)}")
    except FileNotFoundError:
        return None


def read_scored_image(row: results.Row) -> bytes:
    """The bytes that were scored. Raises NotFoundError if the file has other content now."""
    try:
        is_upload = row["uri"].startswith("online:")
        image = read_recorded_image(row["root"], row) if is_upload else read_image(row["uri"])
    except ImageError:
        image = None
    if image is None or compute_sha256(image) != row["content"]:
        raise NotFoundError("The image has been changed or removed since it was scored.")
    return image


def read_regions(row: results.Row) -> list[dict[str, Any]]:
    """From the row's Parquet file, since the console's table omits this large column."""
    try:
        part = results.read_part(row["part"], ["id", "regions"])
    except FileNotFoundError:  # a scoring run has replaced the file
        return []
    index = part["id"].index(row["id"]).as_py()
    return (part["regions"][index].as_py() or []) if index >= 0 else []


def make_thumbnail(image: bytes) -> bytes:
    return to_jpeg(decode_image(image, fit_within(_read_size(image), _THUMBNAIL_SIDE)).pixels)


def read_value_scale(row: results.Row) -> Scale | None:
    """How the model that scored `row` maps deep pixels to 8 bits, if its card can be read."""
    directory = results.get_card_directory(row["root"], row["category"], row["model_version"])
    try:
        return read_card(directory).encoding.scale
    except FaultlineError:
        return None


def encode_for_browser(image: bytes, scale: Scale | None) -> tuple[bytes, str]:
    """The image at camera resolution with no further loss, and its format: "jpeg" or "png"."""
    size = _read_size(image)
    if image.startswith(_JPEG_SIGNATURE) and max(size) <= _MAX_BROWSER_SIDE:
        return image, "jpeg"
    return to_png(decode_image(image, fit_within(size, _MAX_BROWSER_SIDE), scale).pixels), "png"


def _read_size(image: bytes) -> tuple[int, int]:
    return decode_image(image, (8, 8)).size
