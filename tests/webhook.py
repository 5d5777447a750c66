"""A webhook receiver on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def serve_http(handler_class):
    """Yields the base URL of a server that runs `handler_class` on a thread."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler_class) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def run_webhook():
    """Yields `url`, the accepted `events` and their `headers`.

    Each status appended to `failures` answers one request.
    """
    webhook = SimpleNamespace(events=[], headers=[], failures=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = webhook.failures.pop(0) if webhook.failures else 204
            if status == 204:
                webhook.events.append(event)
                webhook.headers.append(self.headers)
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with serve_http(Handler) as url:
        webhook.url = f"{url}/secret-path"
        yield webhook
