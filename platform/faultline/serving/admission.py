"""Admission of uploads by bytes and time.

A body is received completely before the application sees its request. A slow or stalled client
therefore holds only its share of the byte budget, never one of the serve.max_waiting slots.
"""

import asyncio
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

REFUSAL_KEY = "faultline.refusal"  # in an ASGI scope: (status, detail, headers) from the proxy
_MEBIBYTE = 2**20
_CHUNK_BYTES = 4 * _MEBIBYTE  # a larger body waits in a temporary file
_MIN_BYTES_PER_SECOND = 32 * 1024


@dataclass(frozen=True)
class UploadLimits:
    """The `serve` settings of the same names."""

    max_megabytes: int
    max_inflight_megabytes: int
    upload_timeout_seconds: int


class UploadBudget:
    """The bytes of all the bodies that one process is receiving or handling."""

    def __init__(self) -> None:
        self.used_bytes = 0

    @contextmanager
    def reserve_bytes(
        self, declared_bytes: int, limits: UploadLimits
    ) -> Iterator[Callable[[int], None]]:
        """Yields a function to call with the bytes received so far. Both raise 413 or 503."""
        max_bytes = limits.max_megabytes * _MEBIBYTE
        budget_bytes = max(limits.max_inflight_megabytes * _MEBIBYTE, max_bytes * 5 // 4)
        reserved_bytes = 0

        def update_reservation(received_bytes: int) -> None:
            nonlocal reserved_bytes
            size = max(declared_bytes, received_bytes)
            if size > max_bytes:
                raise HTTPException(
                    413,
                    f"The request is larger than the limit of {limits.max_megabytes} MiB "
                    "(serve.max_megabytes).",
                )
            other_bytes = self.used_bytes - reserved_bytes
            # An upload leaves an eighth of its size free, so that smaller ones still fit.
            if size > reserved_bytes and other_bytes + size + size // 8 > budget_bytes:
                raise make_overload_error(
                    f"other uploads hold {other_bytes // _MEBIBYTE} of {budget_bytes // _MEBIBYTE} "
                    "MiB (serve.max_inflight_megabytes)"
                )
            # Large uploads reserve their declared size, so that they do not all stop half way.
            # Small ones count only what has arrived, so that stalled ones cost nothing.
            reserved_bytes = size if size > budget_bytes // 10 else received_bytes
            self.used_bytes = other_bytes + reserved_bytes

        try:
            update_reservation(0)
            yield update_reservation
        finally:
            self.used_bytes -= reserved_bytes

    async def admit_request(
        self, app: ASGIApp, limits: UploadLimits, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Calls `app` with the whole body or, if it is refused, with none and REFUSAL_KEY."""
        length = Headers(scope=scope).get("content-length", "")
        try:
            with (
                self.reserve_bytes(int(length) if length.isdecimal() else 0, limits) as reserve,
                tempfile.SpooledTemporaryFile(_CHUNK_BYTES) as body,
            ):
                await _receive_body(receive, body, reserve, limits.upload_timeout_seconds)
                return await app(scope, replay_body(body, receive), send)
        except ClientDisconnect:
            return None
        except HTTPException as error:
            refusal = error.status_code, error.detail, error.headers
        return await app({**scope, REFUSAL_KEY: refusal}, replay_body(None, None), send)


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp, limits: UploadLimits) -> None:
        self._app, self._limits, self._budget = app, limits, UploadBudget()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if has_body(scope) and REFUSAL_KEY not in scope:
            await self._budget.admit_request(self._dispatch, self._limits, scope, receive, send)
        else:
            await self._dispatch(scope, receive, send)

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        if refusal := scope.get(REFUSAL_KEY):
            status, detail, headers = refusal
            await JSONResponse({"detail": detail}, status, headers)(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def has_body(scope: Scope) -> bool:
    if scope["type"] != "http":
        return False
    headers = Headers(scope=scope)
    return "transfer-encoding" in headers or headers.get("content-length", "0") != "0"


def make_overload_error(reason: str) -> HTTPException:
    return HTTPException(503, f"Overloaded: {reason}. Try again.", {"retry-after": "1"})


def replay_body(body: IO[bytes] | None, receive: Receive | None) -> Receive:
    """Gives `body` up to its position, then what `receive` gives. None stands for nothing."""
    remaining_bytes, is_complete = body.tell() if body else 0, False
    if body:
        body.seek(0)

    async def receive_message() -> Message:
        nonlocal remaining_bytes, is_complete
        if is_complete:
            return await (receive() if receive else asyncio.Future[Message]())
        if remaining_bytes > _CHUNK_BYTES:
            await asyncio.sleep(0)  # lets other requests run between chunks
        chunk = body.read(_CHUNK_BYTES) if body else b""
        remaining_bytes -= len(chunk)
        is_complete = not remaining_bytes
        return {"type": "http.request", "body": chunk, "more_body": not is_complete}

    return receive_message


async def _receive_body(
    receive: Receive, body: IO[bytes], reserve: Callable[[int], None], timeout_seconds: int
) -> None:
    loop = asyncio.get_running_loop()
    started_at, has_more = loop.time(), True
    while has_more:
        rate_deadline = started_at + body.tell() / _MIN_BYTES_PER_SECOND
        try:
            async with asyncio.timeout_at(min(loop.time(), rate_deadline) + timeout_seconds):
                message = await receive()
        except TimeoutError:
            raise HTTPException(
                408,
                f"The upload stalled for {timeout_seconds} s (serve.upload_timeout_seconds) or was "
                f"slower than {_MIN_BYTES_PER_SECOND // 1024} KiB/s, after {body.tell():,} bytes.",
                {"connection": "close"},
            ) from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunk, has_more = message.get("body", b""), message.get("more_body", False)
        reserve(body.tell() + len(chunk))
        try:
            body.write(chunk)
        except OSError as error:
            raise make_overload_error(f"cannot buffer the upload ({error.strerror})") from error
