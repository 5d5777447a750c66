"""The real application under uvicorn in this process, with a token, and a real browser."""

import shutil
import socket
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from faultline.hashing import compute_sha256
from faultline.serving.app import create_app
from faultline.serving.service import InspectionService
from faultline.storage.feedback import Feedback
from faultline.workflows.scoring.pipeline import score_archive
from tests.helpers import make_context, make_image, make_jpeg, require_program, write_file
from tests.services import wait_until
from tests.serving.conftest import INJECTION_STRING, TOKEN

OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-quic",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 390, "height": 844}
LARGE_IMAGE_SIZE = (4096, 3072)


@contextmanager
def serve_console(context):
    service = InspectionService(context.config, context.home, compute_sha256(TOKEN.encode()))
    server = uvicorn.Server(uvicorn.Config(create_app(service), log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        headers = {"authorization": f"Bearer {TOKEN}"}
        try:
            with httpx.Client(base_url=url, headers=headers, timeout=120) as client:
                wait_until(lambda: client.get("/readyz").is_success)
                yield SimpleNamespace(url=url, client=client, context=context, home=context.home)
        finally:
            server.should_exit = True
            thread.join()
            service.close()


def generate_archives(root):
    """`archive` has four defective washers and a good board; `parts` has three serial numbers."""
    for index in range(4):
        directory = root / f"archive/{INJECTION_STRING}/washer/2026-03-0{index % 2 + 1}"
        image = make_jpeg(seed=index, defect="stain")
        write_file(directory / f"{INJECTION_STRING}{index}.jpg", image)
    write_file(root / "archive/L2/board/2026-03-01/good.jpg", make_jpeg("board", "train1"))
    for index, serial in enumerate(("SN-1", "SN-2", "SN-3"), 1):
        write_file(root / f"parts/washer/top/{serial}.jpg", make_jpeg(seed=f"train{index}"))
    write_file(root / "parts/board/side/SN-1.jpg", make_jpeg("board", "train2"))
    large_image = Image.fromarray(make_image("board", "large", "foreign body"))
    large_image.resize(LARGE_IMAGE_SIZE).save(root / "parts/board/side/SN-2.jpg", quality=80)


@pytest.fixture(scope="package")
def console(trained_root, tmp_path_factory):
    root = tmp_path_factory.mktemp("console")
    home = shutil.copytree(trained_root.home, root / "home")
    generate_archives(root)
    for source, out, pattern in (
        ("archive", "results", "{line}/{category}/{date}"),
        ("parts", "part results", "{category}/{camera}/{serial}.jpg"),
    ):
        with make_context(home, f"archive.pattern={pattern}") as context:
            score_archive(context, str(root / source), str(root / out))
    context = make_context(home, "parts.cameras={top: washer, side: board}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(root / "state"))
        with serve_console(context) as server:
            server.root = root
            yield server


@pytest.fixture
def feedback(console):
    """The washers' marks. Every category's marks are deleted after the test."""
    yield Feedback(console.home, "washer")
    shutil.rmtree(f"{console.home.uri}/feedback", ignore_errors=True)


@pytest.fixture(scope="module")
def browser():
    require_program("chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        executable = shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=executable, args=OFFLINE_FLAGS)


@pytest.fixture
def open_page(browser, console):
    """A script error, a dialog, a CSP violation or a request to another host fails the test."""
    problems = []

    def create_page(user="night shift", viewport=DESKTOP, **options):
        page = browser.new_page(
            base_url=console.url,
            http_credentials={"username": user, "password": TOKEN},
            viewport=viewport,
            **{"timezone_id": "UTC"} | options,
        )
        allowed_prefixes = (console.url, "data:", "file:")
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: problems.append(dialog.message))
        page.on("console", lambda log: "Security Policy" in log.text and problems.append(log.text))
        page.on("request", lambda r: r.url.startswith(allowed_prefixes) or problems.append(r.url))
        stack.callback(page.close)
        return page

    with ExitStack() as stack:
        yield create_page
    assert not problems


@pytest.fixture
def page(open_page):
    return open_page()


@pytest.fixture
def phone_page(open_page):
    return open_page(viewport=PHONE, has_touch=True, is_mobile=True)
