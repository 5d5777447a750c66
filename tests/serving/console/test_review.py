"""The review queue: marks, undo, conflicts, and the image viewer."""

import io
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from faultline.images.decode import to_png
from faultline.storage.feedback import Feedback
from tests.helpers import make_image, make_jpeg, read_result_rows
from tests.services import wait_until
from tests.serving.conftest import INJECTION_STRING
from tests.serving.console.browsing import drag_on_image, press_keys
from tests.serving.console.conftest import LARGE_IMAGE_SIZE

WASHER_QUEUE = f"/review?{urlencode({'line': INJECTION_STRING})}"  # four rejects
LARGE_IMAGE_QUEUE = "/review?search=side/SN-2"


def open_queue(page, path=WASHER_QUEUE):
    """Returns the digests of the listed images."""
    page.goto(path)
    expect(page.locator("#shown")).to_be_visible()
    return page.locator("#queue li").evaluate_all("items => items.map(li => li.dataset.content)")


def get_labels(feedback, digests):
    return [(mark := feedback.get_mark(digest)) and mark.label for digest in digests]


def expect_mark(page, index, label):
    expect(page.locator("#queue li").nth(index)).to_have_attribute("data-label", label)


def confirm_good_mark(page):
    expect(page.locator("#confirmation")).to_contain_text("times the reject threshold")
    expect(page.locator("#confirmation")).to_be_visible()
    page.keyboard.press("y")


def test_one_key_marks_an_image_and_another_undoes_it(page, feedback):
    page.goto("/review")
    with page.expect_navigation():
        page.select_option("[name=line]", INJECTION_STRING)
    with page.expect_navigation():
        page.select_option("[name=day]", "2026-03-01")
    expect(page.locator("#queue li")).to_have_count(2)
    expect(page.locator("#name")).to_contain_text(INJECTION_STRING)
    expect(page.locator("#shown")).to_have_js_property("naturalWidth", 448)
    page.fill("#note", INJECTION_STRING)
    press_keys(page, "Enter", "d", "g")
    confirm_good_mark(page)
    expect(page.locator(".mark").last).to_contain_text("good, by night shift")
    assert {(mark.label, mark.who, mark.note) for mark in feedback.get_marks().values()} == {
        ("defective", "night shift", INJECTION_STRING),
        ("good", "night shift", ""),
    }
    page.keyboard.press("u")
    expect(page.locator(".mark").last).to_have_text("")
    page.reload()
    expect(page.locator("#queue li")).to_have_count(1)
    expect(page.locator("#queue-count")).to_contain_text("1 image, and 1 already marked")
    page.goto("/review?marked=true")
    expect(page.locator(".mark")).to_contain_text(INJECTION_STRING)
    page.keyboard.press("u")
    wait_until(lambda: not feedback.get_marks(), 30)


def test_undo_reverts_the_last_change_and_no_other_mark(page, feedback):
    digests = open_queue(page)[:2]
    press_keys(page, "d", "d")
    expect_mark(page, 1, "defective")
    original_marks = feedback.get_marks()
    open_queue(page, f"{WASHER_QUEUE}&marked=true")
    page.keyboard.press("g")
    confirm_good_mark(page)
    expect_mark(page, 0, "good")
    assert get_labels(feedback, digests) == ["good", "defective"]
    press_keys(page, "u", "u", "ArrowDown")
    expect_mark(page, 0, "defective")
    expect(page.locator("#queue li").last).to_have_attribute("aria-current", "true")
    assert feedback.get_marks() == original_marks


def test_second_operator_sees_a_conflict_and_undo_keeps_their_mark(open_page, feedback):
    first, second = open_page("night shift"), open_page("day shift")
    (digest, *_), _ = open_queue(first), open_queue(second)
    first.keyboard.press("d")
    expect_mark(first, 0, "defective")
    second.keyboard.press("d")
    expect(second.locator("#problem")).to_contain_text("night shift has marked this image")
    assert feedback.get_mark(digest).who == "night shift"
    press_keys(second, "Escape", "d")
    expect(second.locator(".mark").first).to_contain_text("by day shift")
    first.keyboard.press("u")
    expect(first.locator("#problem")).to_contain_text("day shift has marked this image")
    press_keys(first, "Escape", "u", "ArrowDown")
    expect(first.locator("#queue li").nth(1)).to_have_attribute("aria-current", "true")
    assert feedback.get_mark(digest).who == "day shift"


