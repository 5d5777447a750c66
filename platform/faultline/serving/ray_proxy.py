"""Admission inside Ray Serve's HTTP proxy, which would otherwise buffer every body unchecked.

The proxy has no configuration of its own. It requests LIMITS_PATH from the application with the
client's headers, which also checks the client's token before any of its body is read.
"""

import asyncio
import json
import time
from collections.abc import Callable
from typing import Any

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from faultline.serving.admission import UploadBudget, UploadLimits, has_body, replay_body

LIMITS_PATH = "/v1/limits"
_LIMITS_TTL_SECONDS = 60.0
_BODY_HEADERS = (b"content-length", b"transfer-encoding", b"expect")


def create_middleware() -> list[Middleware]:
    """The callback that RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH names."""
    return [Middleware(ProxyAdmissionMiddleware)]


class ProxyAdmissionMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app, self._budget = app, UploadBudget()
        self._limits_by_credentials: dict[str, UploadLimits] = {}
        self._limits_expire_at = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not has_body(scope):
            await self._app(scope, receive, send)
        elif limits := await self._get_limits(scope, send):
            await self._budget.admit_request(self._forward_request, limits, scope, receive, send)

    async def _get_limits(self, scope: Scope, send: Send) -> UploadLimits | None:
        """Returns None if the application refuses the client, after relaying its response."""
        if time.monotonic() > self._limits_expire_at:
            self._limits_by_credentials.clear()
            self._limits_expire_at = time.monotonic() + _LIMITS_TTL_SECONDS
        credentials = Headers(scope=scope).get("authorization", "")
        if limits := self._limits_by_credentials.get(credentials):
            return limits
        start, *body_messages = await self._request_limits(scope)
        if start["status"] != 200:
            for message in (start, *body_messages):
                await send(message)
            return None
        limits = UploadLimits(**json.loads(b"".join(message["body"] for message in body_messages)))
        self._limits_by_credentials[credentials] = limits
        return limits

    async def _request_limits(self, scope: Scope) -> list[Message]:
        messages: list[Message] = []

        async def collect_message(message: Message) -> None:
            messages.append(message)

        changes = {
            "method": "GET",
            "path": LIMITS_PATH,
            "raw_path": LIMITS_PATH.encode(),
            "query_string": b"",
            "headers": [header for header in scope["headers"] if header[0] not in _BODY_HEADERS],
        }
        await self._app({**scope, **changes}, replay_body(None, None), collect_message)
        return messages

    async def _forward_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Hands over one chunk at a time: Serve reads eagerly, and copies all that it has read."""
        is_fetched = asyncio.Event()
        is_fetched.set()

        async def receive_after_fetch() -> Message:
            await is_fetched.wait()
            message = await receive()
            if not message.get("more_body"):
                return message
            is_fetched.clear()
            return _TrackedMessage(message, is_fetched.set)

        await self._app(scope, receive_after_fetch, send)


class _TrackedMessage(dict[str, Any]):
    """Calls `on_fetch` when Serve pickles it for the replica, which receives a plain dict."""

    def __init__(self, message: Message, on_fetch: Callable[[], None]) -> None:
        super().__init__(message)
        self._on_fetch = on_fetch

    def __reduce__(self) -> tuple[Any, ...]:
        self._on_fetch()
        return dict, (dict(self),)
