"""Finds the new image files of a directory, and reads each one when its writer has finished.

File system events give low latency. A periodic scan finds the files that raise no event: those on a
network share, and those written while the process was not running.
"""

import heapq
import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from watchdog.events import (
    FileClosedEvent,
    FileCreatedEvent,
    FileDeletedEvent,
    FileModifiedEvent,
    FileMovedEvent,
    FileSystemEvent,
    FileSystemEventHandler,
)
from watchdog.observers import Observer

from faultline import filesystem
from faultline.datasets.samples import is_image, is_visible
from faultline.errors import FaultlineError, ImageError, StorageError, TooLargeError
from faultline.filesystem import FileInfo
from faultline.images.decode import read_image

# How long a file must be unchanged, if there is no other evidence that it is complete.
SETTLE_SECONDS = 1.0
INVALID_TIMEOUT_SECONDS = 10.0  # the same, before an undecodable file gets the verdict `error`
OPEN_TIMEOUT_SECONDS = 60.0  # the same, for a file that its writer has not closed
_RETRY_SECONDS = 0.25
_MIN_SCAN_INTERVAL_SECONDS = 0.5
_MAX_SCAN_DUTY_CYCLE = 0.02
_END_MARKERS = (b"\xff\xd9", b"IEND\xaeB`\x82")  # JPEG, PNG
_HAS_CLOSE_EVENTS = sys.platform == "linux"
_EVENT_TYPES: list[type[FileSystemEvent]] = [
    FileClosedEvent,
    FileCreatedEvent,
    FileDeletedEvent,
    FileModifiedEvent,
    FileMovedEvent,
]
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CompletedFile:
    info: FileInfo
    data: bytes | ImageError
    is_final: bool  # unchanged for INVALID_TIMEOUT_SECONDS, so it cannot be postponed again


@dataclass
class _PendingFile:
    due_at: float
    is_closed: bool = False  # the last event was a close or a rename
    version_token: str | None = None
    changed_at: float = 0.0


