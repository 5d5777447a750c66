"""Operators' labels of inspected images: an append-only log, and a copy of each image."""

import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Literal

from faultline import filesystem
from faultline.errors import FaultlineError, UsageError
from faultline.hashing import compute_sha256
from faultline.locks import acquire_lock
from faultline.storage.home import Home

FORMAT = 2
MAX_DEFECT_TYPE_LENGTH = 100
# A writer can die between its log entry and the revision file, and format 1 has no revision file.
_RELIST_INTERVAL_SECONDS = 60.0

Label = Literal["good", "defective"]
Box = tuple[float, float, float, float]  # left, top, right, bottom: fractions of the upright frame


@dataclass(frozen=True)
class Mark:
    content: str  # the image's SHA-256
    label: Label | None  # None undoes the image's last mark
    who: str
    when: str  # ISO 8601; unique within a category, so it also identifies the mark
    note: str = ""
    uri: str = ""
    defect_type: str | None = None
    box: Box | None = None


class MarkConflictError(FaultlineError):
    """The image's current mark is not the one that the caller expected."""

    def __init__(self, current_mark: Mark | None) -> None:
        super().__init__(
            f"{current_mark.who} has marked this image {current_mark.label} in the meantime."
            if current_mark
            else "This image's mark has been removed in the meantime."
        )
        self.current_mark = current_mark


class Feedback:
    """One category's marks.

    A write with `expected_when` raises `MarkConflictError` unless that is the `when` of the
    image's current mark; "" expects no mark, and None skips the check.
    """

    def __init__(self, home: Home, category: str) -> None:
        self._directory = home.get_category_directory("feedback", category)
        self._log = _get_log(self._directory)

    def get_image_uri(self, content: str) -> str:
        return f"{self._directory}/images/{filesystem.escape_name(content)}"

    def add_mark(
        self,
        image: bytes,
        label: Label,
        who: str,
        note: str = "",
        uri: str = "",
        *,
        defect_type: str | None = None,
        box: Box | None = None,
        expected_when: str | None = None,
    ) -> Mark:
        mark = Mark(compute_sha256(image), label, who, "", note, uri, defect_type, box)
        _validate_mark(mark)
        filesystem.write_bytes(self.get_image_uri(mark.content), image)
        return self._log.append_entry(mark, expected_when)

    def undo_mark(self, content: str, who: str, *, expected_when: str | None = None) -> Mark:
        """Restores the mark that the image had before its current one, if any."""
        return self._log.append_entry(Mark(content, None, who, ""), expected_when)

    def get_marks(self) -> dict[str, Mark]:
        """Each image's current mark, by digest."""
        with self._log.read_history() as history:
            return {content: marks[-1] for content, marks in history.items() if marks}

    def get_mark(self, content: str) -> Mark | None:
        with self._log.read_history() as history:
            return marks[-1] if (marks := history.get(content)) else None

    def list_marked_images(self, label: Label) -> dict[str, str]:
        """The URI of the copy of each image with `label`, by digest."""
        return {
            content: self.get_image_uri(content)
            for content, mark in sorted(self.get_marks().items())
            if mark.label == label
        }


class _MarkLog:
    """A category's log, cached in memory. An entry is immutable, so it is read once.

    Every write replaces the file `revision`. While that is unchanged, the log is not listed.
    """

    def __init__(self, directory: str) -> None:
        self._directory, self._revision_uri = directory, f"{directory}/revision"
        self._entries: dict[str, Mark] = {}  # by URI, oldest first
        self._history: dict[str, list[Mark]] = defaultdict(list)  # by digest, without undone marks
        self._revision: str | None = None
        self._listed_at = float("-inf")
        self._mutex = threading.RLock()

    @contextmanager
    def read_history(self) -> Iterator[Mapping[str, list[Mark]]]:
        with self._mutex:
            revision = filesystem.read_json(self._revision_uri)
            is_expired = time.monotonic() - self._listed_at > _RELIST_INTERVAL_SECONDS
            if revision is None or revision != self._revision or is_expired:
                self._load_entries()
                self._revision, self._listed_at = revision, time.monotonic()
            yield self._history

    def append_entry(self, mark: Mark, expected_when: str | None) -> Mark:
        """Returns `mark` with its timestamp."""
        with self._mutex, acquire_lock(f"{self._directory}/lock"), self.read_history() as history:
            current = marks[-1] if (marks := history.get(mark.content)) else None
            if expected_when not in (None, current.when if current else ""):
                raise MarkConflictError(current)
            mark = replace(mark, when=self._make_timestamp())
            name = f"{''.join(filter(str.isdigit, mark.when))}-{uuid.uuid4().hex[:8]}"
            uri = f"{self._directory}/log/{name}.json"
            self._revision = None  # if a write fails, the next read lists the log
            filesystem.write_json(uri, {"format": FORMAT, **asdict(mark)})
            filesystem.write_json(self._revision_uri, name)
            self._entries[uri], self._revision = mark, name
            self._apply_entry(mark)
            return mark

    def _make_timestamp(self) -> str:
        """Later than every entry, even if another node's clock is ahead."""
        timestamp = datetime.now(UTC)
        if newest := next(reversed(self._entries.values()), None):
            timestamp = max(timestamp, datetime.fromisoformat(newest.when) + timedelta.resolution)
        return timestamp.isoformat(timespec="microseconds")

    def _load_entries(self) -> None:
        files = filesystem.walk_files(f"{self._directory}/log")
        uris = sorted(file.uri for file in files if file.uri.endswith(".json"))
        new_uris = [uri for uri in uris if uri not in self._entries]
        with ThreadPoolExecutor(1 if filesystem.is_local(self._directory) else 16) as pool:
            new_entries = dict(zip(new_uris, pool.map(_read_mark, new_uris), strict=True))
        self._entries = {uri: new_entries.get(uri) or self._entries[uri] for uri in uris}
        self._history.clear()
        for mark in self._entries.values():
            self._apply_entry(mark)

    def _apply_entry(self, mark: Mark) -> None:
        if mark.label:
            self._history[mark.content].append(mark)
        else:
            del self._history[mark.content][-1:]


@cache
def _get_log(directory: str) -> _MarkLog:
    return _MarkLog(directory)


def _validate_mark(mark: Mark) -> None:
    if mark.label != "defective" and (mark.defect_type or mark.box):
        raise UsageError(f"defect_type and box require the label 'defective', got {mark.label!r}")
    if (name := mark.defect_type) is not None and (
        name.strip().lower() in ("", "good") or len(name) > MAX_DEFECT_TYPE_LENGTH
    ):
        raise UsageError(
            f"defect_type must have 1 to {MAX_DEFECT_TYPE_LENGTH} characters and must not be "
            f"'good', got {name!r}"
        )
    if (box := mark.box) and not (0 <= box[0] < box[2] <= 1 and 0 <= box[1] < box[3] <= 1):
        raise UsageError(
            f"box must satisfy 0 <= left < right <= 1 and 0 <= top < bottom <= 1, got {box}"
        )


def _read_mark(uri: str) -> Mark:
    name = filesystem.redact_credentials(uri)
    try:
        fields = filesystem.read_json(uri)
        if (version := fields.pop("format")) > FORMAT:
            raise FaultlineError(
                f"{name} has format {version}, but this Faultline reads up to {FORMAT}: upgrade it."
            )
        return Mark(**fields | {"box": fields.get("box") and tuple(fields["box"])})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FaultlineError(f"{name} is not a valid mark: restore or delete it.") from error
