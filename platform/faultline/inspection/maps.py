"""From token errors to an anomaly map, and from the map to a score."""

import cv2
import numpy as np
from numpy.typing import NDArray

from faultline import filesystem
from faultline.errors import ImageError, UsageError
from faultline.images.masks import Mask, decode_mask
from faultline.models.views import Shape
from faultline.recipe import MapSettings, Recipe

Map = NDArray[np.float32]

_CONTEXT_SIGMA = 3.5  # tokens


def compute_anomaly_map(errors: Map, settings: MapSettings, roi: Mask | None = None) -> Map:
    """Upsampled, smoothed and squared. `settings.context` adds a wide blur of the errors."""
    rows, columns = errors.shape
    if roi is not None:  # before any blur, which would spread outside errors into the region
        inside = roi.reshape(rows, settings.upsample, columns, settings.upsample).any(axis=(1, 3))
        errors = np.where(inside, errors, np.median(errors[inside]))
    if settings.context:
        context = cv2.GaussianBlur(errors, (0, 0), _CONTEXT_SIGMA, borderType=cv2.BORDER_REFLECT)
        errors = np.asarray(errors + settings.context * context)
    score_map = cv2.resize(errors, (columns * settings.upsample, rows * settings.upsample))
    if settings.sigma:
        score_map = cv2.GaussianBlur(score_map, (0, 0), settings.sigma)
    squared: Map = np.square(score_map, dtype=np.float32)
    return squared if roi is None else squared * roi


def compute_top_k_mean(score_map: Map, k: int) -> float:
    """The mean of the `k` highest values, leaving out the zeros outside a region of interest."""
    k = max(1, min(k, int(np.count_nonzero(score_map))))
    return float(np.partition(score_map.ravel(), -k)[-k:].mean())


def compute_raw_score(errors: Map, settings: MapSettings, roi: Mask | None) -> float:
    """Returns the score of a frame's token errors, before division by the reject threshold."""
    return compute_top_k_mean(compute_anomaly_map(errors, settings, roi), settings.top_k)


def build_roi_mask(recipe: Recipe, grid: Shape) -> Mask | None:
    """Returns the union of `decision.roi` and `decision.roi_boxes`, on a token `grid`'s map."""
    settings = recipe.decision
    if not settings.roi and not settings.roi_boxes:
        return None
    rows, columns = (side * recipe.maps.upsample for side in grid)
    roi = np.zeros((rows, columns), bool)
    if settings.roi:
        try:
            mask = decode_mask(filesystem.read_bytes(filesystem.normalize_uri(settings.roi)))
        except (FileNotFoundError, ImageError) as error:
            raise UsageError(f"decision.roi: cannot read {settings.roi} ({error}).") from None
        roi |= (
            cv2.resize(mask.astype(np.float32), (columns, rows), interpolation=cv2.INTER_AREA) > 0
        )
    for left, top, right, bottom in settings.roi_boxes:
        roi[
            int(top * rows) : int(np.ceil(bottom * rows)),
            int(left * columns) : int(np.ceil(right * columns)),
        ] = True
    if not roi.any():
        raise UsageError(
            f"decision.roi: {settings.roi} is all black, so nothing would be inspected."
        )
    return roi
