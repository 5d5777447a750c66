"""The platform's web application: the inspection API and the console."""

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from faultline.serving.api_app import create_api_app
from faultline.serving.console import pages
from faultline.serving.service import InspectionService

_STATIC_PACKAGES: list[str | tuple[str, str]] = [
    ("faultline.serving.console", "static"),
    ("faultline.reporting", "static"),
]


def create_app(service: InspectionService) -> FastAPI:
    app = create_api_app(service)
    app.include_router(pages.create_router(service), include_in_schema=False)
    app.mount("/static", StaticFiles(packages=_STATIC_PACKAGES))
    return app
