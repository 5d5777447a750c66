"""Detection metrics in bounded memory: pixels are accumulated in histograms."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

PRO_LIMIT = 0.3  # PRO is averaged up to this false-positive rate
_BINS = 2**19


def compute_auroc(scores: Sequence[float], defective: Sequence[bool]) -> float | None:
    """None unless both classes are present."""
    levels, level = np.unique(scores, return_inverse=True)
    is_defective = np.asarray(defective, bool)
    good_counts, defective_counts = (
        np.bincount(level[side], minlength=len(levels)) for side in (~is_defective, is_defective)
    )
    return _compute_roc_area(good_counts, defective_counts)


class PixelMetrics:
    """Pixel AUROC, average precision and per-region overlap (PRO), over any number of maps."""

    def __init__(self) -> None:
        self._good = np.zeros(_BINS)
        self._defective = np.zeros(_BINS)
        self._overlap = np.zeros(_BINS)  # each region's pixels add up to one

    def add_map(self, anomaly_map: NDArray[np.float32], mask: NDArray[np.bool_] | None) -> None:
        """`mask` is None for a good image."""
        # The leading bits of a float sort as the float does: 2,048 bins for each doubling.
        bins = (np.abs(np.maximum(anomaly_map, 0, dtype=np.float32)).view(np.uint32) >> 12).ravel()
        if mask is None or not mask.any():
            self._good += np.bincount(bins, minlength=_BINS)
            return
        inside = mask.ravel()
        region = np.asarray(cv2.connectedComponents(mask.astype(np.uint8))[1], np.intp).ravel()[
            inside
        ]
        self._good += np.bincount(bins[~inside], minlength=_BINS)
        self._defective += np.bincount(bins[inside], minlength=_BINS)
        self._overlap += np.bincount(bins[inside], 1 / np.bincount(region)[region], _BINS)

    def compute_auroc(self) -> float | None:
        return _compute_roc_area(self._good, self._defective)

    def compute_pro(self) -> float | None:
        return _compute_roc_area(self._good, self._overlap, PRO_LIMIT)

    def compute_average_precision(self) -> float | None:
        if not self._defective.any() or not self._good.any():
            return None
        true_positives = self._defective[::-1]
        precision = true_positives.cumsum() / np.maximum(
            (true_positives + self._good[::-1]).cumsum(), 1
        )
        return float((precision * true_positives).sum() / true_positives.sum())


def _compute_roc_area(
    good: NDArray[np.number], defective: NDArray[np.number], limit: float = 1.0
) -> float | None:
    """The mean height of the ROC curve up to `limit`, from counts at each rising level."""
    if not good.any() or not defective.any():
        return None
    x, y = (
        np.concatenate([[0], counts[::-1].cumsum()]) / counts.sum() for counts in (good, defective)
    )
    end = int(np.searchsorted(x, limit))  # the first point at or past the limit
    height = np.interp(limit, x[end - 1 : end + 1], y[end - 1 : end + 1])
    area = np.trapezoid(np.append(y[:end], height), np.append(x[:end], limit))
    return float(np.clip(area / limit, 0, 1))
