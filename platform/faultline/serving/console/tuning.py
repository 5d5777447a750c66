"""Tuning: a champion's thresholds, region of interest and smallest defect area."""

import base64
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, Field

from faultline import filesystem
from faultline.errors import FaultlineError, ImageError
from faultline.hashing import compute_sha256
from faultline.images.decode import to_png
from faultline.images.masks import decode_mask
from faultline.inspection import references
from faultline.models.methods import METHODS
from faultline.reporting.templating import to_data_uri
from faultline.serving.console.marking import UserName, resolve_user
from faultline.serving.console.templating import render_page
from faultline.serving.console.trial import read_references
from faultline.serving.service import InspectionService
from faultline.storage.feedback import Box
from faultline.workflows.promotion.tune import (
    compute_score_sources,
    get_tuning_state,
    tune_champion,
)

_DECISION_FIELDS = {"reject_threshold", "review_threshold", "roi_boxes", "min_defect_area"}


class TuningRequest(BaseModel):
    """A setting that is absent keeps the champion's value; a null threshold is automatic."""

    category: str
    who: UserName = ""
    expected_version: int | None = None
    accept_rates: bool = False
    reject_threshold: float | None = None
    review_threshold: float | None = None
    roi_boxes: list[Box] = Field([], max_length=100)
    min_defect_area: int = 0
    mask: str | None = None  # an image in base64; never a path


def create_router(service: InspectionService) -> APIRouter:
    router, context = APIRouter(), service.context

    def require_registry() -> None:
        """Fails at once, where a request to MLflow would fail only after its retries."""
        if not service.model_cache.registry_up:
            raise FaultlineError("Tuning is unavailable while MLflow cannot be reached.")

    @router.get("/tune")
    def show_tuning_page(request: Request, category: str = "") -> HTMLResponse:
        values = {"category": category, "categories": sorted(service.model_cache.versions)}
        return render_page("tune", request, lambda: values)

    @router.get("/console/tuning")
    def get_tuning(category: str) -> dict[str, Any]:
        require_registry()
        state = get_tuning_state(context, category)
        card, packed = state.inspector.card, read_references(state.directory)
        roi = state.inspector.tensors.get("roi") if card.recipe.decision.roi else None
        sources = compute_score_sources(context, category, state.inspector)
        return {
            "version": state.version.number,
            "promise": card.promise,
            "sources": [asdict(source) for source in sources],
            "thresholds": {"reject": state.reject, "review": state.review},
            "automatic": {"reject": state.default_reject, "review": state.default_review},
            "last_decision": state.last_decision,
            "has_regions": METHODS[card.recipe.method].scores_patches,
            "size": card.baseline.size,
            "roi_boxes": card.recipe.decision.roi_boxes,
            "min_defect_area": card.recipe.decision.min_defect_area,
            "mask": None if roi is None else to_data_uri(to_png(roi), "png"),
            "reference": packed and to_data_uri(references.get_first_reference(packed)),
        }

    @router.post("/console/tuning")
    def apply_tuning(body: TuningRequest, request: Request) -> dict[str, Any]:
        who = resolve_user(request, body.who)
        require_registry()
        service.model_cache.get_model(body.category)  # refuses an unknown one before any write
        changes = body.model_dump(mode="json", exclude_unset=True, include=_DECISION_FIELDS)
        if "mask" in body.model_fields_set:
            directory = context.home.get_category_directory("masks", body.category)
            changes["roi"] = _save_mask(directory, body.mask) if body.mask else None
        result = tune_champion(
            context,
            body.category,
            changes,
            who,
            expected_version=body.expected_version,
            accept_rates=body.accept_rates,
        )
        return asdict(result)

    return router


def _save_mask(directory: str, encoded_mask: str) -> str:
    try:
        data = to_png(decode_mask(base64.b64decode(encoded_mask)))
    except ValueError:
        raise ImageError("mask must be an image in base64") from None
    filesystem.write_bytes(uri := f"{directory}/{compute_sha256(data)[:16]}.png", data)
    return uri
