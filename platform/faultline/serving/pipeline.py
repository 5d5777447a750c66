"""From an upload to a recorded verdict. Both servers run it; it needs no Ray, MLflow or DuckDB."""

import asyncio
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from faultline.config import Config
from faultline.errors import ImageError
from faultline.hashing import compute_sha256
from faultline.images.decode import DecodedImage, Size, open_header, to_jpeg
from faultline.inspection.inspector import Inspector
from faultline.inspection.overlay import render_overlay
from faultline.inspection.result import Inspection
from faultline.serving.metrics import Metrics, build_model_gauges
from faultline.serving.model_source import ModelSource, ServedModel
from faultline.serving.raw_frames import FrameFormat, encode_raw_frame
from faultline.storage import results
from faultline.storage.recorded_images import Retention, get_recorded_image_path
from faultline.storage.recorder import Recorder

Job = tuple[Inspector, DecodedImage]
_MAX_FILE_NAME_LENGTH = 200
_LARGE_IMAGE_PIXELS = 32_000_000


class Upload(NamedTuple):
    file_name: str
    data: bytes
    frame_format: FrameFormat | None = None  # None for an image file


@dataclass(frozen=True)
class RecordedInspection:
    model: ServedModel
    image: bytes
    inspection: Inspection
    error: ImageError | None
    row: results.Row

    @cached_property
    def overlay_jpeg(self) -> bytes:
        return to_jpeg(render_overlay(self.model.inspector, self.image, self.inspection))


