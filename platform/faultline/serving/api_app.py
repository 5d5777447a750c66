"""The web application of both servers: inspection routes, probes, metrics and error responses."""

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

import faultline
from faultline.errors import FaultlineError, ImageError, NotFoundError, TooLargeError, UsageError
from faultline.serving import api
from faultline.serving.admission import AdmissionMiddleware, UploadLimits
from faultline.serving.metrics import render_exposition
from faultline.serving.middleware import SecurityMiddleware
from faultline.serving.pipeline import InspectionPipeline
from faultline.serving.ray_proxy import LIMITS_PATH
from faultline.serving.schemas import ErrorResponse, ModelStatus, ProbeResponse

_STATUS_BY_ERROR = {NotFoundError: 404, TooLargeError: 413, ImageError: 422, UsageError: 422}


def create_api_app(pipeline: InspectionPipeline) -> FastAPI:
    # FastAPI's own documentation pages would load their scripts from the internet.
    app = FastAPI(title="Faultline", version=faultline.__version__, docs_url=None, redoc_url=None)
    settings = pipeline.settings
    limits = UploadLimits(
        settings.max_megabytes, settings.max_inflight_megabytes, settings.upload_timeout_seconds
    )
    app.add_middleware(AdmissionMiddleware, limits)
    app.add_middleware(  # added last, so it runs first
        SecurityMiddleware, pipeline.token_sha256, pipeline.metrics.record_error_response
    )
    app.include_router(api.create_router(pipeline))

    @app.exception_handler(FaultlineError)
    async def handle_error(request: Request, error: FaultlineError) -> Response:
        return JSONResponse({"detail": str(error)}, _get_status_code(error))

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        problems = (
            f"{'.'.join(map(str, problem['loc']))}: {problem['msg'].removeprefix('Value error, ')}"
            for problem in error.errors()
        )
        return JSONResponse({"detail": "; ".join(problems)}, 422)

    @app.get(
        "/v1/models",
        summary="For each category, the version that answers and any error in loading.",
        operation_id="list_models",
    )
    async def list_models() -> dict[str, ModelStatus]:
        return pipeline.models.get_statuses()

    @app.get(LIMITS_PATH, summary="The limits on uploads.", operation_id="get_limits")
    async def get_limits() -> UploadLimits:
        return limits

    @app.get(
        "/healthz",
        summary="The process is alive. Needs no token.",
        operation_id="health_healthz_get",
    )
    async def get_health() -> ProbeResponse:
        return ProbeResponse(status="ok")

    @app.get(
        "/readyz",
        summary="The champions are known, and at least one loads. Needs no token.",
        operation_id="readiness_readyz_get",
        responses={503: {"description": "No inspection can succeed.", "model": ErrorResponse}},
    )
    async def get_readiness() -> ProbeResponse:
        if error := pipeline.get_readiness_error():
            raise HTTPException(503, error)
        return ProbeResponse(status="ready")

    @app.get(
        "/metrics",
        summary="Prometheus metrics of every replica.",
        operation_id="metrics_metrics_get",
        response_class=PlainTextResponse,
    )
    async def get_metrics() -> Response:
        exposition = render_exposition(await pipeline.collect_metrics())
        return Response(exposition, media_type=CONTENT_TYPE_LATEST)

    return app


def _get_status_code(error: FaultlineError) -> int:
    return next(
        (status for kind, status in _STATUS_BY_ERROR.items() if isinstance(error, kind)), 503
    )
