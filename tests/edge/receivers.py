"""Real receivers of `watch`'s messages, on loopback: Mosquitto, a subscriber and a webhook."""

import getpass
import json
import socket
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from tests.services import Server, find_free_port, wait_until


class Mosquitto(Server):
    def __init__(self, directory: Path):
        directory.mkdir(parents=True)
        self.port = find_free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        settings = [
            f"listener {self.port} 127.0.0.1",
            f"user {getpass.getuser()}",
            "allow_anonymous true",
            "set_tcp_nodelay true",
            "persistence true",  # a subscriber's session survives a restart
            f"persistence_location {directory}/",
        ]
        (directory / "mosquitto.conf").write_text("\n".join(settings) + "\n")
        command = ["mosquitto", "-c", directory / "mosquitto.conf"]
        super().__init__(command, directory / "log", self._accepts_connections)

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def _accepts_connections(self):
        socket.create_connection(("127.0.0.1", self.port)).close()
        return True


@contextmanager
def subscribe_to_all(broker, client_id="subscriber"):
    """Yields the `verdicts` and `statuses` received so far, in a persistent session."""
    received, subscribed = SimpleNamespace(verdicts=[], statuses=[]), threading.Event()

    def handle_message(_client, _data, message):
        payload = json.loads(message.payload)
        if "status" in payload:
            received.statuses.append(payload["status"])
        else:
            details = {"topic": message.topic, "qos": message.qos, "at": time.perf_counter()}
            received.verdicts.append(payload | details)

    client = Client(CallbackAPIVersion.VERSION2, client_id, clean_session=False)
    client.on_message, client.on_subscribe = handle_message, lambda *_: subscribed.set()
    client.reconnect_delay_set(1, 1)
    client.connect("127.0.0.1", broker.port)
    client.subscribe("#", qos=1)
    client.loop_start()
    try:
        wait_until(subscribed.is_set, 10)
        yield received
    finally:
        client.disconnect()
        client.loop_stop()


@contextmanager
def serve_webhook():
    """Yields its `url`, the `accepted` payloads, and the `status` that it responds with."""
    webhook = SimpleNamespace(status=200, accepted=[], refused_count=0)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if (status := webhook.status) == 200:
                webhook.accepted.append(payload)
            else:
                webhook.refused_count += 1
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        webhook.url = f"http://127.0.0.1:{server.server_port}/verdicts"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield webhook
        finally:
            server.shutdown()
