"""The console's router, and its read-only pages: overview, parts and API documentation."""

import json
import shlex
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse

from faultline.errors import StorageError
from faultline.inspection.regions import Region
from faultline.inspection.result import Inspection
from faultline.reporting.counts import count_defect_types, count_verdicts
from faultline.reporting.parts import count_parts, find_part, list_failed_parts
from faultline.serving.console import review, trial, tuning
from faultline.serving.console.templating import get_timezone, render_page
from faultline.serving.service import InspectionService
from faultline.storage.results import make_row

_MAX_LISTED_PARTS = 200


def create_router(service: InspectionService) -> APIRouter:
    router = APIRouter()
    for module in (review, trial, tuning):
        router.include_router(module.create_router(service))

    @router.get("/")
    def show_overview(request: Request) -> HTMLResponse:
        return render_page("overview", request, lambda: _get_overview_values(service, request))

    @router.get("/parts")
    def show_parts(request: Request, serial: str = "") -> HTMLResponse:
        return render_page("parts", request, lambda: _get_part_values(service, serial.strip()))

    @router.get("/docs")
    def show_documentation(request: Request) -> HTMLResponse:
        return render_page("docs", request, lambda: _get_documentation_values(service, request))

    return router


def _get_overview_values(service: InspectionService, request: Request) -> dict[str, Any]:
    table, versions = service.queries.table, service.model_cache.versions
    counts = count_verdicts(table, timezone=get_timezone(request))
    champions = {name: [version.number] for name, version in versions.items()}
    problems = service.list_problems()
    try:
        drift = service.queries.detect_drift()
    except StorageError as error:
        drift = []
        problems.append(f"Drift is unknown. {error}")
    return {
        "verdict_counts": counts,
        "part_counts": count_parts(table),
        "defect_types": count_defect_types(table),
        "drift": drift,
        "versions": dict.fromkeys(counts.categories) | champions,
        "window_days": service.settings.window_days,
        "omissions": service.queries.list_omissions(),
        "problems": problems,
    }


def _get_part_values(service: InspectionService, serial: str) -> dict[str, Any]:
    table = service.queries.table
    values = {
        "serial": serial,
        "window_days": service.settings.window_days,
        "omissions": service.queries.list_omissions(),
    }
    if serial:
        return values | {"part": find_part(table, serial)}
    return values | {
        "part_counts": count_parts(table),
        "failed_parts": list_failed_parts(table, _MAX_LISTED_PARTS),
    }


def _get_documentation_values(service: InspectionService, request: Request) -> dict[str, Any]:
    specification = request.app.openapi()
    category = min(service.model_cache.versions, default="CATEGORY")
    inspection = Inspection("reject", 1.84, [Region(212, 96, 40, 31, 870, 2.3)])
    row = make_row("online:5f0c2e/part.png", category, 1, None, inspection)
    row["scored_at"] = datetime.now(UTC).isoformat()
    result_fields = specification["components"]["schemas"]["Result"]["properties"]
    url = f"{request.base_url}v1/categories/{quote(category, safe='')}/inspect"
    return {
        "specification": specification,
        "result_fields": result_fields,
        "example_url": shlex.quote(url),
        "example_response": json.dumps(
            {name: row.get(name) for name in result_fields}, indent=2, ensure_ascii=False
        ),
        "has_token": bool(service.token_sha256),
    }
