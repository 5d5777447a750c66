"""The gate's samples: generates synthetic defects, and inspects samples with two models."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from faultline.errors import ImageError
from faultline.evaluation.gate import Group, VerdictPair, is_defective
from faultline.evaluation.rate_limits import recalibrate_champion
from faultline.images.decode import Source, decode_image, fit_within
from faultline.images.synthetic_defects import DEFECT_TYPES, paint_defect
from faultline.inspection.calibration import Thresholds
from faultline.inspection.inspector import Inspector
from faultline.inspection.result import Inspection, Verdict
from faultline.models.methods import METHODS

LARGE_DEFECT_COUNT = 6  # the size of the group "gross defects"


@dataclass(frozen=True)
class GateSample:
    group: Group
    name: str
    image: Source
    digest: str | None = None  # None for a synthetic defect


class TrainingDigests:
    """Tells whether a model trained on a sample, under the sample's label."""

    def __init__(self, inspector: Inspector | None) -> None:
        self._good = set(inspector.card.trained_on if inspector else ())
        self._defective = set(inspector.card.trained_on_defects if inspector else ())

    def __contains__(self, sample: GateSample) -> bool:
        return sample.digest in (self._defective if is_defective(sample.group) else self._good)


def generate_synthetic_defects(
    base_images: Mapping[str, Source], count: int, inspector: Inspector
) -> Iterator[GateSample]:
    """Seeded defects: LARGE_DEFECT_COUNT large ones, then radii from 0.1 to 2 tokens."""
    card, names = inspector.card, sorted(base_images)
    size = fit_within(card.baseline.size, max(card.encoding.size))
    # decision.min_defect_area counts the camera's pixels, so it needs the camera's image size.
    output_size = card.baseline.size if card.recipe.decision.min_defect_area else None
    tokens_per_side = math.sqrt(math.prod(card.encoding.map_grid))
    for index in range(count if names else 0):
        name = names[index % len(names)]
        rng = np.random.default_rng((zlib.crc32(name.encode(errors="replace")), index))
        group: Group
        if index < LARGE_DEFECT_COUNT:
            group, defect_type = "gross defects", "foreign body"
            extent = METHODS[card.recipe.method].large_defect_extent
        else:
            group, defect_type = "painted defects", DEFECT_TYPES[index % len(DEFECT_TYPES)]
            extent = math.exp(rng.uniform(math.log(0.1), math.log(2))) / tokens_per_side
        try:
            pixels = decode_image(base_images[name], size, card.encoding.scale).pixels
        except ImageError:
            continue
        image, _ = paint_defect(pixels, rng, defect_type, extent, inspector.tensors.get("roi"))
        yield GateSample(
            group, f"{name} + {defect_type} {index}", decode_image(image, output_size).pixels
        )


def compare_verdicts(
    samples: Iterable[GateSample], challenger: Inspector, champion: Inspector | None
) -> list[VerdictPair]:
    thresholds = recalibrate_champion(champion, challenger) if champion else None
    challenger_digests, champion_digests = TrainingDigests(challenger), TrainingDigests(champion)
    pairs = []
    for sample in samples:
        new, old = _inspect_with_both(sample.image, challenger, champion)
        pairs.append(
            VerdictPair(
                sample.group,
                sample.name,
                new.verdict,
                old.verdict if old else None,
                _apply_thresholds(old, thresholds) if old else None,
                sample in challenger_digests,
                sample in champion_digests,
            )
        )
    return pairs


def _inspect_with_both(
    image: Source, challenger: Inspector, champion: Inspector | None
) -> tuple[Inspection, Inspection | None]:
    """Models with one encoder share a single pass of the backbone."""
    decoded, encoding = challenger.decode_image(image), challenger.card.encoding
    if not champion or isinstance(decoded, ImageError) or champion.card.encoding != encoding:
        return challenger.inspect_decoded([decoded])[0], champion.inspect(
            image
        ) if champion else None
    (encoded,) = encoding.encode_frames([decoded.pixels], challenger.runtime)
    return (
        challenger.inspect_features(encoded, decoded.size, decoded.pixels),
        champion.inspect_features(encoded, decoded.size, decoded.pixels),
    )


def _apply_thresholds(inspection: Inspection, thresholds: Thresholds | None) -> Verdict:
    if thresholds is None or inspection.score is None or inspection.warning:
        return inspection.verdict
    if inspection.score >= thresholds.reject:
        return "reject"
    return "review" if inspection.score >= thresholds.review else "pass"
