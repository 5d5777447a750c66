import shutil
from types import SimpleNamespace

import httpx
import pytest

from tests.services import Faultline

TOKEN = "token-5a4b3c2d1e"
INJECTION_STRING = "=<img src=x onerror=alert(1)>"


@pytest.fixture(autouse=True)
def state_directory(tmp_path, monkeypatch):
    """Keeps the spools of in-process servers out of the user's home."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture(scope="package")
def running_server(trained_root, tmp_path_factory):
    """`faultline serve` on Ray, with a token and small limits."""
    root = tmp_path_factory.mktemp("served")
    home = shutil.copytree(trained_root.home, root / "home")
    limits = [
        "--set=serve.max_megabytes=2",
        "--set=serve.max_images=6",
        "--set=serve.max_waiting=12",
        "--set=serve.max_inflight_megabytes=4",
        "--set=serve.upload_timeout_seconds=5",
    ]
    with Faultline(
        root / "log", {"FAULTLINE_HOME": str(home), "FAULTLINE_TOKEN": TOKEN}, *limits
    ) as server:
        with httpx.Client(
            base_url=server.url, headers={"authorization": f"Bearer {TOKEN}"}, timeout=120
        ) as client:
            yield SimpleNamespace(home=home, server=server, client=client, token=TOKEN)
        assert TOKEN not in server.log.read_text()
