"""The sign-off report: one self-contained page, and a CSV with a row for each image."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import cv2
import numpy as np

from faultline import filesystem
from faultline.datasets.masks import read_mask
from faultline.datasets.samples import Sample
from faultline.errors import ImageError
from faultline.evaluation.evaluate import Evaluation, ImageResult, Outcome
from faultline.evaluation.evidence import (
    RateCheck,
    Status,
    TypeRecall,
    check_rates,
    combine_checks,
    compute_type_recalls,
)
from faultline.evaluation.rates import CONFIDENCE
from faultline.images.decode import Pixels, to_jpeg
from faultline.images.masks import Mask
from faultline.inspection.card import ModelCard
from faultline.inspection.inspector import Inspector
from faultline.inspection.overlay import decode_for_display, render_overlay
from faultline.inspection.result import Inspection
from faultline.reporting.templating import create_environment, to_data_uri

_CONCLUSIONS: dict[Status, str] = {
    "supported": "The evidence supports the configured rates.",
    "inconclusive": "The evidence does not support the configured rates: there are too few images.",
    "exceeded": "The evidence does not support the configured rates: a limit is exceeded.",
}
_IMAGE_SIDE = 448  # pixels
_MAX_ILLUSTRATED_IMAGES = 500  # for each outcome; the others are listed without images
_OUTLINE_COLOUR = (0, 229, 255)
_CSV_COLUMNS = (
    *("uri", "label", "score", "verdict", "outcome", "labelled_type", "defect_type"),
    *("source", "category", "model_version", "error"),
)
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class MisjudgedImage:
    result: ImageResult
    source: str
    original: str | None = None  # data URI, with the outline of the true mask
    overlay: str | None = None  # data URI
    note: str | None = None


@dataclass(frozen=True)
class Section:
    """One model's part of the report."""

    category: str
    version: int | None
    card: ModelCard
    evaluations: dict[str, Evaluation]  # by source
    checks: list[RateCheck]
    type_recalls: list[TypeRecall]
    histogram: str  # data URI
    escapes: list[MisjudgedImage]
    false_rejects: list[MisjudgedImage]
    overrides: Sequence[str]

    @property
    def status(self) -> Status:
        return combine_checks(self.checks)

    @property
    def conclusion(self) -> str:
        if self.status == "supported" and self.card.recipe.decision.escape_rate is None:
            return f"{_CONCLUSIONS[self.status]} None is configured for escapes."
        return _CONCLUSIONS[self.status]


def build_section(
    category: str,
    inspector: Inspector,
    evaluation: Evaluation,
    inspect: Callable[[Sample], Inspection],
    *,
    version: int | None = None,
    holdout: Evaluation | None = None,
    overrides: Sequence[str] = (),
) -> Section:
    """Calls `inspect` again for each escape and false reject, to draw its heat map.

    `overrides` describes the decision settings that differ from the registered version's.
    """
    from faultline.evaluation.plots import plot_score_histogram

    card = inspector.card
    evaluations = {"test": evaluation} | ({"holdout": holdout} if holdout else {})

    def list_misjudged(outcome: Outcome) -> list[MisjudgedImage]:
        images = [
            MisjudgedImage(result, source)
            for source, results in evaluations.items()
            for result in results.images
            if result.outcome == outcome
        ]
        images.sort(key=lambda image: image.result.score or 0, reverse=outcome != "escape")
        illustrated = images[:_MAX_ILLUSTRATED_IMAGES]
        return [
            *(_illustrate_image(inspector, i, inspect(i.result.sample)) for i in illustrated),
            *images[_MAX_ILLUSTRATED_IMAGES:],
        ]

    histogram = plot_score_histogram(
        inspector.compute_held_out_scores(), evaluation, card.thresholds.review_score
    )
    return Section(
        category,
        version,
        card,
        evaluations,
        check_rates(evaluations, card.recipe.decision),
        compute_type_recalls(evaluation),
        to_data_uri(histogram, "png"),
        list_misjudged("escape"),
        list_misjudged("false reject"),
        overrides,
    )


def write_signoff(directory: str, sections: Sequence[Section]) -> str:
    """Writes report.html and images.csv, and returns the page's URI."""
    directory = filesystem.normalize_uri(directory)
    page = (
        create_environment()
        .get_template("signoff.html")
        .render(
            sections=sections,
            confidence=CONFIDENCE,
            written=datetime.now(UTC),
            redact=filesystem.redact_credentials,
        )
    )
    table = io.StringIO()
    csv.writer(table).writerows([_CSV_COLUMNS, *_iterate_rows(sections)])
    # Excel needs the byte order mark. A file name may hold bytes that are not UTF-8.
    filesystem.write_bytes(
        f"{directory}/images.csv", table.getvalue().encode("utf-8-sig", "backslashreplace")
    )
    filesystem.write_bytes(f"{directory}/report.html", page.encode(errors="backslashreplace"))
    return f"{directory}/report.html"


def _illustrate_image(
    inspector: Inspector, image: MisjudgedImage, inspection: Inspection
) -> MisjudgedImage:
    sample, original, overlay, note = image.result.sample, None, None, inspection.warning
    try:
        if inspection.error:
            raise ImageError(inspection.error)
        uri = sample.file.uri
        pixels = decode_for_display(inspector, uri, inspection, _IMAGE_SIDE)
        original = to_data_uri(to_jpeg(pixels))
        if sample.defective:
            inspection = _normalize_score_map(inspection)
        overlay = to_data_uri(to_jpeg(render_overlay(inspector, uri, inspection, _IMAGE_SIDE)))
        if (mask := read_mask(sample, inspection.size)) is not None:
            original = to_data_uri(to_jpeg(_draw_outline(pixels, mask)))
    except ImageError as error:
        note = str(error)
    return MisjudgedImage(image.result, image.source, original, overlay, note)


def _normalize_score_map(inspection: Inspection) -> Inspection:
    """Scales the map to peak at the reject threshold. An escape's would otherwise be invisible."""
    if inspection.get_score_map is None:
        return inspection
    score_map = inspection.get_score_map()
    normalized = np.asarray(score_map / max(float(score_map.max()), 1e-6), np.float32)
    return replace(inspection, get_score_map=lambda: normalized)


def _draw_outline(pixels: Pixels, mask: Mask) -> Pixels:
    """Draws just outside `mask`, so that the outline hides no part of a small defect."""
    (height, width), (rows, columns) = pixels.shape[:2], np.nonzero(mask)
    reduced = np.zeros((height, width), np.uint8)  # keeps a hairline, which resizing would drop
    reduced[rows * height // mask.shape[0], columns * width // mask.shape[1]] = 1
    margin = cv2.dilate(reduced, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (7, 7)))
    contours, _ = cv2.findContours(margin, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    return np.asarray(cv2.drawContours(pixels.copy(), contours, -1, _OUTLINE_COLOUR, 2), np.uint8)


def _iterate_rows(sections: Sequence[Section]) -> Iterator[list[object]]:
    for section in sections:
        for source, evaluation in section.evaluations.items():
            for image in evaluation.images:
                row = (
                    filesystem.redact_credentials(image.sample.file.uri),
                    "defective" if image.sample.defective else "good",
                    image.score,
                    image.verdict,
                    image.outcome,
                    image.sample.defect_type,
                    image.defect_type,
                    source,
                    section.category,
                    section.version,
                    image.error,
                )
                yield [_escape_formula(cell) for cell in row]


def _escape_formula(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from evaluating the text."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) else cell
