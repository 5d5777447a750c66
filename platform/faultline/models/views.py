"""Multi-view patch inference (MVPI): overlapping views of a frame, stitched back together.

A frame is resized to a grid of tokens. A large grid is cut into tiles, so that cost grows with
the area, and each tile into the views that the backbone sees. All sizes are (rows, columns) of
tokens.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from faultline.recipe import ViewSettings

Shape = tuple[int, int]

_MAX_TILE_SIZE, _TILE_OVERLAP = 32, 4
_DEFECTS_PER_TOKEN = 1.5  # a token may span this many times the smallest defect
_ASPECT_STEPS = 6  # for each doubling; coarse, so that new images rarely move the grid


@dataclass(frozen=True)
class WindowLayout:
    """Equal windows, evenly spread over a grid."""

    grid: Shape
    window: Shape
    count: Shape

    @classmethod
    def from_grid(cls, grid: Shape, max_side: int, overlap: int) -> "WindowLayout":
        """The fewest and smallest windows that overlap by `overlap` and stay within `max_side`."""
        rows, columns = (
            max(1, math.ceil((side - overlap) / (max_side - overlap))) for side in grid
        )
        height, width = (
            math.ceil((side + (n - 1) * overlap) / n)
            for side, n in zip(grid, (rows, columns), strict=True)
        )
        return cls(grid, (height, width), (rows, columns))

    def list_windows(self, scale: int = 1) -> list[tuple[slice, slice]]:
        """Returns each window's slices: in tokens, or in pixels if `scale` is the patch size."""
        rows, columns = (
            [
                slice(start * scale, (start + window) * scale)
                for start in np.linspace(0, side - window, count).round().astype(int).tolist()
            ]
            for side, window, count in zip(self.grid, self.window, self.count, strict=True)
        )
        return [(row, column) for row in rows for column in columns]

    def compute_weights(self) -> NDArray[np.float32]:
        """Returns each window's weight for each of its tokens. A token's weights sum to 1.

        The weight increases toward a window's centre, where a token has context on every side.
        """
        row_weights, column_weights = (
            np.minimum(np.arange(n) + 1, n - np.arange(n)) for n in self.window
        )
        tent = np.outer(row_weights, column_weights).astype(np.float32)
        total = np.zeros(self.grid, np.float32)
        for window in self.list_windows():
            total[window] += tent
        return np.stack([tent / total[window] for window in self.list_windows()])

    def stitch_windows(self, values: NDArray[np.floating]) -> NDArray[np.float32]:
        """(windows, rows, columns) to one value for each token of the grid."""
        if self.count == (1, 1):
            return values[0].astype(np.float32)
        grid = np.zeros(self.grid, np.float32)
        for window, weighted in zip(
            self.list_windows(), values * self.compute_weights(), strict=True
        ):
            grid[window] += weighted
        return grid


def plan_views(
    size: tuple[float, float], settings: ViewSettings, patch: int
) -> tuple[WindowLayout, WindowLayout]:
    """The tiles of a frame of `size` (width, height) pixels, and the views of each tile."""
    width, height = size
    aspect = (
        2 ** (round(math.log2(width / height) * _ASPECT_STEPS) / _ASPECT_STEPS)
        if settings.keep_aspect
        else 1.0
    )
    rows = max(4, round(math.sqrt(settings.tokens / aspect)))
    columns = max(4, round(math.sqrt(settings.tokens * aspect)))
    tiles = WindowLayout((rows, columns), (rows, columns), (1, 1))
    if settings.smallest_defect:
        # A token's side in the camera's pixels. The grid is never finer than the camera's own.
        span = max(patch, settings.smallest_defect * _DEFECTS_PER_TOKEN)
        fine_grid = max(4, math.ceil(height / span)), max(4, math.ceil(width / span))
        if math.prod(fine_grid) > rows * columns:
            tiles = WindowLayout.from_grid(fine_grid, _MAX_TILE_SIZE, _TILE_OVERLAP)
    return tiles, WindowLayout.from_grid(tiles.window, settings.size, settings.overlap)
