"""The sinks for the results directory and for a webhook."""

from datetime import date, datetime

from faultline import filesystem
from faultline.edge.journal import Message
from faultline.errors import StorageError, UsageError
from faultline.notifications import post_json
from faultline.storage import results
from faultline.storage.parquet import decode_parquet_column
from faultline.storage.recorder import Recorder

PART_PREFIX = "watch"
_FLUSH_TIMEOUT_SECONDS = 10.0


class ResultsSink:
    """Writes each message as one row, even if it is sent again after a kill."""

    name, max_batch_size, batch_interval_seconds = "results", 500, 1.0

    def __init__(self, recorder: Recorder, root: str) -> None:
        self._recorder, self._root = recorder, root
        # The IDs of the latest batch that the recorder has. None before the first batch.
        self._recorded_ids: set[str] | None = None

    def send_messages(self, messages: list[Message]) -> None:
        if self._recorded_ids is None:
            self._flush_recorder()  # delivers the spool of a killed process
            self._recorded_ids = self._find_stored_ids(messages)
        for message in messages:
            if message["id"] not in self._recorded_ids:
                self._recorder.record_row(_parse_row(message))
                self._recorded_ids.add(message["id"])
        self._flush_recorder()
        self._recorded_ids = {message["id"] for message in messages}

    def _flush_recorder(self) -> None:
        if not self._recorder.flush(_FLUSH_TIMEOUT_SECONDS):
            raise StorageError(
                self._recorder.last_error
                or f"Writing results took more than {_FLUSH_TIMEOUT_SECONDS:g} s."
            )

    def _find_stored_ids(self, messages: list[Message]) -> set[str]:
        ids, stored_ids = {message["id"] for message in messages}, set()
        for day in {message["day"] for message in messages}:
            for part in results.list_partition_parts(f"{self._root}/day={day}"):
                if f"-{PART_PREFIX}-" in part.uri:
                    data = filesystem.read_bytes(part.uri)
                    stored_ids |= ids.intersection(decode_parquet_column(data, "id"))
        return stored_ids


class WebhookSink:
    name, max_batch_size, batch_interval_seconds = "webhook", 1, 0.0

    def __init__(self, url: str) -> None:
        if not url.startswith(("http://", "https://")):
            raise UsageError("--webhook must be a URL that starts with http:// or https://.")
        self._url = url

    def send_messages(self, messages: list[Message]) -> None:
        for message in messages:
            post_json(self._url, message, retry=False)


def _parse_row(message: Message) -> results.Row:
    times = {name: datetime.fromisoformat(message[name]) for name in ("scored_at", "taken_at")}
    return message | times | {"day": date.fromisoformat(message["day"])}
