import pytest

from faultline.storage.exported_model import write_exported_model
from tests.edge.receivers import Mosquitto
from tests.helpers import require_program


@pytest.fixture(scope="session")
def exported_model(washer, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exported")
    write_exported_model(str(directory), washer, "washer", 3)
    return directory


@pytest.fixture
def broker(tmp_path):
    require_program("mosquitto")
    with Mosquitto(tmp_path / "mosquitto") as server:
        yield server


@pytest.fixture(autouse=True)
def state_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("FAULTLINE_HOME", str(tmp_path / "home"))
