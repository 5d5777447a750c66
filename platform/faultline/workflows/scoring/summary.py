"""What a scoring run did, and whether that is a failure."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, date, datetime

from faultline import filesystem
from faultline.hashing import hash_values
from faultline.workflows.scoring.archive import ArchiveListing

# File systems create these at a mount point, readable only by the administrator.
_SYSTEM_DIRECTORIES = ("/lost+found", "/System Volume Information")


@dataclass
class ScoreSummary:
    """listed = scored + already_done + errors + not_images"""

    source: str  # as the rows spell it
    results: str
    run: str = field(default_factory=lambda: f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}"[:-3])
    listed: int = 0
    scored: int = 0
    already_done: int = 0
    errors: int = 0
    not_images: int = 0
    new_files: int = 0  # got a row, and were not retries of an unchanged file's error
    new_errors: int = 0  # among `new_files`
    other_categories: int = 0  # images that a shadow run left out of `listed`
    verdicts: Counter[str] = field(default_factory=Counter)
    some_errors: dict[str, str] = field(default_factory=dict)  # URI to message, new errors first
    unreadable_directories: dict[str, str] = field(default_factory=dict)
    days: tuple[date, date] | None = None  # the first and last that got rows
    failure: str | None = None  # why the run failed


def find_failure(
    summary: ScoreSummary, listing: ArchiveListing, max_error_share: float
) -> str | None:
    """The reason why the run counts as failed, or None."""
    error_count, file_count = _update_newest_batch(summary)
    image_count = summary.listed - summary.not_images
    for errors, total, noun in (
        (error_count, file_count, "new or changed images"),
        (summary.errors, image_count, "listed images"),
    ):
        if errors > max_error_share * total:
            uri, message = next(iter(summary.some_errors.items()))
            return (
                f"{errors:,} of {total:,} {noun} are errors, more than "
                f"archive.error_share={max_error_share:g} allows. For example, {uri}: {message}"
            )
    for directory, message in summary.unreadable_directories.items():
        if not directory.endswith(_SYSTEM_DIRECTORIES):
            return f"{message} Its files were not scored."
    if not image_count and not listing.has_excluded_days:
        what = "images of a category with that version" if summary.other_categories else "images"
        return f"{summary.source} holds no {what}. Check the path, and that it is mounted."
    return None


def _update_newest_batch(summary: ScoreSummary) -> tuple[int, int]:
    """The errors and files of the last run that had new files, so that its rerun fails too.

    Errors that were already known before that run do not count against it.
    """
    uri = f"{summary.results}/_batches/{hash_values(summary.source)}.json"
    if summary.new_files:
        known_errors = summary.errors - summary.new_errors
        filesystem.write_json(
            uri,
            {
                "files": summary.new_files,
                "errors": summary.new_errors,
                "known_errors": known_errors,
            },
        )
        return summary.new_errors, summary.new_files
    if (batch := filesystem.read_json(uri)) is None:
        return 0, 0
    return min(batch["errors"], summary.errors - batch["known_errors"]), batch["files"]
