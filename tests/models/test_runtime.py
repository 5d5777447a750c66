import pytest

from faultline.errors import UsageError
from faultline.models.runtime import Runtime


@pytest.mark.parametrize(
    ("name", "value"),
    [("engine", "gpu"), ("threads", -1), ("threads", "2"), ("float32", "no"), ("compile", 1)],
)
def test_invalid_setting_is_refused_by_name_and_value(name, value):
    with pytest.raises(UsageError, match=f"^{name} must be .*, got {value!r}$"):
        Runtime(**{name: value})
