"""The review queue: its page, the images of a result, and their marks."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import BaseModel

from faultline import filesystem
from faultline.errors import NotFoundError
from faultline.reporting import result_images
from faultline.reporting.queries import MarkedFilter
from faultline.serving.console.marking import (
    MarkRequest,
    list_defect_types,
    serialize_mark,
    store_mark,
)
from faultline.serving.console.templating import get_timezone, render_page
from faultline.serving.service import InspectionService
from faultline.storage.feedback import Feedback
from faultline.storage.results import Row

PAGE_SIZE = 200
_CACHE_HEADERS = {"cache-control": "private, max-age=3600"}  # a result's id includes its digest


class QueueQuery(BaseModel):
    category: str = ""
    line: str = ""
    day: str = ""
    defect_type: str = ""
    verdict: str = ""  # one verdict, "all", or "" for review and reject
    search: str = ""  # a substring of the URI or the serial number
    marked: bool | Literal["all"] = False
    after: str = ""  # the id of the previous page's last result


def create_router(service: InspectionService) -> APIRouter:
    router = APIRouter()

    def read_image(row: Row) -> bytes:
        """Prefers a mark's copy, which outlives the archive's file."""
        uri = Feedback(service.context.home, row["category"]).get_image_uri(row["content"])
        if filesystem.stat_file(uri):
            return filesystem.read_bytes(uri)
        return result_images.read_scored_image(row)

    @router.get("/review")
    def show_review_queue(request: Request, query: Annotated[QueueQuery, Query()]) -> HTMLResponse:
        return render_page("review", request, lambda: _get_queue_values(service, request, query))

    @router.get("/console/results/{result_id}/overlay")
    def get_overlay(result_id: str) -> Response:
        if (overlay := result_images.read_overlay(service.queries.get_row(result_id))) is None:
            raise NotFoundError("This result has no overlay, or retention has removed it.")
        return Response(overlay, media_type="image/jpeg", headers=_CACHE_HEADERS)

    @router.get("/console/results/{result_id}/thumbnail")
    def get_thumbnail(result_id: str) -> Response:
        row = service.queries.get_row(result_id)
        image = result_images.read_overlay(row) or result_images.make_thumbnail(read_image(row))
        return Response(image, media_type="image/jpeg", headers=_CACHE_HEADERS)

    @router.get("/console/results/{result_id}/image")
    def get_image(result_id: str) -> Response:
        row = service.queries.get_row(result_id)
        scale = result_images.read_value_scale(row)
        image, kind = result_images.encode_for_browser(read_image(row), scale)
        return Response(image, media_type=f"image/{kind}", headers=_CACHE_HEADERS)

    @router.get("/console/results/{result_id}/regions")
    def get_regions(result_id: str) -> list[dict[str, Any]]:
        return result_images.read_regions(service.queries.get_row(result_id))

    @router.post("/console/results/{result_id}/mark")
    def submit_mark(result_id: str, body: MarkRequest, request: Request) -> JSONResponse:
        row = service.queries.get_row(result_id)
        return store_mark(service, request, body, row, lambda: read_image(row))

    return router


def _get_queue_values(
    service: InspectionService, request: Request, query: QueueQuery
) -> dict[str, Any]:
    timezone = get_timezone(request)
    choices = service.queries.list_filter_choices(timezone)
    marks = {
        category: Feedback(service.context.home, category).get_marks()
        for category in choices["category"]
        if query.category in ("", category)
    }
    marked_filter: MarkedFilter = (
        "all" if query.marked == "all" else "marked" if query.marked else "unmarked"
    )
    filters = query.model_dump(exclude={"marked", "after"})
    queue = service.queries.get_queue_page(
        filters,
        ((category, digest) for category in marks for digest in marks[category]),
        marked_filter,
        timezone,
        PAGE_SIZE,
        query.after,
    )
    categories = {row["category"] for row in queue.rows}
    first_page = request.url.remove_query_params("after")
    return {
        "choices": choices,
        "filters": filters,
        "marked_filter": marked_filter,
        "queue": queue,
        "marks": [
            serialize_mark(marks.get(row["category"], {}).get(row["content"])) for row in queue.rows
        ],
        "defect_types": {
            category: list_defect_types(service, category, marks.get(category, {}).values())
            for category in categories
        },
        "first_page_query": first_page.query,
        "omissions": service.queries.list_omissions(),
    }
