"""Scores and thresholds from the held-out token errors that a model stores."""

from collections.abc import Mapping

from faultline.inspection.calibration import Thresholds, calibrate_thresholds
from faultline.inspection.maps import compute_raw_score
from faultline.models.encoder import EncoderSpec
from faultline.models.runtime import Array
from faultline.recipe import Recipe


def score_held_out(
    tensors: Mapping[str, Array], name: str, recipe: Recipe, encoding: EncoderSpec
) -> list[float]:
    """Returns a raw score for each image in `tensors[name]`, which format 1 stores by tile."""
    return [
        compute_raw_score(
            encoding.tiles.stitch_windows(errors) if errors.ndim == 3 else errors,
            recipe.maps,
            tensors.get("roi"),
        )
        for errors in tensors.get(name, ())
    ]


def calibrate_held_out(
    tensors: Mapping[str, Array],
    recipe: Recipe,
    encoding: EncoderSpec,
    set_aside_count: int,
    is_single_image: bool,
) -> Thresholds:
    is_format_1 = tensors["held_out"].ndim == 4  # all its held-out scores set both thresholds
    return calibrate_thresholds(
        score_held_out(tensors, "held_out", recipe, encoding),
        set_aside_count,
        recipe.decision,
        is_single_image,
        0 if is_format_1 else recipe.training.set_aside,
        score_held_out(tensors, "held_out_defects", recipe, encoding),
    )
