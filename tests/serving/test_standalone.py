import os
import shutil
import signal

import httpx
import pytest

import faultline
from faultline.datasets.synthetic import draw_part
from faultline.hashing import compute_sha256
from faultline.storage.exported_model import write_exported_model
from faultline.storage.recorded_images import read_recorded_image
from tests.helpers import SMALL_RECIPE, make_image, make_jpeg, read_result_rows, run_cli
from tests.services import Faultline, find_free_port, wait_until
from tests.serving.helpers import generate_load, make_raw_frame

INSPECT, DEFECTIVE_IMAGE = "/v1/categories/washer/inspect", make_jpeg(defect="foreign body")
PLATFORM_MODULES = ("ray", "mlflow", "torch", "duckdb", "pyarrow")


@pytest.fixture(scope="module")
def inspector():
    good_images = [make_image(seed=f"train{index}") for index in range(20)]
    defects = [draw_part("demo-washer", f"labelled{index}", "foreign body") for index in range(6)]
    return faultline.fit(good_images, defects={"dirt": defects}, **SMALL_RECIPE)


@pytest.fixture(scope="module")
def export_directory(inspector, tmp_path_factory):
    write_exported_model(
        str(directory := tmp_path_factory.mktemp("export")), inspector, "washer", 7
    )
    return directory


@pytest.fixture
def server(export_directory, tmp_path):
    shutil.copytree(export_directory, tmp_path / "model")
    with Faultline(
        tmp_path / "log",
        {"FAULTLINE_HOME": str(tmp_path / "home")},
        f"--model={tmp_path / 'model'}",
        blocked_modules=PLATFORM_MODULES,
    ) as server:
        yield server


def test_exported_model_serves_files_and_raw_frames(server, inspector, tmp_path):
    pixels = make_image(defect="foreign body")
    frame_size = {"width": pixels.shape[1], "height": pixels.shape[0]}
    with httpx.Client(base_url=server.url, timeout=60) as client:

        def post_frame(pixel_format, **changes):
            query = frame_size | {"pixel_format": pixel_format.lower(), "serial": " "} | changes
            return client.post(INSPECT, params=query, content=make_raw_frame(pixels, pixel_format))

        assert client.get("/v1/categories").json() == {"washer": 7}
        result = client.post(INSPECT, content=DEFECTIVE_IMAGE).json()
        assert result["score"] == pytest.approx(inspector.inspect(DEFECTIVE_IMAGE).score, rel=0.02)
        assert result["defect_type"] == result["regions"][0]["defect_type"] == "dirt"
        named_id = result["id"]
        for pixel_format in ("RGB8", "BGR8", "BGR16"):
            result = post_frame(pixel_format).json()
            assert result["score"] == pytest.approx(inspector.inspect(pixels).score, rel=0.02)
        assert result["serial"] is None
        assert post_frame("BayerRG8").json()["verdict"] == "reject"

        response = post_frame("RGB8", width=100)
        assert (response.status_code, response.json()["verdict"]) == (422, "error")
        for query, expected_message in [
            ({"width": 1}, "also needs height and pixel_format"),
            (frame_size | {"pixel_format": "YUV"}, "pixel_format: must be one of Mono8"),
        ]:
            response = client.post(INSPECT, params=query, content=b"x")
            assert response.status_code == 422 and expected_message in response.json()["detail"]
        response = client.post("/v1/categories/nut/inspect", content=DEFECTIVE_IMAGE)
        assert response.status_code == 404 and "only 'washer'" in response.json()["detail"]

        os.truncate(tmp_path / "model/weights.safetensors", 100)
        assert "damaged" in wait_until(lambda: client.get("/v1/models").json()["washer"]["error"])
        assert client.post(INSPECT, content=DEFECTIVE_IMAGE).status_code == 200
        assert 'faultline_model_load_failed{category="washer"} 1' in client.get("/metrics").text
    server.process.terminate()
    assert server.process.wait(60) == 0
    rows = read_result_rows(root := tmp_path / "home/online")
    assert sorted(row["verdict"] for row in rows) == ["error"] + ["reject"] * 6
    (named_row,) = (row for row in rows if row["id"] == named_id)
    assert named_row["defect_type"] == named_row["regions"][0]["defect_type"] == "dirt"
    for row in (row for row in rows if row["verdict"] == "reject"):
        assert compute_sha256(read_recorded_image(str(root), row)) == row["content"]
    assert (root / "_models/washer/7/model.json").is_file()


def test_sigkill_under_load_loses_no_answered_row(server, tmp_path):
    with generate_load(server.url + INSPECT, DEFECTIVE_IMAGE, client_count=8) as load:
        wait_until(lambda: len(load.results) > 30)
        server.kill()
    server.start().process.send_signal(signal.SIGINT)
    assert server.process.wait(60) == 0
    recorded_ids = [row["id"] for row in read_result_rows(tmp_path / "home/online")]
    assert len(recorded_ids) == len(set(recorded_ids))
    assert {result["id"] for result in load.results} <= set(recorded_ids)


def test_missing_model_and_missing_token_are_reported(tmp_path):
    arguments = "serve", "--model", tmp_path, "--port", find_free_port()
    assert "model.json" in run_cli(tmp_path, *arguments, status=1)
    assert "FAULTLINE_TOKEN" in run_cli(tmp_path, *arguments, "--host=0.0.0.0", status=2)
