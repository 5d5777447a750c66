"""`faultline watch`: inspects each file of a hot folder once, and delivers the results."""

import logging
import os
import socket
from collections import Counter
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path, PurePath

from faultline import filesystem
from faultline.config import Config
from faultline.datasets.path_pattern import PathPattern
from faultline.edge.delivery import Delivery, Sink
from faultline.edge.hot_folder import CompletedFile, HotFolder
from faultline.edge.journal import Journal
from faultline.edge.mqtt import BrokerAddress, MqttSink
from faultline.edge.sinks import PART_PREFIX, ResultsSink, WebhookSink
from faultline.errors import ImageError, UsageError, describe_error
from faultline.hashing import compute_sha256, hash_values
from faultline.images.decode import decode_image, to_jpeg
from faultline.inspection.overlay import render_overlay
from faultline.inspection.result import Inspection
from faultline.storage import results
from faultline.storage.exported_model import ExportedModel, ModelFollower
from faultline.storage.recorder import Recorder
from faultline.storage.spool import get_state_directory

log = logging.getLogger(__name__)


class Watcher(ExitStack):
    """Starts its threads on construction. Leaving the context stops them."""

    def __init__(
        self,
        directory: str,
        model_directory: str,
        results_directory: str,
        config: Config,
        mqtt_url: str | None = None,
        webhook_url: str | None = None,
    ) -> None:
        super().__init__()
        self.directory = filesystem.normalize_uri(directory)
        self.results_directory = filesystem.normalize_uri(results_directory)
        self.verdict_counts: Counter[str] = Counter()
        _validate_directories(self.directory, self.results_directory)
        self._pattern = PathPattern(config.archive.pattern)
        self._run_id = f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}"[:-3]
        default_topic = f"faultline/{filesystem.escape_name(PurePath(self.directory).name)}"
        broker = BrokerAddress.from_url(mqtt_url, default_topic) if mqtt_url else None
        sinks: list[Sink] = [WebhookSink(webhook_url)] if webhook_url else []
        journal_path = _get_journal_path(self.directory, self.results_directory)

        with ExitStack() as stack:
            self._models = stack.enter_context(ModelFollower(model_directory, config.runtime))
            self._journal = stack.enter_context(Journal(journal_path))
            stack.callback(self._log_undelivered)
            self._recorder = stack.enter_context(
                Recorder(self.results_directory, part_prefix=PART_PREFIX)
            )
            if broker:
                client_id = f"faultline{hash_values(socket.gethostname(), str(journal_path))[:14]}"
                sinks.insert(0, stack.enter_context(MqttSink(broker, client_id)))
            sinks.append(ResultsSink(self._recorder, self.results_directory))
            self._deliveries = {sink.name: Delivery(self._journal, sink) for sink in sinks}
            for delivery in self._deliveries.values():
                stack.callback(delivery.close)
            self._hot_folder = stack.enter_context(
                HotFolder(self.directory, self._journal.is_processed, self.results_directory)
            )
            self.push(stack.pop_all())
        model = self._models.current
        log.info("Watching %s with version %d of %r.", directory, model.version, model.category)

    def process_next_file(self, timeout: float) -> results.Row | None:
        """Returns the new result row, or None if no file got a verdict."""
        if (file := self._hot_folder.wait_for_file(timeout)) is None:
            return None
        content = compute_sha256(file.data) if isinstance(file.data, bytes) else None
        if self._journal.has_content(file.info, content):  # only its metadata changed
            self._journal.commit_file(file.info, content)
            self._hot_folder.finish_file(file)
            return None

        model = self._models.current
        inspection, columns = self._inspect_file(file, model)
        if inspection.verdict == "error" and not file.is_final and not _is_decodable(file.data):
            self._hot_folder.postpone_file(file)
            return None
        row = self._make_row(file, content, model, inspection) | columns
        self._journal.commit_file(file.info, content, row, self._deliveries)
        for delivery in self._deliveries.values():
            delivery.notify()
        self._hot_folder.finish_file(file)
        self.verdict_counts[inspection.verdict] += 1

        self._recorder.record_model_card(model.category, model.version, model.card_json)
        if row["overlay"] and isinstance(file.data, bytes):
            overlay = render_overlay(model.inspector, file.data, inspection)
            self._recorder.record_file(row["overlay"], to_jpeg(overlay))
        return row

    def _inspect_file(
        self, file: CompletedFile, model: ExportedModel
    ) -> tuple[Inspection, dict[str, str]]:
        """Returns the inspection, and the columns that archive.pattern reads from the path."""
        relative_path = PurePath(
            results.escape_non_utf8(os.path.relpath(file.info.uri, self.directory))
        )
        columns: dict[str, str] = {}
        try:
            columns = self._pattern.parse_path(relative_path.as_posix(), model.category).columns
            if isinstance(file.data, ImageError):
                raise file.data
            return model.inspector.inspect(file.data), columns
        except Exception as error:  # one file must not stop the line, now or after each restart
            return Inspection.from_error(describe_error(error)), columns

    def _make_row(
        self, file: CompletedFile, content: str | None, model: ExportedModel, inspection: Inspection
    ) -> results.Row:
        row = results.make_row(file.info.uri, model.category, model.version, content, inspection)
        taken_at = datetime.fromtimestamp(file.info.modified, UTC)
        # A camera may write the same bytes to the same path again, after other ones.
        row["id"] = hash_values(row["id"], file.info.version_token)
        row |= {"run": self._run_id, "stamp": file.info.version_token}
        row |= {"taken_at": taken_at, "day": taken_at.date()}
        has_overlay = inspection.verdict in ("review", "reject")
        return row | {"overlay": results.get_overlay_path(row) if has_overlay else None}

    def _log_undelivered(self) -> None:
        for sink_name, count in self._journal.count_undelivered().items():
            log.warning(
                "Messages that stay queued for %s until the next start: %d", sink_name, count
            )


def _validate_directories(directory: str, results_directory: str) -> None:
    if not os.path.isdir(directory):
        raise UsageError(
            "DIRECTORY must be an existing local or mounted directory, got "
            f"{filesystem.redact_credentials(directory)}."
        )
    if os.path.realpath(directory) == os.path.realpath(results_directory):
        raise UsageError(f"--out must differ from the watched directory, {directory}.")


def _get_journal_path(directory: str, results_directory: str) -> Path:
    """In the results directory if that is local, so that both are moved or deleted together."""
    directory = os.path.realpath(directory)
    if filesystem.is_local(results_directory):
        return Path(results_directory) / "_watch" / f"{hash_values(directory)}.sqlite"
    return get_state_directory() / "watch" / f"{hash_values(directory, results_directory)}.sqlite"


def _is_decodable(data: bytes | ImageError) -> bool:
    """Distinguishes a complete image that the model refuses from a partly written file."""
    if isinstance(data, ImageError):
        return False
    try:
        decode_image(data)
    except ImageError:
        return False
    return True