def test_failed_request_pauses_marking_until_the_error_is_dismissed(page, feedback):
    digests, held_routes = open_queue(page), []
    page.route("**/mark", lambda route: held_routes.append(route), times=1)
    with page.expect_request("**/mark"):
        press_keys(page, "d", "d", "g")
    wait_until(lambda: page.evaluate("1") and held_routes, 30)[0].abort()
    expect(page.locator("#problem")).to_contain_text("Marking is paused")
    press_keys(page, "d", "ArrowDown")
    expect(page.locator("#queue li").nth(1)).to_have_attribute("aria-current", "true")
    expect(page.locator("#problem")).to_be_in_viewport()
    assert feedback.get_marks() == {}
    press_keys(page, "Escape", "d")
    expect_mark(page, 1, "defective")
    assert get_labels(feedback, digests) == [None, "defective", None, None]


def test_declined_good_mark_stores_nothing_and_drops_the_queued_keys(page, console, feedback):
    open_queue(page)
    result_id = page.locator("#queue li").first.get_attribute("data-id")
    press_keys(page, "g", "d")
    expect(page.locator("#confirmation")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator("#confirmation")).to_be_hidden()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#queue li").nth(1)).to_have_attribute("aria-current", "true")
    body = {"label": "good", "who": "a script"}
    assert console.client.post(f"/console/results/{result_id}/mark", json=body).status_code == 409
    assert feedback.get_marks() == {}


def test_defective_mark_takes_a_type_and_a_box(page, feedback):
    digests = open_queue(page)
    drag_on_image(page, (0.6, 0.5), (0.2, 0.25))
    page.keyboard.press("t")
    page.keyboard.type(INJECTION_STRING)
    press_keys(page, "Enter", "d", "1")
    expect_mark(page, 1, "defective")
    with_box, without_box = (feedback.get_mark(digest) for digest in digests[:2])
    assert with_box.box == pytest.approx((0.2, 0.25, 0.6, 0.5), abs=0.01)
    assert (with_box.defect_type, without_box.defect_type) == (INJECTION_STRING, INJECTION_STRING)
    assert without_box.box is None
    open_queue(page, f"{WASHER_QUEUE}&marked=true")
    expect(page.locator("#boxes rect")).to_be_visible()
    expect(page.locator("#defect-types button").first).to_contain_text(INJECTION_STRING)
    page.click("#remove-mark")
    expect_mark(page, 0, "")


def test_input_does_not_follow_to_the_next_image_and_back_shows_current_marks(open_page, feedback):
    page = open_page(user="")
    digests = open_queue(page, f"{WASHER_QUEUE}&marked=all")
    page.fill("#who", "typed name")
    press_keys(page, "Escape", "n", "x", "Escape")
    expect(page.locator("#note")).to_have_value("x")
    drag_on_image(page, (0.2, 0.2), (0.4, 0.4))
    press_keys(page, "ArrowDown", "d")
    expect_mark(page, 1, "defective")
    mark = feedback.get_mark(digests[1])
    assert (mark.who, mark.note, mark.box) == ("typed name", "", None)
    page.goto("/")
    page.go_back()
    expect_mark(page, 1, "defective")


def test_passed_images_are_found_and_marked(page, console, feedback):
    files = {"file": ("returned.png", to_png(make_image(seed="train5")))}
    response = console.client.post("/v1/categories/washer/inspect", files=files)
    assert response.json()["verdict"] == "pass"
    wait_until(lambda: "returned.png" in console.client.get("/review?verdict=pass").text, 30)
    page.goto("/review?verdict=pass")
    page.fill("[name=search]", "RETURNED")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    expect(page.locator("#shown")).to_have_js_property("naturalWidth", 448)
    page.keyboard.press("d")
    expect_mark(page, 0, "defective")
    (image_uri,) = feedback.list_marked_images("defective").values()
    assert Path(image_uri).read_bytes() == files["file"][1]
    served = console.client.get(f"/console/results/{response.json()['id']}/image").content
    assert np.array_equal(Image.open(io.BytesIO(served)), make_image(seed="train5"))

    open_queue(page, "/review?verdict=pass&line=L2")
    page.keyboard.press("g")
    expect_mark(page, 0, "good")
    assert len(Feedback(console.home, "board").list_marked_images("good")) == 1


