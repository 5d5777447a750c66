"""Try it: inspects an uploaded image without recording it, and can add it to the feedback."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Form, Request, UploadFile
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import ValidationError

from faultline import filesystem
from faultline.errors import FaultlineError, ImageError, UsageError
from faultline.hashing import compute_sha256
from faultline.images.decode import to_png
from faultline.inspection import references
from faultline.inspection.overlay import decode_for_display, render_heatmap
from faultline.inspection.result import Inspection
from faultline.reporting.result_images import encode_for_browser
from faultline.reporting.templating import to_data_uri
from faultline.serving.console.marking import (
    MarkRequest,
    list_defect_types,
    serialize_mark,
    store_mark,
)
from faultline.serving.console.templating import render_page
from faultline.serving.model_cache import LoadedModel
from faultline.serving.service import InspectionService
from faultline.storage.feedback import Feedback
from faultline.storage.results import make_row


def create_router(service: InspectionService) -> APIRouter:
    router = APIRouter()

    async def inspect_upload(category: str, image: bytes) -> tuple[LoadedModel, Inspection]:
        champion = await service.get_champion(category)
        inspection, error = await service.inspect_image(champion, image)
        if inspection.error:
            raise error or ImageError(inspection.error)
        return champion, inspection

    @router.get("/try")
    def show_try_page(request: Request, category: str = "") -> HTMLResponse:
        values = {"category": category, "categories": sorted(service.model_cache.versions)}
        return render_page("try", request, lambda: values)

    @router.post("/console/try")
    async def try_image(request: Request, category: str) -> dict[str, Any]:
        """Not recorded, so that a trial affects neither yield nor drift."""
        image = await request.body()
        champion, inspection = await inspect_upload(category, image)
        return await asyncio.to_thread(_build_preview, service, champion, image, inspection)

    @router.post("/console/try/mark")
    async def submit_mark(
        request: Request, category: str, file: UploadFile, mark: Annotated[str, Form()]
    ) -> JSONResponse:
        """`mark` is a MarkRequest in JSON. An image that cannot be scored is refused."""
        try:
            body = MarkRequest.model_validate_json(mark)
        except ValidationError as error:
            (problem, *_) = error.errors()
            raise UsageError(f"mark{list(problem['loc'])}: {problem['msg']}") from None
        image = await file.read()
        champion, inspection = await inspect_upload(category, image)
        uri = f"upload:{(file.filename or '')[:200]}"
        row = make_row(uri, category, champion.version.number, compute_sha256(image), inspection)
        return await asyncio.to_thread(store_mark, service, request, body, row, lambda: image)

    return router


def read_references(model_directory: str) -> bytes | None:
    try:
        return filesystem.read_bytes(f"{model_directory}/{references.FILENAME}")
    except FileNotFoundError:  # a model fetched from MLflow has none
        return None


def _build_preview(
    service: InspectionService, champion: LoadedModel, image: bytes, inspection: Inspection
) -> dict[str, Any]:
    inspector, category = champion.inspector, champion.version.category
    try:
        marks = Feedback(service.context.home, category).get_marks()
        packed = read_references(champion.directory)
    except FaultlineError:  # the verdict needs no storage
        marks, packed = {}, None
    pixels = decode_for_display(inspector, image, inspection)
    return inspection.to_dict() | {
        "category": category,
        "size": inspection.size,
        "version": champion.version.number,
        "review": inspector.card.thresholds.review_score,
        "image": to_data_uri(*encode_for_browser(image, inspector.card.encoding.scale)),
        "heat": to_data_uri(to_png(render_heatmap(inspection)), "png"),
        "similar": packed and to_data_uri(references.find_most_similar(packed, pixels)),
        "mark": serialize_mark(marks.get(compute_sha256(image))),
        "defect_types": list_defect_types(service, category, marks.values()),
    }
