"""Actions and measurements that the browser tests share."""

from contextlib import contextmanager

from faultline import filesystem
from faultline.storage import results
from tests.services import wait_until

_CLIPPED_ELEMENTS_SCRIPT = """elements => elements
    .filter(element => {
        const { left, right, width } = element.getBoundingClientRect();
        return !width || left < 0 || right > document.documentElement.clientWidth;
    })
    .map(element => element.outerHTML.slice(0, 80))"""


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def drag_on_image(page, start, end):
    """`start` and `end` are fractions of the image."""
    page.locator("#viewer").scroll_into_view_if_needed()
    frame = page.locator("#canvas").bounding_box()
    for (x, y), change_button in ((start, page.mouse.down), (end, page.mouse.up)):
        page.mouse.move(frame["x"] + x * frame["width"], frame["y"] + y * frame["height"])
        change_button()


def assert_fits_width(page, selector):
    """The page does not scroll sideways, and every element of `selector` is shown whole."""
    assert page.locator(selector).count()
    clipped_elements = page.locator(selector).evaluate_all(_CLIPPED_ELEMENTS_SCRIPT)
    assert not clipped_elements, clipped_elements
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


@contextmanager
def add_results(console, directory, rows):
    """Makes `rows`, of a category of their own, part of the console's results for a while."""
    results.append_rows(str(directory), rows)
    existing_files = set(filesystem.walk_files(f"{console.home.uri}/archives"))
    console.home.register_results_directory(str(directory))
    wait_until(lambda: rows[0]["category"] in console.client.get("/").text, 30)
    try:
        yield
    finally:
        for file in set(filesystem.walk_files(f"{console.home.uri}/archives")) - existing_files:
            filesystem.remove_file(file.uri)
        wait_until(lambda: rows[0]["category"] not in console.client.get("/").text, 30)
