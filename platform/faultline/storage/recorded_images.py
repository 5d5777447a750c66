"""The uploaded images of online inspections: their paths and their retention."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from faultline import filesystem
from faultline.storage import results

PASSED_DIRECTORY = "_passed_images"


@dataclass(frozen=True)
class Retention:
    days: int  # of all images and overlays
    max_passed_bytes: int  # of the images whose verdict is pass


def get_recorded_image_path(row: results.Row) -> str:
    """Relative to the results directory."""
    path = results.get_image_path(row)
    return f"{PASSED_DIRECTORY}/{path.partition('/')[2]}" if row["verdict"] == "pass" else path


def read_recorded_image(root: str, row: results.Row) -> bytes | None:
    """The bytes that were inspected, or None if they were not stored or have expired."""
    try:
        return filesystem.read_bytes(f"{root}/{get_recorded_image_path(row)}")
    except FileNotFoundError:
        return None


def apply_retention(root: str, retention: Retention) -> None:
    """Deletes expired images and overlays, then the oldest passed images above their limit."""
    oldest_day = str((datetime.now(UTC) - timedelta(retention.days)).date())
    for name in ("_images", "_overlays", PASSED_DIRECTORY):
        for day_directory in _list_day_directories(f"{root}/{name}"):
            if day_directory.rpartition("/")[2] < oldest_day:
                filesystem.remove_tree(day_directory)
    total_bytes = 0
    for day_directory in reversed(_list_day_directories(f"{root}/{PASSED_DIRECTORY}")):
        for file in sorted(filesystem.walk_files(day_directory), key=lambda file: -file.modified):
            total_bytes += file.size
            if total_bytes > retention.max_passed_bytes:
                filesystem.remove_file(file.uri)


def _list_day_directories(directory: str) -> list[str]:
    return sorted(child for child in filesystem.list_directory(directory) if isinstance(child, str))
