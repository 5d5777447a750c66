"""Overview, Parts, API and the report, and the console's token and outages."""

import json
import re
import shutil
import socket
from pathlib import Path
from zoneinfo import ZoneInfo

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

from faultline.reporting.report import write_report
from tests.helpers import make_context, make_jpeg, read_result_rows, run_cli, write_file
from tests.reporting.rows import make_result_row, read_csv
from tests.services import wait_until
from tests.serving.conftest import INJECTION_STRING
from tests.serving.console.browsing import add_results, assert_fits_width
from tests.serving.console.conftest import serve_console

A4_PRINTABLE_WIDTH = 703  # CSS pixels


def test_overview_lists_each_category_with_its_trend(page):
    page.goto("/")
    row = page.get_by_role("row").filter(has_text="board")
    expect(row).to_contain_text(re.compile(r"v\d"))
    expect(row.locator("rect.volume").first).to_be_visible()
    expect(page.locator(".legend")).to_contain_text("reject rate")
    assert len(set(page.locator(".trend > text:first-of-type").all_text_contents())) == 1
    assert "1 images" not in page.content()


def test_chips_have_sufficient_contrast(page):
    def compute_luminance(colour):
        channels = np.array(re.findall(r"\d+", colour)[:3], float) / 255
        return ((channels + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722]

    page.goto("/")
    for verdict in ("pass", "review", "reject"):
        text, background = page.locator(".chip").first.evaluate(
            """(chip, verdict) => {
                chip.className = `chip ${verdict}`;
                return [getComputedStyle(chip).color, getComputedStyle(chip).backgroundColor];
            }""",
            verdict,
        )
        assert (compute_luminance(background) + 0.05) / (compute_luminance(text) + 0.05) >= 4.5


def test_counts_agree_from_overview_through_every_page_of_the_queue(page, console, tmp_path):
    rows = [
        make_result_row("reject", category="gasket", defect_type=name)
        for name in ["crack"] * 150 + [INJECTION_STRING] * 55
    ]
    with add_results(console, tmp_path, rows):
        page.goto("/")
        expect(page.locator("#pareto tbody th")).to_have_text(
            ["crack", INJECTION_STRING, "no known type"]
        )
        page.get_by_role("row").filter(has_text="gasket").get_by_role(
            "link", name="205 images"
        ).click()
        expect(page.locator("#queue-count")).to_contain_text("1 to 200 of 205 images")
        page.get_by_text("Next page").click()
        expect(page.locator("#queue-count")).to_contain_text("201 to 205 of 205 images")
        expect(page.locator("#queue li")).to_have_count(5)
        page.goto("/")
        page.locator("#pareto").get_by_text(INJECTION_STRING).click()
        expect(page.locator("#queue li")).to_have_count(55)


def test_unreadable_results_are_named_and_hide_no_others(page, console, tmp_path):
    with add_results(console, tmp_path / "results", [make_result_row(category="gasket")]):
        shutil.rmtree(tmp_path / "results")
        write_file(tmp_path / "results", b"not a directory")
        wait_until(lambda: "left out" in console.client.get("/").text, 10)
        page.goto("/")
        expect(page.get_by_text("Some results are left out")).to_contain_text(str(tmp_path))
        expect(page.locator("rect.volume").first).to_be_visible()


def test_yield_counts_parts_and_a_part_is_found_by_its_serial(page):
    page.goto("/")
    expect(page.locator("#part-figures")).to_contain_text("Yield33.3%1 part passed")
    page.get_by_role("link", name="Parts").click()
    expect(page.locator("#failed-parts tbody tr")).to_have_count(2)
    for serial, verdict, image_count in (
        ("SN-1", "pass", 2),
        ("SN-2", "reject", 2),
        ("SN-3", "error", 1),
    ):
        page.fill("[name=serial]", serial)
        page.keyboard.press("Enter")
        expect(page.locator("#part .verdict")).to_have_text(verdict)
        expect(page.locator(".gallery img")).to_have_count(image_count)
    expect(page.locator("#part")).to_contain_text("No image from: side")
    page.locator(".gallery img").click()
    expect(page.locator("#name")).to_contain_text("top/SN-3.jpg")
    page.goto(f"/parts?serial={INJECTION_STRING}")
    expect(page.locator(".empty")).to_contain_text(f"has the serial number {INJECTION_STRING}")


def test_times_are_in_the_time_zone_of_the_browser(open_page, console):
    row = next(row for row in read_result_rows(console.root / "results") if row["line"] == "L2")
    page = open_page(timezone_id="Pacific/Auckland")
    page.goto("/review?line=L2&verdict=all", wait_until="commit")
    local_time = row["taken_at"].astimezone(ZoneInfo("Pacific/Auckland"))
    expect(page.locator("#queue li")).to_contain_text(f"{local_time:%d %b %H:%M}")
    assert "(UTC)" in console.client.get("/", headers={"cookie": "timezone=../x"}).text


def test_api_page_has_an_example_for_this_server(page, console):
    page.goto("/docs")
    url = page.locator("#example-request").inner_text().split()[-1]
    assert url == f"{console.url}/v1/categories/board/inspect"
    expect(page.get_by_text("?overlay=true").first).to_be_visible()
    example = json.loads(page.locator("#example-response").inner_text())
    assert console.client.post(url, content=make_jpeg("board")).json().keys() == example.keys()


def test_pages_fit_a_phone(phone_page):
    for path, selector in (
        ("/", "nav a, .trend, .camera, .legend, .figures div"),
        ("/parts", "#failed-parts .chip"),
        ("/parts?serial=SN-2", ".gallery figure"),
        ("/review", "#viewer, #filters select, figure > .actions > button, #queue li"),
        ("/docs", "section.card"),
    ):
        phone_page.goto(path)
        assert_fits_width(phone_page, selector)


def test_report_is_self_contained_and_keeps_names_as_text(page, console, tmp_path):
    day = ["--since", "2026-03-01", "--until", "2026-03-01"]
    results = console.root / "results"
    run_cli(console.home.uri, "report", results, "--out", tmp_path / "day.html", *day)
    page.goto(f"file://{tmp_path}/day.html")
    expect(page.locator(".figures")).to_contain_text("33.3%")
    expect(page.locator(".gallery img")).to_have_count(2)
    expect(page.locator(".gallery figcaption").first).to_contain_text(INJECTION_STRING)
    assert {row["line"] for row in read_csv(tmp_path / "day.csv")} == {"L2", f"'{INJECTION_STRING}"}


def test_score_command_writes_a_report(console, tmp_path):
    write_file(tmp_path / "archive/washer/part.jpg", make_jpeg())
    home = shutil.copytree(console.home.uri, tmp_path / "home")
    run_cli(home, "score", tmp_path / "archive", "--out", tmp_path / "results")
    assert len(list(tmp_path.glob("results/_reports/*.html"))) == 1


@pytest.mark.parametrize(("media", "width"), [("screen", 390), ("print", A4_PRINTABLE_WIDTH)])
def test_report_shows_trend_and_drift_on_a_phone_and_on_paper(
    open_page, console, tmp_path, media, width
):
    write_report(str(console.root / "part results"), str(tmp_path / "r.html"))
    page = open_page(viewport={"width": width, "height": 900})
    page.emulate_media(media=media)
    page.goto(f"file://{tmp_path}/r.html")
    assert_fits_width(page, ".trend, .camera, .figures div, #failed-parts, .gallery figure")


def test_every_console_route_requires_the_token(console):
    result_path = f"/console/results/{read_result_rows(console.root / 'results')[0]['id']}"
    get_paths = ["/", "/review", "/parts", "/try", "/tune", "/docs", "/console/tuning"]
    get_paths += [f"{result_path}/{name}" for name in ("image", "overlay", "thumbnail", "regions")]
    post_paths = [f"{result_path}/mark", "/console/try", "/console/try/mark", "/console/tuning"]
    for credentials in (None, ("night shift", "wrong token")):
        with httpx.Client(base_url=console.url, auth=credentials) as client:
            responses = [*map(client.get, get_paths), *map(client.post, post_paths)]
        assert {response.status_code for response in responses} == {401}


def test_console_outlasts_a_registry_outage_and_a_storage_outage(console, tmp_path, monkeypatch):
    home = Path(shutil.copytree(console.home.uri, tmp_path / "home"))
    rows = read_result_rows(console.root / "results")
    mark_path = f"/console/results/{rows[0]['id']}/mark"
    mark = {"label": "defective", "who": "day shift"}
    with socket.socket() as closed_port:  # bound, but not listening
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv(
            "MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed_port.getsockname()[1]}"
        )
        with serve_console(make_context(home)) as server:
            client = server.client
            overview = client.get("/").text
            assert "registry cannot be read" in overview and "washer" in overview
            assert client.post(mark_path, json=mark).json()["label"] == "defective"
            tuning = client.get("/console/tuning?category=washer")
            assert tuning.status_code == 503 and "MLflow" in tuning.json()["detail"]
            assert client.post("/console/try?category=washer", content=make_jpeg()).is_success

            home.rename(tmp_path / "unmounted")
            home.write_bytes(b"")  # every path below it now fails
            wait_until(lambda: "left out" in client.get("/").text, 30)
            assert "rect" in client.get("/").text
            review = client.get("/review")
            assert review.status_code == 503 and "This page is unavailable" in review.text
            assert client.post(mark_path, json=mark).status_code == 503
            assert client.post("/console/try?category=washer", content=make_jpeg()).is_success

            home.unlink()
            (tmp_path / "unmounted").rename(home)
            wait_until(lambda: "left out" not in client.get("/").text, 30)
            assert "day shift" in client.get("/review?marked=true&verdict=all").text
