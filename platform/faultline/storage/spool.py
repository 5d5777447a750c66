"""A write-ahead store on this machine's disk, for rows and files bound for a results directory.

Each process owns one spool directory and holds its file lock, which the kernel releases when the
process dies. Rows are JSON lines in segment files, and each segment becomes one Parquet part.
"""

import json
import os
import shutil
import threading
import uuid
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from faultline import filesystem
from faultline.hashing import hash_values
from faultline.storage.results import Row

ROWS_PER_SEGMENT = 500


class Segment(NamedTuple):
    path: Path
    size: int
    is_sealed: bool  # no more rows will be appended

    def read_rows(self) -> list[Row]:
        """Skips a line that a crash or a full disk left incomplete."""
        rows = []
        for line in self.path.read_bytes().splitlines():
            with suppress(ValueError):
                rows.append(json.loads(line, object_hook=_decode_time))
        return rows


class Spool:
    def __init__(self, directory: Path, segment_prefix: str = "") -> None:
        """Raises filelock.Timeout if a running process owns `directory`."""
        self.directory, self._segment_prefix = directory, segment_prefix
        directory.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._owner_lock = FileLock(f"{directory}.lock", thread_local=False)
        self._owner_lock.acquire(blocking=False)
        directory.mkdir(exist_ok=True)
        self._append_lock = threading.Lock()
        self._open_segment: FileIO | None = None
        self._row_count = 0
        self._unsynced_paths: set[str] = set()

    @classmethod
    def create(cls, root: str, segment_prefix: str) -> "Spool":
        """A new, empty spool for the results directory `root`."""
        directory = get_state_directory() / "spool" / hash_values(root) / uuid.uuid4().hex
        return cls(directory, segment_prefix)

    def append_row(self, row: Row) -> None:
        """On return the kernel has the row, so it survives this process."""
        line = json.dumps(row, default=_encode_time).encode() + b"\n"
        with self._append_lock:
            if self._open_segment is None:
                self.directory.mkdir(parents=True, exist_ok=True)
                name = f"{self._segment_prefix}-{uuid.uuid4().hex}.jsonl"
                self._open_segment, self._row_count = FileIO(str(self.directory / name), "a"), 0
            try:
                while line:
                    line = line[self._open_segment.write(line) :]
            except OSError:
                self._close_segment()  # the next row must not continue a partial line
                raise
            self._unsynced_paths.add(str(self._open_segment.name))
            self._row_count += 1
            if self._row_count >= ROWS_PER_SEGMENT:
                self._close_segment()

    def add_file(self, relative_path: str, data: bytes) -> None:
        filesystem.write_bytes(str(self.directory / "files" / relative_path), data, durable=False)

    def sync_rows(self) -> None:
        """Makes the rows appended so far survive a power cut."""
        with self._append_lock:
            paths, self._unsynced_paths = self._unsynced_paths, set()
        for path in paths:
            with suppress(FileNotFoundError), open(path, "r+b") as file:
                os.fsync(file.fileno())

    def seal_segment(self) -> None:
        with self._append_lock:
            self._close_segment()

    def list_segments(self) -> list[Segment]:
        # Listed first: a segment that is opened afterwards must not be taken for a sealed one.
        paths = list(self.directory.glob("*.jsonl"))
        with self._append_lock:
            open_path = self._open_segment and self._open_segment.name
        return [Segment(path, path.stat().st_size, str(path) != open_path) for path in paths]

    def iterate_files(self) -> Iterator[tuple[str, Path]]:
        """Each complete file, with its path relative to the results directory."""
        files_directory = self.directory / "files"
        for directory, _, names in files_directory.walk():
            for path in (directory / name for name in names if not name.endswith(".partial")):
                yield path.relative_to(files_directory).as_posix(), path

    def iterate_orphans(self) -> Iterator["Spool"]:
        """Locks each spool for the same results whose process has died. The caller closes it."""
        for directory in self.directory.parent.glob("*/"):
            if directory != self.directory:
                try:
                    orphan = Spool(directory)
                except Timeout:
                    continue
                yield orphan

    def close(self) -> None:
        """Deletes the spool if it is empty; otherwise leaves it for the next process."""
        self.seal_segment()
        if is_empty := not self.list_segments() and not any(self.iterate_files()):
            shutil.rmtree(self.directory, ignore_errors=True)
        self._owner_lock.release()
        if is_empty:
            with suppress(OSError):
                os.unlink(self._owner_lock.lock_file)

    def _close_segment(self) -> None:
        segment, self._open_segment = self._open_segment, None
        if segment is not None:
            segment.close()


def get_state_directory() -> Path:
    """This machine's directory for data that must outlive a process. It is not a cache."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "faultline"


def _encode_time(value: object) -> dict[str, str]:
    if isinstance(value, date):
        return {"$datetime" if isinstance(value, datetime) else "$date": value.isoformat()}
    raise TypeError(f"A row cannot hold a value of type {type(value).__name__}.")


def _decode_time(value: dict[str, Any]) -> object:
    if value.keys() == {"$datetime"}:
        return datetime.fromisoformat(value["$datetime"])
    return date.fromisoformat(value["$date"]) if value.keys() == {"$date"} else value