class InspectionPipeline:
    def __init__(
        self, models: ModelSource, results_uri: str, config: Config, token_sha256: str | None
    ) -> None:
        settings = config.serve
        self.models, self.settings, self.device = models, settings, config.runtime.device
        self.token_sha256 = token_sha256
        self.metrics = Metrics()
        retention = Retention(settings.retention_days, settings.max_passed_megabytes * 2**20)
        self.recorder = Recorder(results_uri, retention)
        # Ray Serve replaces this with a function that batches the jobs of concurrent requests.
        self.submit_job: Callable[[Job], Awaitable[Inspection]] = self._run_single_job
        # Not asyncio's default executor: calls to a storage that hangs can occupy all its threads.
        self._decode_executor = ThreadPoolExecutor(
            config.runtime.threads or os.cpu_count(), "decode"
        )
        self._inference_executor = ThreadPoolExecutor(1, "inference")
        self._spool_executor = ThreadPoolExecutor(1, "spool")
        self._overlay_executor = ThreadPoolExecutor(1, "overlay")
        # One thread bounds their memory, and leaves the other threads to ordinary images.
        self._large_image_executor = ThreadPoolExecutor(1, "large-image")

    async def inspect_image(
        self, model: ServedModel, image: bytes
    ) -> tuple[Inspection, ImageError | None]:
        """Inspects without recording. Also returns the error of an image that does not decode."""
        size = await _run_in(self._decode_executor, _read_image_size, image)
        decoded = await self.run_in_decoder(size, model.inspector.decode_image, image)
        if isinstance(decoded, ImageError):
            return Inspection.from_error(decoded), decoded
        return await self.submit_job((model.inspector, decoded)), None

    async def inspect_and_record(
        self, model: ServedModel, upload: Upload, columns: Mapping[str, str | None]
    ) -> RecordedInspection:
        """Records the row. Call `record_images` once the response has been sent."""
        started_at, image = time.perf_counter(), upload.data
        error: ImageError | None
        try:
            if frame_format := upload.frame_format:
                size = frame_format.width, frame_format.height
                image = await self.run_in_decoder(size, encode_raw_frame, image, frame_format)
        except ImageError as frame_error:
            inspection, error = Inspection.from_error(frame_error), frame_error
            digest = await _run_in(self._decode_executor, compute_sha256, image)
        else:
            (inspection, error), digest = await asyncio.gather(
                self.inspect_image(model, image),
                _run_in(self._decode_executor, compute_sha256, image),
            )
        uri = f"online:{uuid.uuid4().hex}/{upload.file_name[:_MAX_FILE_NAME_LENGTH]}"
        row = results.make_row(uri, model.category, model.version_number, digest, inspection)
        row |= columns
        if inspection.verdict in ("review", "reject"):
            row["overlay"] = results.get_overlay_path(row)
        self.recorder.record_row(row)
        seconds = time.perf_counter() - started_at
        self.metrics.record_inspection(model.category, inspection.verdict, seconds)
        return RecordedInspection(model, image, inspection, error, row)

    async def record_images(self, records: list[RecordedInspection]) -> None:
        """The request keeps its share of the upload budget meanwhile, which bounds the backlog."""
        for record in records:
            await _run_in(self._spool_executor, self._record_image, record)
        for record in records:
            if record.row.get("overlay"):
                is_large = _is_large(record.inspection.size)
                executor = self._large_image_executor if is_large else self._overlay_executor
                await _run_in(executor, self._record_overlay, record)

    async def run_batch(self, jobs: list[Job]) -> list[Inspection]:
        return await _run_in(self._inference_executor, _inspect_jobs, jobs)

    async def run_in_decoder[*Arguments, Value](
        self, size: Size, function: Callable[[*Arguments], Value], *arguments: *Arguments
    ) -> Value:
        """Runs work that holds an image of `size` in memory at full resolution."""
        executor = self._large_image_executor if _is_large(size) else self._decode_executor
        return await _run_in(executor, function, *arguments)

    def get_readiness_error(self) -> str | None:
        """Why no inspection can succeed. Probes need no token, so this names no model or path."""
        statuses = self.models.get_statuses().values()
        if statuses and all(status.version is None for status in statuses):
            return "No champion can be loaded. GET /v1/models gives the errors."
        return None

    def list_problems(self) -> list[str]:
        """What an operator should know now."""
        problems = [status.error for status in self.models.get_statuses().values() if status.error]
        if error := self.recorder.last_error:
            problems.append(f"Results stay in the spool until they can be written: {error}")
        return problems

    async def collect_metrics(self) -> list[Metric]:
        return [
            *self.metrics.registry.collect(),
            *build_model_gauges(self.models.get_statuses()),
            GaugeMetricFamily(
                "faultline_recording_failures",
                "Writes of online results that failed.",
                self.recorder.failure_count,
            ),
        ]

    def close(self) -> None:
        self.models.close()
        self.recorder.close()

    async def _run_single_job(self, job: Job) -> Inspection:
        return (await self.run_batch([job]))[0]

    def _record_image(self, record: RecordedInspection) -> None:
        model, verdict = record.model, record.inspection.verdict
        self.recorder.record_model_card(model.category, model.version_number, model.card_json)
        if verdict != "error" and (verdict != "pass" or self.settings.max_passed_megabytes):
            self.recorder.record_file(get_recorded_image_path(record.row), record.image)

    def _record_overlay(self, record: RecordedInspection) -> None:
        self.recorder.record_file(record.row["overlay"], record.overlay_jpeg)


async def _run_in[*Arguments, Value](
    executor: Executor, function: Callable[[*Arguments], Value], *arguments: *Arguments
) -> Value:
    return await asyncio.get_running_loop().run_in_executor(executor, function, *arguments)


def _is_large(size: Size) -> bool:
    return size[0] * size[1] > _LARGE_IMAGE_PIXELS


def _read_image_size(data: bytes) -> Size:
    """From the header alone. If Pillow cannot read it, assumes one pixel for each byte."""
    try:
        return open_header(data).size
    except Exception:  # the decoder reports the error, or has another reader for the file
        return len(data), 1


def _inspect_jobs(jobs: list[Job]) -> list[Inspection]:
    """Groups the jobs by inspector, and returns their inspections in the order of `jobs`."""
    indices_by_inspector: dict[Inspector, list[int]] = defaultdict(list)
    for index, (inspector, _) in enumerate(jobs):
        indices_by_inspector[inspector].append(index)
    inspections: dict[int, Inspection] = {}
    for inspector, indices in indices_by_inspector.items():
        images = [jobs[index][1] for index in indices]
        inspections |= zip(indices, inspector.inspect_decoded(images), strict=True)
    return [inspections[index] for index in range(len(jobs))]
