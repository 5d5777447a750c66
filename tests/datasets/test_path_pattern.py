from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from faultline.datasets.path_pattern import PathFields, PathPattern
from faultline.errors import ImageError

names = st.text(
    st.characters(exclude_characters="/", exclude_categories=["Cs"]), min_size=1, max_size=12
)
days = st.dates(date(2000, 1, 1), date(2003, 1, 1))
date_formats = st.sampled_from(
    [("{date}", "%Y-%m-%d"), ("{date}", "%Y%m%d"), ("{year}/{month}/{day}", "%Y/%m/%d")]
)


@given(names, names, days, date_formats)
def test_parse_path_recovers_the_formatted_fields(line, camera, day, date_format):
    pattern = PathPattern(f"{{line}}/cam-{{camera}}/{date_format[0]}/…", "{line} {camera}")
    fields = pattern.parse_path(f"{line}/cam-{camera}/{day:{date_format[1]}}/deeper/x.png")
    assert (fields.category, fields.day, fields.columns["line"]) == (f"{line} {camera}", day, line)


@given(days, days, days, date_formats)
def test_a_dated_directory_is_listed_only_within_the_date_range(
    day, first_day, second_day, date_format
):
    since, until = sorted((first_day, second_day))
    pattern, directories = (
        PathPattern(f"{{category}}/{date_format[0]}"),
        f"nut/{day:{date_format[1]}}".split("/"),
    )
    is_listed = all(
        pattern.may_contain_dates("/".join(directories[: n + 1]), since, until)
        for n in range(len(directories))
    )
    assert is_listed == (since <= day <= until)


def test_the_first_directory_is_the_category_unless_one_is_given():
    assert PathPattern("").parse_path("nut/a/b.png") == PathFields("nut", None, {})
    assert PathPattern("{line}").parse_path("a/b.png", "bolt").category == "bolt"
    with pytest.raises(ImageError, match="does not fit"):
        PathPattern("{line}/{date}").parse_path("b.png", "bolt")
    with pytest.raises(ImageError, match="--category"):
        PathPattern("").parse_path("b.png")
    with pytest.raises(ImageError, match="does not fit"):
        PathPattern("{line}/{date}").parse_path("a/2027-13-40/b.png")


def test_empty_segments_of_an_object_key_are_ignored():
    fields = PathPattern("{category}/{camera}/{serial}_*").parse_path("nut//top/S7_1.png")
    assert fields == PathFields("nut", None, {"camera": "top", "serial": "S7"})
