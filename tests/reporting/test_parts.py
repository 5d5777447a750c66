import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from faultline.reporting.parts import create_part_views
from faultline.storage.result_table import ResultTable
from tests.reporting.rows import make_result_row, write_results

CAMERAS = {"top": "washer", "side": "board"}
VERDICTS_BY_SEVERITY = ["pass", "review", "error", "reject"]


def compute_parts(directory, rows, cameras):
    table = ResultTable()
    create_part_views(table, cameras)
    table.sync_parts({write_results(directory, rows): None})
    parts = table.run_query("from parts")
    return {part["serial"]: (part["verdict"], part["missing_cameras"]) for part in parts}


views = st.tuples(st.sampled_from(list(CAMERAS)), st.sampled_from(VERDICTS_BY_SEVERITY))


@settings(max_examples=10)
@given(st.lists(st.lists(views, min_size=1, max_size=4), min_size=5, max_size=30))
def test_verdict_is_the_worst_view_and_a_missing_view_is_an_error(tmp_path_factory, parts):
    rows, expected = [], {}
    for serial, part in enumerate(parts):
        rows += [
            make_result_row(verdict, category=CAMERAS[camera], camera=camera, serial=str(serial))
            for camera, verdict in part
        ]
        missing = sorted(set(CAMERAS) - {camera for camera, _ in part})
        verdicts = [verdict for _, verdict in part] + ["error" for _ in missing]
        expected[str(serial)] = max(verdicts, key=VERDICTS_BY_SEVERITY.index), missing
    assert compute_parts(tmp_path_factory.mktemp("results"), rows, CAMERAS) == expected


def test_view_counts_only_if_its_own_model_scored_it(tmp_path):
    rows = [
        make_result_row(serial="wrong model", camera="top", category="washer"),
        make_result_row(serial="wrong model", camera="side", category="washer"),
        make_result_row(serial="no camera", category="washer"),
        make_result_row(serial="no camera", category="board"),
        make_result_row(serial="other product", camera="top", category="fabric"),
        make_result_row("reject", camera="top"),
    ]
    assert compute_parts(tmp_path, rows, CAMERAS) == {
        "wrong model": ("error", ["side"]),
        "no camera": ("pass", []),
        "other product": ("pass", []),
    }


@pytest.mark.parametrize("cameras", [{}, {"top": "another product"}])
def test_cameras_are_inferred_from_other_parts_without_the_setting(tmp_path, cameras):
    rows = [
        make_result_row(serial="complete", camera="top"),
        make_result_row(serial="complete", camera="side", category="board"),
        make_result_row(serial="incomplete", camera="top"),
        make_result_row(serial="other line", camera="only", category="fabric"),
    ]
    assert compute_parts(tmp_path, rows, cameras) == {
        "complete": ("pass", []),
        "incomplete": ("error", ["side"]),
        "other line": ("pass", []),
    }
