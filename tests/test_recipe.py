import numpy as np
import pytest

import faultline
from faultline.errors import UsageError
from faultline.recipe import Recipe, from_dict


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"mrft": {"variant": "Published"}}, "mrft.variant must be one of slim, published"),
        ({"mrft": {"steps": True}}, "mrft.steps must be an integer, got True"),
        ({"views": {"bits": 9}}, "views.bits must be one of 8, 10"),
        ({"views": {"overlap": 99}}, r"views.overlap must be in \[0, size=18\), got 99"),
        ({"decision": {"roi_boxes": [[0, 0, 1]]}}, "decision.roi_boxes must be a list of 4"),
        ({"decision": "strict"}, "decision must be a mapping"),
        ({"method": {"name": "mrft"}}, "method must be one of mrft, ocformer"),
    ],
)
def test_fit_refuses_an_invalid_setting_by_name(settings, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        faultline.fit([], **settings)


def test_numpy_numbers_and_paths_become_json_values(tmp_path):
    recipe = from_dict(Recipe, {"mrft": {"steps": np.int64(7)}, "decision": {"roi": tmp_path}})
    assert type(recipe.mrft.steps) is int and recipe.decision.roi == str(tmp_path)
