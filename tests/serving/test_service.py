"""The platform's replica, in this process and without Ray."""

import signal
import uuid
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
from fastapi.testclient import TestClient

from faultline import filesystem
from faultline.evaluation.drift import ALARMS
from faultline.images.decode import to_jpeg
from faultline.reporting.monitoring import CameraDrift
from faultline.serving.app import create_app
from faultline.serving.metrics import render_exposition
from faultline.serving.schemas import ErrorResult, Result
from faultline.serving.service import InspectionService
from faultline.serving.shared_metrics import MAX_DRIFT_CAMERAS, build_drift_gauges
from faultline.storage import results
from tests.helpers import make_context, make_image, make_jpeg, read_result_rows, register_inspector
from tests.services import wait_until
from tests.serving.helpers import register_damaged_version
from tests.webhook import run_webhook

INSPECT, DEFECTIVE_IMAGE = "/v1/categories/washer/inspect", make_jpeg(defect="foreign body")


@contextmanager
def open_service(home, *settings):
    context = make_context(home, *settings)
    with (
        closing(InspectionService(context.config, context.home, None)) as service,
        TestClient(create_app(service), "http://localhost") as client,
    ):
        yield service, client


def set_champion(home, inspector, category="washer"):
    version = register_inspector(home, category, inspector)
    make_context(home).registry.set_champion(version)
    return version


def test_damaged_champion_is_reported_with_the_version_that_answers(washer, tmp_path):
    first_version = set_champion(home := tmp_path / "home", washer)
    registry, damaged_version = make_context(home).registry, register_damaged_version(home, washer)
    with open_service(home) as (service, client):
        registry.set_champion(damaged_version)
        (problem,) = wait_until(service.list_problems, 60)
        assert "Version 2 of washer" in problem and "weights.safetensors" in problem
        assert client.get("/v1/models").json() == {"washer": {"version": 1, "error": problem}}
        assert client.get("/v1/categories").json() == {"washer": 1}
        assert client.post(INSPECT, content=DEFECTIVE_IMAGE).json()["model_version"] == 1
        metrics = client.get("/metrics").text
        assert 'faultline_champion_version{category="washer"} 1.0' in metrics
        assert 'faultline_model_load_failed{category="washer"} 1.0' in metrics
        assert client.get("/readyz").status_code == 200

    with open_service(home) as (service, client):
        readiness = client.get("/readyz")
        assert readiness.status_code == 503 and "washer" not in readiness.text
        assert client.get("/v1/categories").json() == {}
        response = client.post(INSPECT, content=DEFECTIVE_IMAGE)
        assert (response.status_code, response.json()["detail"]) == (503, problem)
        registry.set_champion(first_version)
        wait_until(lambda: client.get("/readyz").status_code == 200, 60)
        assert client.get("/v1/models").json() == {"washer": {"version": 1, "error": None}}


def test_least_recently_used_models_are_unloaded_at_either_limit(washer, tmp_path):
    for category in "abc":
        set_champion(home := tmp_path / "home", washer, category)
    with open_service(home) as (service, _):
        model_megabytes = service.model_cache.get_model("a").estimated_bytes / 2**20
    limits = ["loaded_models=2", f"max_model_megabytes={int(3 * model_megabytes - 0.01)}"]
    for limit in limits:
        with open_service(home, f"serve.{limit}") as (service, client):
            get_model = service.model_cache.get_model
            first_a, first_b = get_model("a"), get_model("b")
            assert get_model("a") is first_a
            get_model("c")
            assert get_model("a") is first_a and get_model("b") is not first_b
            assert client.get("/v1/categories").json() == {"a": 1, "b": 1, "c": 1}


def test_verdicts_and_metrics_continue_while_storage_hangs(s3, washer, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    set_champion(home := f"s3://plant/{uuid.uuid4().hex}", washer)
    with open_service(home) as (service, client):
        s3.send_signal(signal.SIGSTOP)
        try:
            responses = [client.post(INSPECT, content=DEFECTIVE_IMAGE) for _ in range(70)]
            assert 'verdict="reject"} 70.0' in client.get("/metrics").text
            assert not service.recorder.flush(0.1)
        finally:
            s3.send_signal(signal.SIGCONT)
        assert service.recorder.flush(120)
    parts = results.list_parts(f"{home}/online")
    rows = [row for part in parts for row in results.read_part(part.uri).to_pylist()]
    assert sorted(row["id"] for row in rows) == sorted(r.json()["id"] for r in responses)
    assert len(list(filesystem.walk_files(f"{home}/online/_overlays"))) == 70


def test_openapi_keeps_released_operation_ids_and_describes_responses(washer, tmp_path):
    set_champion(home := tmp_path / "home", washer)
    with open_service(home, "serve.max_passed_megabytes=0") as (_, client):
        document = client.get("/openapi.json").json()
        passed = client.post(INSPECT, content=make_jpeg(seed="train1")).json()
        failed = client.post(INSPECT, content=b"not an image").json()
    operations = [item for path in document["paths"].values() for item in path.values()]
    assert {operation["operationId"] for operation in operations} >= {
        "categories_v1_categories_get",
        "inspect_v1_categories__category__inspect_post",
        "inspect_batch_v1_categories__category__inspect_batch_post",
        "health_healthz_get",
        "readiness_readyz_get",
        "metrics_metrics_get",
    }
    for response in (item for operation in operations for item in operation["responses"].values()):
        (content,) = response["content"].values()
        assert content["schema"]
    schemas = document["components"]["schemas"]
    assert set(passed) == set(schemas["Result"]["properties"])
    assert set(failed) == set(schemas["ErrorResult"]["properties"])
    assert "defect_type" in schemas["Region"]["properties"]
    assert Result.model_validate(passed).verdict == "pass"
    assert ErrorResult.model_validate(failed).verdict == "error"
    assert len(read_result_rows(home / "online")) == 2
    assert not (home / "online/_passed_images").exists()


def test_online_drift_goes_to_the_webhook(washer, tmp_path):
    set_champion(home := tmp_path / "home", washer)
    dim_image = to_jpeg((make_image(seed="train1") * 0.7).astype(np.uint8))
    with open_service(home) as (_, client):
        for _ in range(20):
            client.post(f"{INSPECT}?camera=dim", content=dim_image).raise_for_status()
    with run_webhook() as webhook, open_service(home, f"notify.webhook={webhook.url}"):
        (event,) = wait_until(lambda: webhook.events, 60)
    assert event["details"] == {"category": "washer", "camera": "dim", "state": "camera changed"}


def test_drift_series_are_bounded_and_keep_alarms():
    steady = CameraDrift("washer", "", "steady", "")
    cameras = [replace(steady, camera=str(index)) for index in range(5000)]
    cameras[-1] = replace(cameras[-1], state="camera changed")
    lines = render_exposition(build_drift_gauges(cameras)).decode().splitlines()
    series = [line for line in lines if line.startswith("faultline_drift{")]
    assert len(series) == MAX_DRIFT_CAMERAS * len(ALARMS)
    assert 'faultline_drift{camera="4999",category="washer",state="camera changed"} 1.0' in series
    assert 'faultline_drift_cameras{state="camera changed"} 1.0' in lines
