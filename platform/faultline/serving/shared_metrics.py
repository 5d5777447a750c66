"""The metrics that come from the home: other replicas' snapshots, and drift."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from faultline import filesystem
from faultline.errors import FaultlineError
from faultline.evaluation.drift import ALARMS
from faultline.reporting.monitoring import CameraDrift
from faultline.serving.metrics import Metrics

MAX_DRIFT_CAMERAS = 200  # clients choose the camera labels
_SNAPSHOT_INTERVAL_SECONDS = 2.0
_SNAPSHOT_TTL_SECONDS = 60.0
_READ_TIMEOUT_SECONDS = 3.0


class SharedMetrics:
    """Each replica writes a snapshot to `directory`, so that any one can report for all."""

    def __init__(
        self, metrics: Metrics, directory: str, detect_drift: Callable[[], Sequence[CameraDrift]]
    ) -> None:
        self._metrics, self._directory, self._detect_drift = metrics, directory, detect_drift
        self._snapshot_uri = f"{directory}/{metrics.replica_id}.prom"
        self._snapshots: list[Metric] = []
        self._drift_gauges = build_drift_gauges([])
        self._reader = ThreadPoolExecutor(1, "metrics")
        self._pending_read: Future[None] | None = None
        self._stopped = threading.Event()
        self._writer = threading.Thread(target=self._run_snapshot_loop, daemon=True)
        self._writer.start()

    async def collect_families(self) -> list[Metric]:
        """While the storage fails or hangs, returns the values that were read last."""
        if self._pending_read is None or self._pending_read.done():
            self._pending_read = self._reader.submit(self._read_storage)
        read = asyncio.wrap_future(self._pending_read)
        await asyncio.wait([read], timeout=_READ_TIMEOUT_SECONDS)
        return [*self._snapshots, *self._drift_gauges]

    def close(self) -> None:
        self._stopped.set()
        self._reader.shutdown(wait=False)
        self._writer.join(_READ_TIMEOUT_SECONDS)

    def _run_snapshot_loop(self) -> None:
        while not self._stopped.wait(_SNAPSHOT_INTERVAL_SECONDS):
            with suppress(FaultlineError, OSError):  # the recorder reports the outage
                snapshot = generate_latest(self._metrics.registry)
                filesystem.write_bytes(self._snapshot_uri, snapshot, durable=False)
        with suppress(FaultlineError):
            filesystem.remove_file(self._snapshot_uri)

    def _read_storage(self) -> None:
        with suppress(FaultlineError):
            self._snapshots = list(self._iterate_snapshots())
            self._drift_gauges = build_drift_gauges(self._detect_drift())

    def _iterate_snapshots(self) -> Iterator[Metric]:
        for file in filesystem.walk_files(self._directory):
            if time.time() - file.modified > _SNAPSHOT_TTL_SECONDS:
                filesystem.remove_file(file.uri)
            elif file.uri.endswith(".prom") and file.uri != self._snapshot_uri:
                with suppress(FileNotFoundError, ValueError):  # removed, or cut by a power cut
                    text = filesystem.read_bytes(file.uri).decode()
                    yield from text_string_to_metric_families(text)


def build_drift_gauges(cameras: Sequence[CameraDrift]) -> list[Metric]:
    """Series for at most MAX_DRIFT_CAMERAS cameras, those in alarm first, and counts of all."""
    by_camera = GaugeMetricFamily(
        "faultline_drift",
        "1 while a camera is in that state.",
        labels=["category", "camera", "state"],
    )
    for camera in sorted(cameras, key=lambda camera: camera.state not in ALARMS)[
        :MAX_DRIFT_CAMERAS
    ]:
        for state in ALARMS:
            by_camera.add_metric([camera.category, camera.camera, state], camera.state == state)
    totals = GaugeMetricFamily(
        "faultline_drift_cameras", "The number of cameras in that state.", labels=["state"]
    )
    counts = Counter(camera.state for camera in cameras)
    for state in ALARMS:
        totals.add_metric([state], counts[state])
    return [by_camera, totals]
