"""Authentication by token, refusal of cross-site requests, and security headers."""

import base64
import hmac
import ipaddress
from collections.abc import Callable
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from faultline.hashing import compute_sha256
from faultline.serving.admission import has_body

_PUBLIC_PATHS = ("/healthz", "/readyz")
_SECURITY_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; "
    "frame-ancestors 'none'; base-uri 'none'; form-action 'self'",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class SecurityMiddleware:
    """Takes only the token's hash, so that Ray's records of the deployment contain no secret."""

    def __init__(
        self, app: ASGIApp, token_sha256: str | None, on_error_response: Callable[[int], None]
    ) -> None:
        self._app, self._token_sha256 = app, token_sha256
        self._on_error_response = on_error_response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
                if message["status"] >= 400:
                    self._on_error_response(message["status"])
            await send(message)

        handler = self._app
        try:
            if scope["path"] not in _PUBLIC_PATHS or has_body(scope):
                self._authorize_request(scope, Headers(scope=scope))
        except HTTPException as error:
            handler = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
        return await handler(scope, receive, send_with_headers)

    def _authorize_request(self, scope: Scope, headers: Headers) -> None:
        host = headers.get("host", "")
        # DNS rebinding: a web page can make its own host name resolve to 127.0.0.1.
        if not self._token_sha256 and not is_loopback(_parse_hostname(host)):
            raise HTTPException(
                403, "Without a token, only requests addressed to localhost are served."
            )
        site, origin = headers.get("sec-fetch-site"), headers.get("origin")
        is_cross_site = (
            site not in ("same-origin", "none")
            if site
            else origin and origin.partition("://")[2] != host
        )
        is_navigation = scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"
        if is_cross_site and not is_navigation:
            raise HTTPException(403, "Requests from another site's page are refused.")
        user, token = _parse_credentials(headers.get("authorization", ""))
        expected_sha256 = self._token_sha256
        if expected_sha256 and not hmac.compare_digest(compute_sha256(token), expected_sha256):
            raise HTTPException(
                401,
                "Send the token as 'Authorization: Bearer TOKEN', or in a browser as the password.",
                {"www-authenticate": 'Basic realm="Faultline", charset="UTF-8"'},
            )
        scope["user"] = "" if user.encode() == token else user


def _parse_hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _parse_credentials(header: str) -> tuple[str, bytes]:
    """Returns the user name (Basic authentication only) and the token."""
    scheme, _, value = header.partition(" ")
    if scheme.lower() != "basic":
        return "", value.strip().encode("latin-1")
    try:
        user, _, password = base64.b64decode(value).partition(b":")
    except ValueError:
        return "", b""
    return user.decode(errors="replace"), password
