"""Delivers a sink's outbox in order, in a thread, and retries until the sink accepts it."""

import logging
import threading
from typing import Protocol

from faultline.edge.journal import Journal, Message
from faultline.errors import describe_error

_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.25, 5.0
log = logging.getLogger(__name__)


class Sink(Protocol):
    name: str  # identifies the outbox
    max_batch_size: int
    batch_interval_seconds: float  # the delay after a batch that was not full

    def send_messages(self, messages: list[Message]) -> None:
        """Returns when all are delivered. After an exception, the same ones are sent again."""


class Delivery:
    def __init__(self, journal: Journal, sink: Sink) -> None:
        self._journal, self._sink = journal, sink
        self._has_messages, self._draining = threading.Event(), threading.Event()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run_delivery_loop, daemon=True)
        self._thread.start()

    def notify(self) -> None:
        """Call it after appending to the outbox."""
        self._has_messages.set()

    def close(self, timeout: float = 3.0) -> None:
        """Delivers for up to `timeout` more seconds. The rest stays in the outbox."""
        self._draining.set()
        self.notify()
        self._thread.join(timeout)
        self._stopped.set()

    def _run_delivery_loop(self) -> None:
        retry_seconds = 0.0
        while not self._stopped.wait(retry_seconds):
            self._has_messages.clear()
            is_draining = self._draining.is_set()
            try:
                message_count = self._deliver_batch()
            except Exception as error:  # each library has its own exception types
                if not retry_seconds and not self._stopped.is_set():
                    log.warning("Queueing for %s. %s", self._sink.name, describe_error(error))
                retry_seconds = min(max(2 * retry_seconds, _MIN_RETRY_SECONDS), _MAX_RETRY_SECONDS)
                continue
            if retry_seconds:
                log.info("Delivery to %s has resumed.", self._sink.name)
            retry_seconds = 0.0
            if not message_count:
                if is_draining:
                    return
                self._has_messages.wait()
            elif message_count < self._sink.max_batch_size:
                self._draining.wait(self._sink.batch_interval_seconds)

    def _deliver_batch(self) -> int:
        if messages := self._journal.read_outbox(self._sink.name, self._sink.max_batch_size):
            self._sink.send_messages(list(messages.values()))
            self._journal.acknowledge_messages(self._sink.name, max(messages))
        return len(messages)