def test_changed_file_is_neither_shown_nor_marked(console, feedback):
    rows = read_result_rows(console.root / "results")
    row = next(row for row in rows if row["uri"].endswith("3.jpg"))
    path, url = Path(row["uri"]), f"/console/results/{row['id']}"
    original = console.client.get(f"{url}/image").content
    assert original == path.read_bytes()
    path.write_bytes(make_jpeg(seed="something else"))
    responses = [
        console.client.get(f"{url}/image"),
        console.client.get("/console/results/unknown/image"),
        console.client.post(f"{url}/mark", json={"label": "defective", "who": "day shift"}),
    ]
    path.write_bytes(original)
    assert [response.status_code for response in responses] == [404, 404, 404]


def test_zoom_reaches_camera_resolution_and_survives_the_heat_map_toggle(page, console, feedback):
    open_queue(page, LARGE_IMAGE_QUEUE)
    expect(page.locator("#shown")).to_have_js_property("naturalWidth", LARGE_IMAGE_SIZE[0])
    expect(page.locator("#outlines rect").first).to_be_visible()
    canvas, stage = page.locator("#canvas"), page.locator("#viewer").bounding_box()
    fitted = canvas.bounding_box()
    page.keyboard.press("z")
    assert canvas.bounding_box()["width"] > fitted["width"]
    expect(page.locator("#outlines rect").first).to_be_in_viewport()
    press_keys(page, "0", *"++++++")
    zoomed = canvas.bounding_box()
    assert zoomed["width"] >= LARGE_IMAGE_SIZE[0]

    def drag_across_stage():
        page.mouse.move(stage["x"] + 200, stage["y"] + 100)
        page.mouse.down()
        page.mouse.move(stage["x"] + 260, stage["y"] + 140)
        page.mouse.up()

    drag_across_stage()
    panned = canvas.bounding_box()
    assert (panned["x"], panned["y"]) == pytest.approx((zoomed["x"] + 60, zoomed["y"] + 40), abs=1)
    page.keyboard.press("o")
    expect(page.locator("#overlay")).to_be_hidden()
    expect(page.locator("#outlines")).to_be_hidden()
    assert canvas.bounding_box() == panned

    page.keyboard.press("b")
    drag_across_stage()
    page.keyboard.press("d")
    expect_mark(page, 0, "defective")
    (mark,) = Feedback(console.home, "board").get_marks().values()
    assert mark.box[0] * panned["width"] + panned["x"] == pytest.approx(stage["x"] + 200, abs=1)


def test_phone_zooms_by_pinch_and_marks_by_tap(phone_page, console, feedback):
    page = phone_page
    open_queue(page, LARGE_IMAGE_QUEUE)
    fitted = page.locator("#canvas").bounding_box()
    x, y = fitted["x"] + fitted["width"] / 2, fitted["y"] + fitted["height"] / 2
    session = page.context.new_cdp_session(page)
    for kind, distance in (
        ("touchStart", 20),
        ("touchMove", 50),
        ("touchMove", 80),
        ("touchEnd", 0),
    ):
        points = [{"x": x + sign * distance, "y": y} for sign in (-1, 1) if distance]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    wait_until(lambda: page.locator("#canvas").bounding_box()["width"] > 3 * fitted["width"], 30)
    page.tap("#defective")
    expect_mark(page, 0, "defective")


@pytest.mark.parametrize("width", [390, 900])
def test_image_stays_in_view_while_moving_through_the_queue(open_page, width):
    page = open_page(viewport={"width": width, "height": 700})
    digests = open_queue(page, "/review?verdict=all")
    press_keys(page, *["ArrowDown"] * len(digests))
    expect(page.locator("#queue li").last).to_have_attribute("aria-current", "true")
    expect(page.locator("#viewer")).to_be_in_viewport(ratio=1)
