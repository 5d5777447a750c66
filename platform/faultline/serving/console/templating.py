"""Renders the console's pages."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from fastapi import Request
from fastapi.responses import HTMLResponse

from faultline.errors import FaultlineError
from faultline.reporting.counts import UTC_ZONE
from faultline.reporting.templating import create_environment

_TEMPLATES = create_environment(Path(__file__).with_name("templates"))


def render_page(
    page: str, request: Request, get_values: Callable[[], dict[str, Any]]
) -> HTMLResponse:
    """Renders `page`.html, or an error page if `get_values` cannot read what it needs."""
    template, status_code = f"{page}.html", 200
    try:
        values = get_values()
    except FaultlineError as error:
        template, status_code, values = "error.html", 503, {"error": error}
    html = _TEMPLATES.get_template(template).render(
        values, page=page, user=request.user, timezone=get_timezone(request)
    )
    # A cached page would show outdated marks after the browser's Back.
    return HTMLResponse(html, status_code, {"cache-control": "no-store"})


def get_timezone(request: Request) -> ZoneInfo:
    """The browser's time zone, which common.js puts in a cookie; otherwise UTC."""
    try:
        return ZoneInfo(request.cookies.get("timezone", "UTC"))
    except (ZoneInfoNotFoundError, ValueError, OSError):
        return UTC_ZONE
