"""From images' features to a calibrated inspector. Both `fit` and `train` call this."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import cv2
import numpy as np

from faultline.errors import FaultlineError
from faultline.images.colour import ColourBaseline, measure_colour
from faultline.images.decode import Pixels, Size
from faultline.images.exposure import Exposure
from faultline.images.masks import Mask
from faultline.inspection.calibration import find_outliers, find_suspects
from faultline.inspection.card import Baseline, ModelCard, Quantiles
from faultline.inspection.held_out import calibrate_held_out
from faultline.inspection.inspector import Inspector
from faultline.inspection.maps import build_roi_mask, compute_raw_score
from faultline.models.encoder import EncoderSpec
from faultline.models.methods import METHODS
from faultline.models.runtime import Array, Runtime
from faultline.models.training_data import DefectExample, Screening, TrainingData
from faultline.recipe import Recipe

_MAX_GROUP_SIZE = 6  # near duplicates that are held out together
_AUGMENTED_COPY_COUNT = 11  # calibrate a model of a single image
_MAX_COLOUR_SAMPLE_IMAGES = 24


@dataclass(frozen=True)
class TrainingImage:
    name: str
    digest: str
    size: Size
    exposure: Exposure
    features: Callable[[], Array]  # read on demand, so that memory does not grow with the count
    pixels: Callable[[], Pixels]
    is_marked_good: bool = False


@dataclass(frozen=True)
class LabelledDefect:
    image: TrainingImage
    defect_type: str | None = None  # None if the label says only "defective"
    # At any size, covering the upright frame. None if only the image is labelled.
    read_mask: Callable[[], Mask | None] = lambda: None


def train_inspector(
    images: Sequence[TrainingImage],
    recipe: Recipe,
    encoding: EncoderSpec,
    runtime: Runtime,
    checkpoint: str | None = None,
    defects: Sequence[LabelledDefect] = (),
) -> Inspector:
    """`images` are good. `checkpoint` is the URI of a directory from which a killed fit resumes."""
    # Images were marked good because of their high scores, so they would bias the thresholds.
    ordinary = [image for image in images if not image.is_marked_good]
    marked = [image for image in images if image.is_marked_good]
    if len(ordinary) < 2:
        ordinary, marked = list(images), []
    copies = []
    if len(images) == 1:
        copies = _make_augmented_copies(images[0], encoding, runtime, recipe.training.seed)
    originals, all_images = range(len(ordinary)), [*ordinary, *copies, *marked]
    calibration_indices = range(len(ordinary) + len(copies))
    means, layouts = zip(*(_summarize_features(i.features()) for i in ordinary), strict=True)
    group_ids = _group_near_duplicates(np.stack(layouts))
    group_ids += [max(group_ids) + 1 + offset for offset in range(len(copies) + len(marked))]
    stitchers = [
        partial(encoding.stitch_errors, placement=encoding.locate_part(all_images[index].pixels))
        for index in calibration_indices
    ]
    roi = build_roi_mask(recipe, encoding.map_grid)
    score_frame = partial(compute_raw_score, settings=recipe.maps, roi=roi)

    def compute_score(index: int, errors: Array) -> float:
        return score_frame(stitchers[index](errors))

    def screen_images(errors: Mapping[int, Array]) -> Screening:
        indices = [index for index in originals if index in errors]
        scores = [compute_score(index, errors[index]) for index in indices]
        outliers, suspects = (
            {indices[position] for position in find(scores, recipe.training.set_aside)}
            for find in (find_outliers, find_suspects)
        )
        return Screening(outliers, outliers | suspects)

    training_data = TrainingData(
        recipe,
        encoding,
        runtime,
        lambda index: all_images[index].features(),
        group_ids,
        len(ordinary),
        set(range(len(calibration_indices), len(all_images))),
        screen_images,
        checkpoint,
    )
    result = METHODS[recipe.method].train_head(training_data)
    scores = {
        i: compute_score(i, result.errors[i]) for i in calibration_indices if i in result.errors
    }
    if not np.isfinite(list(scores.values())).all():
        raise FaultlineError(
            f"Training gave scores that are not finite. Lower {recipe.method}.learning_rate."
        )
    held_out = [index for index in scores if index not in result.set_aside]
    kept = [index for index in originals if index not in result.set_aside]
    mean_feature = np.mean([means[index] for index in kept], axis=0)
    novelty = [float(np.linalg.norm(means[index] - mean_feature)) for index in kept]
    tensors = {f"head.{name}": value for name, value in result.weights.items()} | {
        "mean_feature": mean_feature,
        "loss": np.array(result.loss, np.float32),
    }
    if roi is not None:
        tensors["roi"] = roi
    errors = {index: result.errors[index] for index in held_out}
    defect_types = sorted({defect.defect_type for defect in defects if defect.defect_type})
    if defects:
        from faultline.models.supervised.training import train_classifier

        score_tokens = METHODS[recipe.method].load_scorer(training_data, result.weights)
        examples = [
            _build_defect_example(defect, defect_types, encoding, score_tokens)
            for defect in defects
        ]
        supervised = train_classifier(training_data, errors, compute_score, examples, score_frame)
        errors = supervised.good_errors
        tensors |= supervised.weights | {"held_out_defects": np.stack(supervised.defect_errors)}
    tensors["held_out"] = np.stack([stitchers[i](errors[i]) for i in errors])
    card = ModelCard(
        recipe,
        encoding,
        calibrate_held_out(tensors, recipe, encoding, len(result.set_aside), bool(copies)),
        _compute_baseline([ordinary[index] for index in kept], marked, novelty),
        trained_on=tuple(image.digest for image in images),
        calibrated_on=tuple(all_images[index].name for index in held_out),
        set_aside=tuple(
            ordinary[index].name for index in sorted(result.set_aside, key=lambda i: -scores[i])
        ),
        trained_on_defects=tuple(defect.image.digest for defect in defects),
        defect_types=tuple(defect_types),
    )
    return Inspector(card, tensors, runtime)


def _build_defect_example(
    defect: LabelledDefect,
    defect_types: list[str],
    encoding: EncoderSpec,
    score_tokens: Callable[[Array], Array],
) -> DefectExample:
    placement, mask = encoding.locate_part(defect.image.pixels), defect.read_mask()
    return DefectExample(
        defect.image.features,
        score_tokens(defect.image.features()),
        None if mask is None else encoding.compute_coverage(mask, placement),
        defect_types.index(defect.defect_type) if defect.defect_type else None,
        partial(encoding.stitch_errors, placement=placement),
    )


def _summarize_features(features: Array) -> tuple[Array, Array]:
    """Returns an image's mean feature, and the concatenated mean features of its quadrants."""
    grid = features.mean(axis=0, dtype=np.float32)
    rows, columns = (np.array_split(np.arange(side), min(2, side)) for side in grid.shape[:2])
    quadrants = [grid[r][:, c].mean(axis=(0, 1)) for r in rows for c in columns]
    return grid.mean(axis=(0, 1)), np.concatenate(quadrants).astype(np.float16)


