"""Records inspections durably, without waiting for the results directory's storage."""

import logging
import math
import queue
import shutil
import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Self

from faultline import filesystem
from faultline.errors import StorageError, describe_error
from faultline.storage import results
from faultline.storage.recorded_images import PASSED_DIRECTORY, Retention, apply_retention
from faultline.storage.spool import Spool

_DELIVERY_INTERVAL_SECONDS = 1.0
_CLOSE_TIMEOUT_SECONDS = 15.0
_RETENTION_INTERVAL_SECONDS = 3600.0
_MAX_BUFFERED_FILE_BYTES = 32 * 2**20  # larger files are streamed
# A file is spooled only if this much of the disk stays free, so that rows always fit.
_MIN_FREE_BYTES = 256 * 2**20
_MIN_FREE_BYTES_FOR_PASSED = 2 * 2**30
log = logging.getLogger(__name__)


class Recorder:
    """Writes to a local spool, which a thread delivers to the results directory `root`.

    Delivery is idempotent, and includes whatever a killed process left for the same `root`.
    `part_prefix` becomes part of the Parquet files' names.
    """

    def __init__(
        self, root: str, retention: Retention | None = None, part_prefix: str = "online"
    ) -> None:
        self.failure_count = 0
        self.last_error: str | None = None  # None while delivery succeeds
        self._root, self._retention = root, retention
        try:
            self._spool = Spool.create(root, part_prefix)
        except OSError as error:
            raise StorageError(
                f"Cannot create the spool for inspection results: {error}. Set XDG_STATE_HOME to "
                "a writable directory on a local disk."
            ) from error
        self._recorded_cards: set[tuple[str, int]] = set()
        self._delivered_sizes: dict[Path, int] = {}  # of the open segment
        self._retention_due_at, self._new_passed_bytes = -math.inf, 0
        self._flush_requests: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._delivery_thread = threading.Thread(target=self._run_delivery_loop, daemon=True)
        self._delivery_thread.start()
        threading.Thread(target=self._run_sync_loop, daemon=True).start()

    def record_row(self, row: results.Row) -> None:
        """On return the row survives a kill; within a second, also a power cut."""
        try:
            self._spool.append_row(row)
        except OSError as error:
            self.failure_count += 1
            raise StorageError(
                f"Cannot record the inspection in {self._spool.directory}: {error.strerror}."
            ) from error

    def record_file(self, relative_path: str, data: bytes) -> bool:
        """Spools a file for `root`/`relative_path`. Returns False if the disk has no room."""
        is_passed_image = relative_path.startswith(PASSED_DIRECTORY)
        min_free_bytes = _MIN_FREE_BYTES_FOR_PASSED if is_passed_image else _MIN_FREE_BYTES
        with suppress(OSError, StorageError):
            if shutil.disk_usage(self._spool.directory).free - len(data) >= min_free_bytes:
                self._spool.add_file(relative_path, data)
                return True
        self.failure_count += 1
        return False

    def record_model_card(self, category: str, version: int, card_json: bytes) -> None:
        """Stores a model's model.json beside its results, once."""
        path = f"{results.get_card_directory('.', category, version)}/model.json"
        if (category, version) not in self._recorded_cards and self.record_file(path, card_json):
            self._recorded_cards.add((category, version))

    def flush(self, timeout: float) -> bool:
        """Waits until all that is spooled has been delivered. Returns False on timeout."""
        self._flush_requests.put(delivered := threading.Event())
        return delivered.wait(timeout)

    def close(self, timeout: float = _CLOSE_TIMEOUT_SECONDS) -> None:
        """Delivers what it can. The rest stays in the spool for the next recorder."""
        self._spool.seal_segment()
        self._spool.sync_rows()
        self._closing.set()
        self._flush_requests.put(threading.Event())
        self._delivery_thread.join(timeout)
        if self._delivery_thread.is_alive() or self.last_error:
            log.warning(
                "Undelivered results stay in %s until the next start.",
                self._spool.directory.parent,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_sync_loop(self) -> None:
        """Separate from delivery, which blocks while the storage hangs."""
        while not self._closing.wait(_DELIVERY_INTERVAL_SECONDS):
            with suppress(OSError):
                self._spool.sync_rows()

    def _run_delivery_loop(self) -> None:
        waiters: list[threading.Event] = []
        has_backlog = True
        with closing(self._spool):
            while True:
                with suppress(queue.Empty):
                    waiters.append(
                        self._flush_requests.get(not has_backlog, _DELIVERY_INTERVAL_SECONDS)
                    )
                is_closing = self._closing.is_set()
                try:
                    has_backlog = not self._deliver_spools()
                    self._apply_retention_if_due()
                    self.last_error = None
                except Exception as error:
                    has_backlog = False
                    self._report_error(error)
                while waiters and not has_backlog and not self.last_error:
                    waiters.pop().set()
                if is_closing and not has_backlog:
                    return

    def _report_error(self, error: Exception) -> None:
        message = filesystem.redact_credentials(describe_error(error))
        if self.last_error is None:
            log.error("Results stay in the spool until they can be written: %s", message)
        self.failure_count += 1
        self.last_error = message

    def _deliver_spools(self) -> bool:
        """Returns whether nothing is left to deliver."""
        is_complete = self._deliver_spool(self._spool)
        for orphan in self._spool.iterate_orphans():
            with closing(orphan):
                is_complete &= self._deliver_spool(orphan)
        return is_complete

    def _deliver_spool(self, spool: Spool) -> bool:
        """Files go first, so that a visible row has its image; rows go even if files fail."""
        segments = spool.list_segments()
        try:
            return self._deliver_files(spool)
        finally:
            for segment in segments:
                if self._delivered_sizes.get(segment.path) != segment.size:
                    results.append_rows(self._root, segment.read_rows(), segment.path.stem)
                    self._delivered_sizes[segment.path] = segment.size
                if segment.is_sealed:
                    segment.path.unlink()
                    del self._delivered_sizes[segment.path]

    def _deliver_files(self, spool: Spool) -> bool:
        """Stops after one interval, so that a backlog of images does not delay rows."""
        deadline = time.monotonic() + _DELIVERY_INTERVAL_SECONDS
        for relative_path, path in spool.iterate_files():
            uri, size = f"{self._root}/{relative_path}", path.stat().st_size
            if size > _MAX_BUFFERED_FILE_BYTES:
                filesystem.upload_file(path, uri)
            else:
                filesystem.write_bytes(uri, path.read_bytes(), durable=False)
            path.unlink()
            if relative_path.startswith(PASSED_DIRECTORY):
                self._new_passed_bytes += size
            if time.monotonic() > deadline:
                return False
        return True

    def _apply_retention_if_due(self) -> None:
        if self._retention and (
            time.monotonic() >= self._retention_due_at
            or self._new_passed_bytes > self._retention.max_passed_bytes / 10
        ):
            self._retention_due_at = time.monotonic() + _RETENTION_INTERVAL_SECONDS
            self._new_passed_bytes = 0
            apply_retention(self._root, self._retention)
