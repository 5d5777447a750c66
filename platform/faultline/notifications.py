"""Webhook alerts: one for each event, stored until the webhook accepts it."""

import base64
import json
import logging
import time
import urllib.request
from collections.abc import Mapping
from datetime import UTC, datetime
from http.client import HTTPException
from urllib.parse import unquote, urlsplit

from faultline import filesystem
from faultline.errors import FaultlineError, StorageError
from faultline.hashing import hash_values

_TIMEOUT_SECONDS = 5.0
_RETRY_DELAYS_SECONDS = (0.5, 1.0)
_COOLDOWN_SECONDS = 30.0  # after a failed delivery, so that many events wait for one timeout
log = logging.getLogger(__name__)


class WebhookError(FaultlineError):
    """A webhook did not accept a request. The message omits the URL's path, which is a secret."""


def post_json(url: str, payload: Mapping[str, object], *, retry: bool = True) -> None:
    """POSTs `payload`, up to 3 times with `retry`. Raises WebhookError without a 2xx response."""
    # No redirect handler: it would repeat the POST as a GET, without the body.
    opener = urllib.request.OpenerDirector()
    for handler in (
        urllib.request.ProxyHandler(),
        urllib.request.HTTPHandler(),
        urllib.request.HTTPSHandler(),
    ):
        opener.add_handler(handler)
    request = _build_request(url, payload)
    for delay in (0.0, *_RETRY_DELAYS_SECONDS) if retry else (0.0,):
        time.sleep(delay)
        try:
            with opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
                if 200 <= response.status < 300:
                    return
                reason = f"HTTP status {response.status}"
        except OSError as error:
            reason = str(getattr(error, "reason", error))
        except (HTTPException, ValueError) as error:  # their messages quote the URL
            reason = type(error).__name__
    raise WebhookError(f"The webhook at {urlsplit(url).hostname} failed: {reason}.")


def _build_request(url: str, payload: Mapping[str, object]) -> urllib.request.Request:
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise WebhookError("The webhook must be an http:// or https:// URL with a host.")
    headers = {"Content-Type": "application/json", "User-Agent": "faultline"}
    if parts.username is not None:
        credentials = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["Authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"
    return urllib.request.Request(
        parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(),
        json.dumps(payload, default=str).encode(),
        headers,
    )


class Notifier:
    """Sends events to `webhook`. With None it does nothing. No failure reaches the caller.

    An event is identified by its `kind` and `subject`, and is active from `send_event` until
    `resolve_event`. `state_directory` holds the active events and the undelivered ones.
    """

    def __init__(self, webhook: str | None, state_directory: str) -> None:
        self._webhook, self._directory = webhook, state_directory
        self._retry_at = 0.0

    def send_event(
        self,
        kind: str,
        subject: str,
        message: str,
        onset: datetime | None = None,
        details: Mapping[str, object] | None = None,
    ) -> None:
        """Sends the event unless it is already active. `onset` defaults to the current time."""
        if not self._webhook:
            return
        now = datetime.now(UTC)
        payload = {
            "id": hash_values(kind, subject, now.isoformat()),
            "event": kind,
            "subject": filesystem.redact_credentials(subject),
            "text": filesystem.redact_credentials(message),
            "onset": (onset or now).astimezone(UTC).isoformat(),
            "details": dict(details or {}),
        }
        try:
            if filesystem.write_if_absent(self._get_marker_uri(kind, subject), b""):
                filesystem.write_bytes(
                    f"{self._directory}/outbox/{now:%Y%m%dT%H%M%S%f}-{payload['id']}.json",
                    json.dumps(payload, default=str).encode(),
                )
        except StorageError as error:  # a storage outage is itself worth an alert
            log.warning("The alert cannot be stored, so it may be sent again: %s", error)
            self._deliver_payload(payload)
            return
        self.flush_outbox()

    def resolve_event(self, kind: str, subject: str) -> None:
        """Ends the event, so that its next occurrence is sent."""
        if self._webhook:
            try:
                filesystem.remove_file(self._get_marker_uri(kind, subject))
            except StorageError as error:
                log.warning("%s", error)

    def flush_outbox(self) -> None:
        """Sends the undelivered events, oldest first, up to the first failure."""
        if not self._webhook:
            return
        try:
            for file in sorted(filesystem.walk_files(f"{self._directory}/outbox")):
                if file.uri.endswith(".json") and (payload := filesystem.read_json(file.uri)):
                    if not self._deliver_payload(payload):
                        return
                    filesystem.remove_file(file.uri)
        except (StorageError, ValueError) as error:
            log.warning("The alerts in %s/outbox cannot be read: %s", self._directory, error)

    def _deliver_payload(self, payload: Mapping[str, object]) -> bool:
        if not self._webhook or time.monotonic() < self._retry_at:
            return False
        try:
            post_json(self._webhook, payload)
        except WebhookError as error:
            log.warning("An alert was not delivered to notify.webhook. %s", error)
            self._retry_at = time.monotonic() + _COOLDOWN_SECONDS
            return False
        return True

    def _get_marker_uri(self, kind: str, subject: str) -> str:
        return f"{self._directory}/active/{hash_values(kind, subject)}"