class HotFolder(FileSystemEventHandler, AbstractContextManager["HotFolder"]):
    """`is_processed` says whether a version of a file is done. `excluded` is a subtree to skip."""

    def __init__(
        self, directory: str, is_processed: Callable[[FileInfo], bool], excluded: str
    ) -> None:
        self._directory, self._is_processed = directory, is_processed
        self._excluded = _find_subdirectory(directory, excluded)
        self._open_paths: set[str] = set()  # modified and not closed since
        # (path, is_closed), where is_closed is None for a path that the scan found
        self._notices: queue.SimpleQueue[tuple[str, bool | None]] = queue.SimpleQueue()
        self._pending: dict[str, _PendingFile] = {}
        self._schedule: list[tuple[float, str]] = []  # a heap; stale entries are skipped
        self._closed = threading.Event()
        # With full events, a file that is moved in from elsewhere counts as renamed.
        options: dict[str, Any] = {"generate_full_events": True} if _HAS_CLOSE_EVENTS else {}
        self._observer = Observer(**options)
        try:
            self._observer.schedule(self, directory, recursive=True, event_filter=_EVENT_TYPES)
            self._observer.start()
        except OSError as error:
            log.warning("%s gives no file events (%s), so it is only scanned.", directory, error)
        self._scan_thread = threading.Thread(target=self._run_scan_loop, daemon=True)
        self._scan_thread.start()

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._observer.stop()
        self._scan_thread.join(5)

    def wait_for_file(self, timeout: float) -> CompletedFile | None:
        """Returns the next complete file. Call `finish_file` or `postpone_file` for it."""
        deadline = time.monotonic() + timeout
        while (now := time.monotonic()) < deadline:
            next_due_at = self._schedule[0][0] if self._schedule else deadline
            self._receive_notices(max(0.0, min(next_due_at, deadline) - now))
            if self._schedule and self._schedule[0][0] <= time.monotonic():
                due_at, path = heapq.heappop(self._schedule)
                pending = self._pending.get(path)
                if pending and pending.due_at == due_at and (file := self._read_if_complete(path)):
                    return file
        return None

    def finish_file(self, file: CompletedFile) -> None:
        del self._pending[file.info.uri]

    def postpone_file(self, file: CompletedFile) -> None:
        """For a file that does not decode: its writer may reopen it and append."""
        self._schedule_check(file.info.uri, SETTLE_SECONDS)

    def on_any_event(self, event: FileSystemEvent) -> None:
        """Runs in the observer's thread."""
        source, path = os.fsdecode(event.src_path), os.fsdecode(event.dest_path or event.src_path)
        was_open = source in self._open_paths
        if isinstance(event, FileModifiedEvent):
            if _HAS_CLOSE_EVENTS:
                self._open_paths.add(path)
            if was_open:
                return
        elif not isinstance(event, FileCreatedEvent):
            if was_open and event.dest_path:
                self._open_paths.add(path)
            self._open_paths.discard(source)
        if not isinstance(event, FileDeletedEvent) and self._is_selected(path):
            self._notices.put((path, isinstance(event, FileClosedEvent | FileMovedEvent)))

    def _is_selected(self, path: str) -> bool:
        parent, name = os.path.split(path)
        return is_image(name) and self._is_watched(parent)

    def _is_watched(self, directory: str) -> bool:
        path = PurePath(directory)
        if self._excluded and path.is_relative_to(self._excluded):
            return False
        return all(map(is_visible, path.relative_to(self._directory).parts))

    def _run_scan_loop(self) -> None:
        interval, last_error = 0.0, None
        while not self._closed.wait(interval):
            started_at = time.monotonic()
            try:
                self._scan_directory()
                last_error = None
            except FaultlineError as error:
                if str(error) != last_error:
                    log.error("%s", error)
                last_error = str(error)
            duration = time.monotonic() - started_at
            interval = max(_MIN_SCAN_INTERVAL_SECONDS, duration / _MAX_SCAN_DUTY_CYCLE)

    def _scan_directory(self) -> None:
        """Queues the unprocessed files, oldest first, even if one subdirectory cannot be listed."""
        if not os.path.isdir(self._directory):
            raise StorageError(f"{self._directory} is missing. Waiting for it to return.")
        directories, new_files, errors = [self._directory], [], []
        while directories:
            try:
                for child in filesystem.list_directory(directories.pop()):
                    if isinstance(child, str):
                        if self._is_watched(child):
                            directories.append(child)
                    elif not self._is_processed(child) and self._is_selected(child.uri):
                        new_files.append((child.modified, child.uri))
            except StorageError as error:
                errors.append(error)
        for _, path in sorted(new_files):
            self._notices.put((path, None))
        if errors:
            raise errors[0]

    def _receive_notices(self, timeout: float) -> None:
        with suppress(queue.Empty):
            while True:
                path, is_closed = self._notices.get(timeout > 0, timeout)
                timeout = 0
                if is_closed is not None or path not in self._pending:
                    self._schedule_check(path, 0).is_closed = bool(is_closed)

    def _schedule_check(self, path: str, delay: float) -> _PendingFile:
        due_at = time.monotonic() + delay
        pending = self._pending.setdefault(path, _PendingFile(due_at))
        pending.due_at = due_at
        heapq.heappush(self._schedule, (due_at, path))
        return pending

    def _read_if_complete(self, path: str) -> CompletedFile | None:
        """Returns None after it has scheduled another check, or dropped a file that needs none."""
        pending, info = self._pending[path], _stat_file(path)
        if info is None or self._is_processed(info):
            del self._pending[path]
            return None
        if info.version_token != pending.version_token:
            pending.version_token, pending.changed_at = info.version_token, time.monotonic()
        unchanged_seconds = time.monotonic() - pending.changed_at
        if path in self._open_paths:
            is_complete = unchanged_seconds >= OPEN_TIMEOUT_SECONDS or (
                unchanged_seconds >= SETTLE_SECONDS and _has_end_marker(info)
            )
        else:
            is_complete = (
                pending.is_closed or unchanged_seconds >= SETTLE_SECONDS or _has_end_marker(info)
            )
        if is_complete:
            data = _read_file(info)
            if _stat_file(path) == info:
                is_final = unchanged_seconds >= INVALID_TIMEOUT_SECONDS
                return CompletedFile(info, data, is_final or isinstance(data, TooLargeError))
        self._schedule_check(path, _RETRY_SECONDS)
        return None


def _find_subdirectory(directory: str, path: str) -> PurePath | None:
    """Returns `path` spelled as a child of `directory`, or None if it is not inside it."""
    try:
        relative = PurePath(os.path.realpath(path)).relative_to(os.path.realpath(directory))
    except ValueError:
        return None
    return directory / relative


def _stat_file(path: str) -> FileInfo | None:
    """None also if the storage fails, since a later scan finds the file again."""
    try:
        return filesystem.stat_file(path)
    except StorageError:
        return None


def _read_file(info: FileInfo) -> bytes | ImageError:
    try:
        return read_image(info.uri, info.size)
    except ImageError as error:
        return error
    except StorageError as error:  # on Windows, also while the writer has the file open
        return ImageError(str(error))


def _has_end_marker(info: FileInfo) -> bool:
    if not info.uri.lower().endswith((".jpg", ".jpeg", ".png")):
        return False
    try:
        return filesystem.read_bytes(info.uri, max(0, info.size - 8)).endswith(_END_MARKERS)
    except (FileNotFoundError, StorageError):
        return False