def _group_near_duplicates(descriptors: Array) -> list[int]:
    """Returns a group id for each image, equal for small groups of similar images.

    If one shot of a part were trained on and another held out, the thresholds would be too low.
    """
    if len(descriptors) == 1:
        return [0]
    from scipy.cluster import hierarchy

    order = hierarchy.leaves_list(hierarchy.linkage(descriptors.astype(np.float32), "average"))
    group_size = min(_MAX_GROUP_SIZE, max(1, len(descriptors) // 8))
    return [int(rank) // group_size for rank in np.argsort(order)]


def _make_augmented_copies(
    image: TrainingImage, encoding: EncoderSpec, runtime: Runtime, seed: int
) -> list[TrainingImage]:
    """Returns copies with a small random shift, rotation and gain."""
    rng, pixels = np.random.default_rng(seed), image.pixels()
    width, height = encoding.size
    max_degrees = 4 * 28 / max(encoding.map_grid)  # moves a corner by about one token
    copies = []
    for _ in range(_AUGMENTED_COPY_COUNT):
        angle = rng.uniform(-max_degrees, max_degrees)
        transform = cv2.getRotationMatrix2D((width / 2, height / 2), angle, 1.0)
        transform[:, 2] = transform[:, 2] + rng.uniform(-0.7, 0.7, 2) * encoding.backbone.patch
        warped = cv2.warpAffine(
            pixels, transform, encoding.size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
        )
        frame: Pixels = np.asarray(cv2.convertScaleAbs(warped, alpha=rng.uniform(0.85, 1.15)), "u1")
        features = encoding.encode_frames([frame], runtime)[0].features.astype(np.float16)
        copies.append(replace(image, features=features.copy, pixels=frame.copy))
    return copies


def _compute_baseline(
    ordinary: Sequence[TrainingImage], marked: Sequence[TrainingImage], novelty: Sequence[float]
) -> Baseline:
    images = [*ordinary, *marked]
    sizes = sorted((image.size for image in images), key=lambda size: size[0] / size[1])
    colour_sample = ordinary[:: max(1, len(ordinary) // _MAX_COLOUR_SAMPLE_IMAGES)]
    return Baseline(
        sizes[len(sizes) // 2],
        Quantiles.from_values([width / height for width, height in sizes]),
        Quantiles.from_values([image.exposure.brightness for image in images]),
        Quantiles.from_values([image.exposure.contrast for image in images]),
        Quantiles.from_values([image.exposure.sharpness for image in images]),
        Quantiles.from_values(novelty),
        ColourBaseline.from_statistics([measure_colour(i.pixels()) for i in colour_sample]),
    )
