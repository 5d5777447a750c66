"""The inspection routes. They take only an image's bytes, never a path or a URL."""

import asyncio
import base64
import io
from collections.abc import AsyncIterator
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import JSONResponse
from starlette.background import BackgroundTask
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException

from faultline.errors import ImageError, TooLargeError
from faultline.images.decode import to_png
from faultline.serving.admission import make_overload_error
from faultline.serving.model_source import ServedModel
from faultline.serving.pipeline import InspectionPipeline, RecordedInspection, Upload
from faultline.serving.schemas import ErrorResponse, ErrorResult, Options, Result

_BATCH_CONCURRENCY = {"cpu": 4, "cuda": 32}  # images of one batch request
_FILE_SCHEMA = {"type": "string", "format": "binary"}
_ERROR_DESCRIPTIONS = {
    401: "The token is missing or wrong.",
    403: "Sent by another site's page or, without a token, not addressed to localhost.",
    404: "The category has no champion.",
    408: "The upload stalled.",
    413: "Too many bytes, pixels or images.",
    422: "A wrong parameter, or not an image that this category's model can score.",
    503: "Overloaded, or the model cannot be loaded: try again.",
}


def create_router(pipeline: InspectionPipeline) -> APIRouter:
    router = APIRouter(prefix="/v1/categories")
    waiting_count = 0

    async def limit_concurrency() -> AsyncIterator[None]:
        nonlocal waiting_count
        if waiting_count >= pipeline.settings.max_waiting:
            raise make_overload_error(f"{waiting_count} requests are waiting (serve.max_waiting)")
        waiting_count += 1
        try:
            yield
        finally:
            waiting_count -= 1

    async def inspect_upload(
        model: ServedModel, upload: Upload, options: Options
    ) -> tuple[RecordedInspection, dict[str, Any]]:
        columns = {"line": options.line, "camera": options.camera, "serial": options.serial}
        record = await pipeline.inspect_and_record(model, upload, columns)
        result = {field: record.row.get(field) for field in Result.model_fields}
        result |= {"overlay": None, "scored_at": record.row["scored_at"].isoformat()}
        if (options.overlay or options.map) and record.inspection.verdict != "error":
            size = record.inspection.size
            result |= await pipeline.run_in_decoder(size, _encode_result_images, record, options)
        return record, result

    # The operation ids are released: generated clients take their method names from them.
    @router.get(
        "",
        summary="The version that answers for each category.",
        operation_id="categories_v1_categories_get",
    )
    async def list_categories() -> dict[str, int]:
        statuses = pipeline.models.get_statuses()
        return {
            category: status.version
            for category, status in statuses.items()
            if status.version is not None
        }

    @router.post(
        "/{category:path}/inspect",
        summary="Inspect one image, sent as the body or as the multipart field 'file'.",
        operation_id="inspect_v1_categories__category__inspect_post",
        response_model=Result,
        responses=_describe_errors(image_error_model=ErrorResult | ErrorResponse),
        dependencies=[Depends(limit_concurrency, scope="function")],
        openapi_extra=_describe_request_body("file", _FILE_SCHEMA, "application/octet-stream"),
    )
    async def inspect_image(
        category: str, request: Request, options: Annotated[Options, Query()]
    ) -> Response:
        model = await pipeline.models.get_champion(category)
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            (upload,) = await _read_uploads(request, "file", 1, options)
        else:
            upload = Upload("", await _read_body(request), options.frame_format)
        record, result = await inspect_upload(model, upload, options)
        status = 200
        if result["error"]:
            status = 413 if isinstance(record.error, TooLargeError) else 422
            result["detail"] = result["error"]
        task = BackgroundTask(pipeline.record_images, [record])
        return JSONResponse(result, status, background=task)

    @router.post(
        "/{category:path}/inspect-batch",
        summary="Inspect the multipart 'files', in their order. "
        "A bad one gets the verdict 'error'.",
        operation_id="inspect_batch_v1_categories__category__inspect_batch_post",
        response_model=list[Result],
        responses=_describe_errors(image_error_model=ErrorResponse),
        dependencies=[Depends(limit_concurrency, scope="function")],
        openapi_extra=_describe_request_body("files", {"type": "array", "items": _FILE_SCHEMA}),
    )
    async def inspect_batch(
        category: str, request: Request, options: Annotated[Options, Query()]
    ) -> Response:
        model = await pipeline.models.get_champion(category)
        semaphore = asyncio.Semaphore(_BATCH_CONCURRENCY[pipeline.device])

        async def inspect_batch_item(upload: Upload) -> tuple[RecordedInspection, dict[str, Any]]:
            async with semaphore:
                return await inspect_upload(model, upload, options)

        uploads = await _read_uploads(request, "files", pipeline.settings.max_images, options)
        items = await asyncio.gather(*map(inspect_batch_item, uploads))
        task = BackgroundTask(pipeline.record_images, [record for record, _ in items])
        return JSONResponse([result for _, result in items], background=task)

    return router


def _describe_errors(image_error_model: object) -> dict[int | str, dict[str, Any]]:
    return {
        status: {
            "description": description,
            "model": image_error_model if status in (413, 422) else ErrorResponse,
        }
        for status, description in _ERROR_DESCRIPTIONS.items()
    }


def _describe_request_body(
    field: str, schema: dict[str, Any], *other_media_types: str
) -> dict[str, Any]:
    content = {
        "multipart/form-data": {"schema": {"type": "object", "properties": {field: schema}}}
    } | {media_type: {"schema": schema} for media_type in other_media_types}
    return {"requestBody": {"required": True, "content": content}}


async def _read_body(request: Request) -> bytes:
    """As `request.body()`, which would hold the body twice."""
    body = io.BytesIO()
    async for chunk in request.stream():
        body.write(chunk)
    return body.getvalue()


async def _read_uploads(
    request: Request, field: str, max_files: int, options: Options
) -> list[Upload]:
    try:
        async with request.form(max_files=max_files) as form:
            parts = form.getlist(field)
            files = [part for part in parts if isinstance(part, UploadFile)]
            if not files or len(files) < len(parts):
                raise ImageError(f"Send each image as a file in the multipart field {field!r}.")
            return [
                Upload(file.filename or "", await file.read(), options.frame_format)
                for file in files
            ]
    except HTTPException as error:
        if error.detail.startswith("Too many files"):
            limit = "serve.max_images" if field == "files" else "use inspect-batch for more"
            raise TooLargeError(
                f"This request may hold at most {max_files} images ({limit})."
            ) from None
        raise


def _encode_result_images(record: RecordedInspection, options: Options) -> dict[str, str]:
    images = {}
    if options.overlay:
        images["overlay"] = record.overlay_jpeg
    if options.map:
        inspection = record.inspection  # not `anomaly_map`, which stays cached with the record
        scaled_map = inspection.resize_map(inspection.size) * 1000
        images["map"] = to_png(np.clip(scaled_map, 0, 65535).astype(np.uint16))
    return {name: base64.b64encode(data).decode() for name, data in images.items()}
