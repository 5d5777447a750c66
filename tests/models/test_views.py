import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from faultline.models.views import WindowLayout, plan_views
from faultline.recipe import ViewSettings


@given(st.tuples(st.integers(1, 90), st.integers(1, 90)), st.integers(7, 32), st.integers(0, 6))
def test_views_cut_from_a_grid_stitch_back_into_it(grid, max_side, overlap):
    cover = WindowLayout.from_grid(grid, max_side, overlap)
    values = np.random.default_rng(0).random(grid)
    assert max(cover.window) <= max_side
    np.testing.assert_allclose(
        cover.stitch_windows(np.stack([values[window] for window in cover.list_windows()])),
        values,
        atol=1e-5,
    )


@given(st.integers(200, 8000), st.integers(200, 8000))
def test_the_grid_keeps_the_frames_aspect_within_its_budget(width, height):
    rows, columns = plan_views((width, height), ViewSettings(), 14)[0].grid
    assert 0.8 < (columns / rows) / (width / height) < 1.25
    assert 680 < rows * columns < 900


def test_the_smallest_defect_refines_the_grid_up_to_the_cameras_own():
    def plan_tiles(defect):
        return plan_views((8000, 2000), ViewSettings(smallest_defect=defect), 16)[0]

    assert plan_tiles(1).grid == plan_tiles(5).grid == (125, 500)
    assert plan_tiles(20).grid == (67, 267) and max(plan_tiles(20).window) <= 32
    assert math.prod(plan_tiles(500).count) == 1
