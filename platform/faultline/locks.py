"""Exclusive locks: a file lock on a local disk, a renewed lease in a bucket."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from faultline import filesystem
from faultline.errors import StorageError

LEASE_SECONDS = 20.0  # a lease that is not renewed for this long has expired
_WAITING_MESSAGE = "Waiting for another run that holds %s"
log = logging.getLogger(__name__)


@contextmanager
def acquire_lock(uri: str) -> Iterator[Callable[[], None]]:
    """Blocks until acquired. Yields a function that raises if the lock was lost since."""
    if not filesystem.is_local(uri):
        with _hold_lease(uri) as check:
            yield check
        return
    from filelock import FileLock, Timeout

    Path(uri).parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(uri)  # the kernel releases it when the process exits
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.warning(_WAITING_MESSAGE, uri)
        lock.acquire()
    try:
        yield lambda: None
    finally:
        lock.release()


@contextmanager
def _hold_lease(directory: str) -> Iterator[Callable[[], None]]:
    """The highest-numbered object is the lease. Rewriting renews it; emptying releases it."""
    generation = _acquire_lease(directory)
    lease_uri, released = f"{directory}/{generation}", threading.Event()
    filesystem.remove_file(f"{directory}/{generation - 10}")

    def renew_lease() -> None:
        while not released.wait(LEASE_SECONDS / 5):
            with suppress(StorageError):
                filesystem.write_bytes(lease_uri, uuid.uuid4().bytes)

    def check_lease() -> None:
        if _get_latest_generation(directory) != generation:
            raise StorageError(
                f"Another run took over the lease on {filesystem.redact_credentials(directory)}: "
                f"it was not renewed within {LEASE_SECONDS:g} s."
            )

    renewal_thread = threading.Thread(target=renew_lease, daemon=True)
    renewal_thread.start()
    try:
        yield check_lease
    finally:
        released.set()
        renewal_thread.join()
        with suppress(StorageError):
            filesystem.write_bytes(lease_uri, b"")


def _acquire_lease(directory: str) -> int:
    last_heartbeat, last_change = None, 0.0
    while True:
        generation = _get_latest_generation(directory)
        heartbeat = filesystem.read_bytes(f"{directory}/{generation}") if generation else b""
        if heartbeat != last_heartbeat:
            if heartbeat and last_heartbeat is None:
                log.warning(_WAITING_MESSAGE, filesystem.redact_credentials(directory))
            last_heartbeat, last_change = heartbeat, time.monotonic()
        is_free = not heartbeat or time.monotonic() - last_change > LEASE_SECONDS
        if is_free and filesystem.write_if_absent(
            f"{directory}/{generation + 1}", uuid.uuid4().bytes
        ):
            return generation + 1
        time.sleep(0.5)


def _get_latest_generation(directory: str) -> int:
    return max(
        (int(entry.uri.rpartition("/")[2]) for entry in filesystem.walk_files(directory)), default=0
    )
