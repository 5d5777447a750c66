from hypothesis import given
from hypothesis import strategies as st

from faultline.evaluation.drift import WINDOW_SIZE, find_onset


@given(st.integers(WINDOW_SIZE, 500), st.integers(0, 500))
def test_the_onset_is_the_change_point_despite_isolated_outliers(after_count, before_count):
    after = [n % 10 != 5 for n in range(after_count)] + [True] * 2
    before = [n % 10 == 5 for n in range(before_count)]
    assert find_onset(after + before) == len(after) - 1
