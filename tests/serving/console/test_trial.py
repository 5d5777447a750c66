"""Try it."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.helpers import make_jpeg, write_file
from tests.services import wait_until
from tests.serving.console.browsing import assert_fits_width, drag_on_image, press_keys


@pytest.fixture
def stained_file(tmp_path):
    return write_file(tmp_path / "stained.jpg", make_jpeg(seed=9, defect="stain"))


def test_result_has_a_verdict_a_heat_map_and_a_similar_good_image(
    phone_page, stained_file, tmp_path
):
    page = phone_page
    page.goto("/try?category=washer")
    page.set_input_files("#file", stained_file)
    expect(page.locator("#verdict")).to_have_text("reject")
    expect(page.locator("#outlines rect").first).to_be_visible()
    expect(page.locator("#similar")).to_have_js_property("naturalWidth", 448)
    assert_fits_width(page, "#viewer, #similar, #regions")
    page.locator("#opacity").fill("0.5")
    expect(page.locator("#heat")).to_have_css("opacity", "0.5")
    page.set_input_files("#file", write_file(tmp_path / "b.jpg", b"junk"))
    expect(page.locator("#problem")).to_contain_text("not an image")
    expect(page.locator("#result")).to_be_hidden()


def test_only_the_latest_request_is_shown_and_it_names_its_image_and_category(page, stained_file):
    page.goto("/try?category=washer")
    page.set_input_files("#file", stained_file)
    expect(page.locator("#name")).to_have_text("stained.jpg, inspected as washer")
    held_routes = []
    page.route("**/console/try?category=board", lambda route: held_routes.append(route))
    page.select_option("#category", "board")
    expect(page.locator("#busy")).to_have_text("Inspecting stained.jpg as board…")
    expect(page.locator("#verdict")).to_be_hidden()
    page.select_option("#category", "washer")
    expect(page.locator("#verdict")).to_be_visible()
    with page.expect_request_finished():
        wait_until(lambda: page.evaluate("1") and held_routes, 30)[0].continue_()
    page.wait_for_timeout(200)
    expect(page.locator("#name")).to_have_text("stained.jpg, inspected as washer")
    expect(page.locator("#problem")).to_be_hidden()
    with page.expect_request("**/console/try?category=washer"):
        page.set_input_files("#file", stained_file)
    expect(page.locator("#verdict")).to_be_visible()


def test_dropped_directory_is_named_as_one(page, tmp_path):
    page.goto("/try")
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(tmp_path)], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 300, "y": 150, "data": data})
    expect(page.locator("#problem")).to_contain_text(f"{tmp_path.name}: it is a directory")


def test_tried_file_is_stored_only_when_marked(page, feedback, stained_file):
    page.goto("/try?category=washer")
    page.set_input_files("#file", stained_file)
    expect(page.locator("#verdict")).to_have_text("reject")
    assert feedback.get_marks() == {}
    drag_on_image(page, (0.25, 0.25), (0.5, 0.75))
    page.fill("#defect-type", "stain")
    press_keys(page, "Enter", "d")
    expect(page.locator("#current-mark")).to_contain_text("defective (stain), by night shift")
    (mark,) = feedback.get_marks().values()
    assert mark.box == pytest.approx((0.25, 0.25, 0.5, 0.75), abs=0.01)
    assert mark.uri == "upload:stained.jpg"
    assert (
        Path(feedback.get_image_uri(mark.content)).read_bytes() == Path(stained_file).read_bytes()
    )
    page.reload()
    page.set_input_files("#file", stained_file)
    page.click("#remove-mark")
    expect(page.locator("#current-mark")).to_be_hidden()
    assert feedback.get_marks() == {}


@pytest.mark.parametrize(
    ("category", "image", "fields", "expected_status"),
    [
        ("washer", b"junk", {}, 422),
        ("unknown", None, {}, 404),
        ("washer", None, {"label": "perfect"}, 422),
        ("washer", None, {"box": [0, 0, 2, 1]}, 422),
        ("washer", None, {"who": " "}, 422),
    ],
)
def test_invalid_mark_is_refused(console, feedback, category, image, fields, expected_status):
    response = console.client.post(
        f"/console/try/mark?category={category}",
        data={"mark": json.dumps({"label": "defective", "who": "day shift"} | fields)},
        files={"file": ("part.jpg", image or make_jpeg())},
    )
    assert response.status_code == expected_status and feedback.get_marks() == {}
