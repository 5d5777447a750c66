"""Stores an operator's mark, for the review queue and for Try it."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, StringConstraints

from faultline.errors import FaultlineError, UsageError
from faultline.reporting.templating import format_score
from faultline.serving.service import InspectionService
from faultline.storage.feedback import Box, Feedback, Label, Mark, MarkConflictError

# False rejects lie just past the reject threshold of 1.0, so a good mark from here on is suspect.
_CONFIRMATION_SCORE = 1.5

UserName = Annotated[str, StringConstraints(strip_whitespace=True, max_length=100)]


class MarkRequest(BaseModel):
    label: Label | None  # None undoes the current mark
    who: UserName = ""
    note: Annotated[str, StringConstraints(max_length=2000)] = ""
    defect_type: Annotated[str, StringConstraints(strip_whitespace=True)] | None = None
    box: Box | None = None
    # The `when` of the mark that the operator saw; "" for none. By default, only one's own.
    expected_when: str | None = None
    confirmed: bool = False


def resolve_user(request: Request, typed_name: str) -> str:
    """The name given with the token, or else the one typed on the page."""
    if not (who := request.user or typed_name):
        raise UsageError("A name is required: fill in your name at the top of the page.")
    return str(who)


def store_mark(
    service: InspectionService,
    request: Request,
    body: MarkRequest,
    row: Mapping[str, Any],
    read_image: Callable[[], bytes],
) -> JSONResponse:
    """Marks the image of `row` (category, content, uri, score, warning), and returns its mark.

    Status 409 has either the conflicting `mark`, or `needs_confirmation`.
    """
    feedback, who = Feedback(service.context.home, row["category"]), resolve_user(request, body.who)
    if body.label == "good" and not body.confirmed and (question := _get_question(row)):
        return JSONResponse({"detail": question, "needs_confirmation": True}, 409)
    if (expected_when := body.expected_when) is None:
        current = feedback.get_mark(row["content"])
        expected_when = current.when if current and current.who == who else ""
    try:
        if body.label is None:
            feedback.undo_mark(row["content"], who, expected_when=expected_when)
            mark = feedback.get_mark(row["content"])
        else:
            mark = feedback.add_mark(
                read_image(),
                body.label,
                who,
                body.note,
                row["uri"],
                defect_type=body.defect_type or None,
                box=body.box,
                expected_when=expected_when,
            )
    except MarkConflictError as error:
        return JSONResponse({"detail": str(error), "mark": serialize_mark(error.current_mark)}, 409)
    return JSONResponse(serialize_mark(mark))


def serialize_mark(mark: Mark | None) -> dict[str, Any] | None:
    return asdict(mark) if mark else None


def list_defect_types(
    service: InspectionService, category: str, marks: Iterable[Mark]
) -> list[str]:
    """The types on the digit keys: those of `marks` by first use, then the champion's others."""
    names = [mark.defect_type for mark in sorted(marks, key=lambda mark: mark.when)]
    with suppress(FaultlineError):  # images can be marked without a champion
        names += service.model_cache.get_model(category).inspector.card.defect_types
    return list(dict.fromkeys(filter(None, names)))


def _get_question(row: Mapping[str, Any]) -> str | None:
    if row["warning"]:
        finding = f"This image has a warning: {row['warning']}."
    elif row["score"] >= _CONFIRMATION_SCORE:
        finding = f"This image scores {format_score(row['score'])} times the reject threshold."
    else:
        return None
    return f"{finding} A good mark teaches the next model to pass parts like it."
