"""The sink for an MQTT broker: verdicts with QoS 1, and a retained status with a last will."""

import json
import logging
import os
import socket
import threading
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from faultline.edge.journal import Message
from faultline.errors import FaultlineError, UsageError
from faultline.filesystem import redact_credentials

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_KEEPALIVE_SECONDS = 10  # the broker publishes the last will after 1.5 times this
_MAX_RECONNECT_SECONDS = 4
_CLOSE_TIMEOUT_SECONDS = 2.0
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BrokerAddress:
    host: str
    port: int
    topic: str
    uses_tls: bool
    username: str | None
    password: str | None = field(repr=False)

    @classmethod
    def from_url(cls, url: str, default_topic: str) -> "BrokerAddress":
        """Parses `mqtt[s]://[USER[:PASSWORD]@]HOST[:PORT][/TOPIC]`."""
        try:
            parts = urlsplit(url)
            port = parts.port or _DEFAULT_PORTS[parts.scheme]
            if parts.scheme not in _DEFAULT_PORTS or not parts.hostname or {"?", "#"} & set(url):
                raise ValueError
        except (KeyError, ValueError):
            raise UsageError(
                "--mqtt must be mqtt://[USER:PASSWORD@]HOST[:PORT][/TOPIC] or mqtts://…, with "
                "any of / ? # in a user name or password percent-encoded."
            ) from None
        topic = unquote(parts.path).strip("/") or default_topic
        if {"+", "#"} & set(topic) or topic.startswith("$") or not topic.isprintable():
            raise UsageError(
                "The topic of --mqtt must be printable, contain no + or #, and not start with $, "
                f"got {redact_credentials(topic)!r}."
            )
        password = unquote(parts.password or "") or os.environ.get("FAULTLINE_MQTT_PASSWORD")
        username = unquote(parts.username) if parts.username else None
        return cls(parts.hostname, port, topic, parts.scheme == "mqtts", username, password)


class MqttSink(AbstractContextManager["MqttSink"]):
    """Connects in the background, and reconnects for as long as it is open."""

    name, max_batch_size, batch_interval_seconds = "mqtt", 1, 0.0

    def __init__(self, address: BrokerAddress, client_id: str) -> None:
        self._address, self._status_topic = address, f"{address.topic}/status"
        self._state_changed = threading.Condition()
        self._acknowledged_ids: set[int] = set()
        self._is_closed = False
        self._last_problem: str | None = None
        self._client = client = Client(CallbackAPIVersion.VERSION2, client_id)
        if address.username:
            client.username_pw_set(address.username, address.password)
        if address.uses_tls:
            client.tls_set()
        client.will_set(self._status_topic, _encode_status("offline"), qos=1, retain=True)
        client.reconnect_delay_set(1, _MAX_RECONNECT_SECONDS)
        client.on_socket_open = _disable_nagle
        client.on_connect = self._handle_connect
        client.on_connect_fail = lambda *_: self._report_problem("cannot connect")
        client.on_disconnect = lambda *_: self._report_problem("the connection was lost")
        client.on_publish = self._handle_acknowledgement
        client.connect_async(address.host, address.port, _KEEPALIVE_SECONDS)
        client.loop_start()

    def __exit__(self, *_: object) -> None:
        with self._state_changed:
            self._is_closed = True
            self._state_changed.notify_all()
        if self._client.is_connected():
            # After a clean disconnect the broker does not publish the last will.
            with suppress(RuntimeError):
                self._publish_status("offline").wait_for_publish(_CLOSE_TIMEOUT_SECONDS)
        self._client.disconnect()
        self._client.loop_stop()

    def send_messages(self, messages: list[Message]) -> None:
        """Blocks until the broker acknowledges. paho retransmits after each reconnection."""
        for message in messages:
            with self._state_changed:
                self._acknowledged_ids.clear()
            packet_id = self._client.publish(self._address.topic, json.dumps(message), qos=1).mid
            with self._state_changed:
                while packet_id not in self._acknowledged_ids:
                    if self._is_closed:
                        raise FaultlineError("The MQTT connection is closed.")
                    self._state_changed.wait()

    def _publish_status(self, status: str) -> Any:
        return self._client.publish(self._status_topic, _encode_status(status), qos=1, retain=True)

    def _handle_connect(
        self, _client: Client, _data: Any, _flags: Any, reason: Any, _: Any
    ) -> None:
        if reason.is_failure:
            self._report_problem(f"the connection was refused: {reason}")
            return
        self._last_problem = None
        log.info("Publishing to %r on %s.", self._address.topic, self._address.host)
        self._publish_status("online")

    def _handle_acknowledgement(self, _client: Client, _data: Any, packet_id: int, *_: Any) -> None:
        with self._state_changed:
            self._acknowledged_ids.add(packet_id)
            self._state_changed.notify_all()

    def _report_problem(self, problem: str) -> None:
        """Logs the first problem of each outage."""
        if not self._last_problem and not self._is_closed:
            host, port = self._address.host, self._address.port
            log.warning("MQTT broker %s:%d: %s. Messages are queued.", host, port, problem)
        self._last_problem = problem


def _encode_status(status: str) -> str:
    return json.dumps({"status": status})


def _disable_nagle(_client: Client, _data: Any, connection: Any) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
