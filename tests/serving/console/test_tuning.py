"""The Tuning page."""

import pytest
from playwright.sync_api import expect

from tests.helpers import FLAGS, make_context, make_jpeg, run_cli
from tests.serving.console.browsing import assert_fits_width, drag_on_image, press_keys


def test_every_source_has_a_labelled_curve_and_counts(phone_page, feedback):
    page = phone_page
    for seed in range(5):
        feedback.add_mark(make_jpeg(seed=seed, defect="foreign body"), "defective", "day shift")
    feedback.add_mark(make_jpeg(seed=0, defect="stain"), "good", "day shift")
    page.goto("/tune?category=washer")
    rows = page.locator("#sources tbody tr")
    expect(rows.filter(has_text="1 of 1 rejected")).to_contain_text("marked", ignore_case=True)
    expect(rows.filter(has_text="of 5 missed")).to_contain_text("marked", ignore_case=True)
    expect(page.locator("#chart polyline.defective")).to_have_count(2)
    expect(page.locator("#chart polyline")).to_have_count(rows.count())
    assert_fits_width(page, "#chart, #sources td, #viewer, #apply")


def test_tuning_passes_the_gate_matches_the_server_and_outlives_training(
    page, console, trained_root
):
    page.goto("/tune?category=board")
    expect(page.locator("#version")).to_have_text("version 1")
    initial_review = page.locator("#review-value").inner_text()
    page.locator("#reject").focus()
    page.keyboard.press("Home")
    expect(page.locator("#review-value")).not_to_have_text(initial_review)
    expect(page.locator("#accept-rates")).to_be_visible()
    page.keyboard.press("End")
    expect(page.locator("#review-value")).to_have_text(initial_review)
    page.click("#discard")
    expect(page.locator("#reject-value")).to_have_text("1.00")

    drag_on_image(page, (0.02, 0.02), (0.98, 0.8))
    page.click("#clear")
    page.fill("#area", "-1")
    page.click("#apply")
    expect(page.locator("#problem")).to_contain_text("min_defect_area")
    expect(page.locator("#problem")).to_be_in_viewport()
    press_keys(page, "Escape")
    drag_on_image(page, (0.98, 0.02), (0.02, 0.98))
    page.fill("#area", "20")
    page.click("#apply")
    expect(page.locator("#outcome")).to_contain_text("Version 2 is champion, and live")
    expect(page.locator("#version")).to_have_text("version 2")
    context = make_context(console.home.uri)
    decision = context.load_inspector(context.registry.get_version("board")).card.recipe.decision
    assert decision.min_defect_area == 20 and decision.reject_threshold is None
    assert decision.roi_boxes[0][0] == pytest.approx(0.02, abs=0.02)

    page.locator("#reject").focus()
    page.keyboard.press("Home")
    page.fill("#area", "150000")
    page.click("#apply")
    expect(page.locator("#outcome")).to_contain_text("Version 3 is refused")
    page.reload()
    expect(page.locator("#outcome")).to_contain_text("Version 3 is refused")
    expect(page.locator("#version")).to_have_text("version 2")
    expect(page.locator("#area")).to_have_value("20")
    summary = run_cli(console.home.uri, "train", trained_root.data, "--category", "board", *FLAGS)
    (outcome,) = summary["categories"]
    assert (outcome["status"], outcome["version"]) == ("unchanged", 2)
