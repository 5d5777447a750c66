"""The histogram of a model's scores."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from faultline.evaluation.evaluate import Evaluation

_MIN_SCORE = 1e-3  # the axis is logarithmic
_BIN_COUNT = 60


def plot_score_histogram(
    calibration_scores: Sequence[float],
    evaluation: Evaluation,
    review_score: float,
) -> bytes:
    """Returns a PNG with one row for each group of images, and both thresholds."""
    groups = [
        ("good, calibration", calibration_scores, "#7b8898"),
        ("good, test", evaluation.good, "#14804f"),
        ("defective, test", evaluation.defective, "#c62b2b"),
    ]
    groups = [group for group in groups if len(group[1])]
    scores = np.concatenate([[review_score, 1.0], *(values for _, values, _ in groups)])
    scores = scores.clip(_MIN_SCORE)
    low, high = scores.min() / 1.2, scores.max() * 1.2
    # The reject threshold is a bin edge, so that no bar spans it.
    step = np.log(high / low) / _BIN_COUNT
    bins = np.exp(step * np.arange(np.log(low) // step, np.log(high) // step + 2))

    figure = Figure(figsize=(9, 1 + len(groups)), layout="constrained")
    rows = figure.subplots(len(groups), sharex=True, squeeze=False)[:, 0]
    for axes, (label, values, colour) in zip(rows, groups, strict=True):
        axes.hist(np.clip(values, _MIN_SCORE, None), bins, color=colour)
        lines = [
            axes.axvline(review_score, color="#d99200", linestyle="--"),
            axes.axvline(1.0, color="black"),
        ]
        axes.set_title(f"{label} ({len(values):,})", loc="left", fontsize="medium")
        axes.set(xscale="log", ylabel="images")
        axes.yaxis.set_major_locator(MaxNLocator(3, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    rows[-1].set_xlabel("score")
    rows[-1].xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    rows[-1].xaxis.set_major_formatter("{x:g}")
    rows[-1].xaxis.set_minor_formatter(NullFormatter())
    labels = [f"review threshold, {review_score:.2f}", "reject threshold, 1"]
    figure.legend(lines, labels, loc="outside upper right", ncols=2, frameon=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()
