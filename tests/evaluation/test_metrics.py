import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from sklearn.metrics import average_precision_score, roc_auc_score

from faultline.datasets.samples import Sample
from faultline.evaluation.evaluate import evaluate_inspections
from faultline.evaluation.metrics import PixelMetrics, compute_auroc
from faultline.filesystem import FileInfo
from faultline.inspection.result import Inspection


def compute_reference_pro(maps, masks):
    """Bergmann et al.: the mean overlap of regions against the false-positive rate, up to 0.3."""
    regions = []
    for heat, mask in zip(maps, masks, strict=True):
        labels, count = ndimage.label(mask, np.ones((3, 3)))
        regions += [heat[labels == label] for label in range(1, count + 1)]
    levels = [np.inf, *np.unique(maps)[::-1]]
    rates = [(maps[~masks] >= level).mean() for level in levels]
    overlaps = [np.mean([(region >= level).mean() for region in regions]) for level in levels]
    return np.interp((np.arange(20_000) + 0.5) * 0.3 / 20_000, rates, overlaps).mean()


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=1))
def test_image_auroc_is_scikit_learns(pairs):
    scores, labels = zip(*pairs, strict=True)
    expected = pytest.approx(roc_auc_score(labels, scores)) if len(set(labels)) == 2 else None
    assert compute_auroc(scores, labels) == expected


@pytest.mark.parametrize("seed", range(8))
def test_pixel_metrics_match_their_references(seed):
    rng = np.random.default_rng(seed)
    masks = ndimage.gaussian_filter(rng.normal(size=(4, 20, 20)), (0, 1.5, 1.5)) > 0.2
    masks[0] = False
    maps = (
        np.exp(rng.normal(size=masks.shape) + masks * rng.uniform(0, 3)) * 10.0 ** (seed - 4)
    ).astype(np.float32)
    maps = np.minimum(maps, np.quantile(maps, 0.9)) if seed % 2 else maps  # many ties
    metrics = PixelMetrics()
    for heat, mask in zip(maps, masks, strict=True):
        metrics.add_map(heat, mask)
    assert metrics.compute_auroc() == pytest.approx(
        roc_auc_score(masks.ravel(), maps.ravel()), abs=1e-3
    )
    assert metrics.compute_average_precision() == pytest.approx(
        average_precision_score(masks.ravel(), maps.ravel()), abs=2e-3
    )
    assert metrics.compute_pro() == pytest.approx(compute_reference_pro(maps, masks), abs=1e-3)


def test_only_the_metrics_that_the_labels_allow_exist():
    defective = Sample(FileInfo("a", 0, 0, ""), "test", defective=True)
    verdicts = [Inspection("pass", 0.1), Inspection("review", 0.9), Inspection.from_error("empty")]
    result = evaluate_inspections((defective, inspection) for inspection in verdicts)
    assert {name: value for name, value in result.metrics.items() if value is not None} == {
        "escape_rate": 0.5
    }
    assert result.problems == ["a: empty"]
