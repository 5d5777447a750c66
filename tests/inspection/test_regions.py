import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage

from faultline.inspection.regions import cap_by_area, find_regions

maps = arrays(
    np.float32,
    st.tuples(st.integers(1, 12), st.integers(1, 12)),
    elements=st.floats(0, 2, width=32),
)
sizes = st.tuples(st.integers(1, 500), st.integers(1, 500))


@given(maps, sizes)
def test_there_is_one_region_inside_the_frame_for_each_patch(score_map, size):
    regions = find_regions(score_map, 1.0, size)
    assert len(regions) == ndimage.label(score_map >= 1, np.ones((3, 3)))[1]
    assert all(
        0 <= r.x < r.x + r.width <= size[0] and 0 <= r.y < r.y + r.height <= size[1]
        for r in regions
    )
    assert not regions or regions[0].score == score_map.max()


@given(maps, sizes, st.integers(1, 5000))
def test_a_smallest_area_only_lowers_a_score_and_leaves_it_a_region(score_map, size, area):
    capped = cap_by_area(float(score_map.max()), score_map, size, area)
    assert capped <= score_map.max()
    assert capped == 0 or find_regions(score_map, capped, size, area)
