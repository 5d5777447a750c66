import base64
import io
import ipaddress
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import grpc
import httpx
import numpy as np
import psutil
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from faultline.serving.schemas import Result
from faultline.storage.recorded_images import read_recorded_image
from faultline.workflows.promotion.promote import roll_back_champion
from tests.helpers import (
    make_context,
    make_image,
    make_jpeg,
    read_result_rows,
    register_inspector,
    run_cli,
)
from tests.images.test_decode import encode_16_bit, make_oversized_png
from tests.services import Faultline, Tracking, filter_running, wait_until
from tests.serving.helpers import generate_load, register_damaged_version

INSPECT, DEFECTIVE_IMAGE = "/v1/categories/washer/inspect", make_jpeg(defect="foreign body")


def load_champion(home, category="washer"):
    context = make_context(home)
    return context.load_inspector(context.registry.get_version(category))


def wait_for_row(home, result_id):
    def find_row():
        return next((row for row in read_result_rows(home / "online") if row["id"] == result_id), 0)

    return wait_until(find_row, 60)


def test_http_score_matches_python_for_body_and_multipart(running_server):
    for image in (DEFECTIVE_IMAGE, encode_16_bit(make_image(defect="stain"), 16)):
        expected = load_champion(running_server.home).inspect(image)
        for request in ({"content": image}, {"files": {"file": ("a.jpg", image)}}):
            result = running_server.client.post(INSPECT, **request).json()
            assert result["score"] == pytest.approx(expected.score, rel=1e-3)
            assert (result["verdict"], len(result["regions"])) == ("reject", len(expected.regions))


def test_overlay_and_map_are_returned_on_request(running_server):
    result = running_server.client.post(
        f"{INSPECT}?overlay=true&map=true", content=DEFECTIVE_IMAGE
    ).json()
    overlay, anomaly_map = (
        Image.open(io.BytesIO(base64.b64decode(result[name]))) for name in ("overlay", "map")
    )
    assert overlay.size == anomaly_map.size == (448, 448)
    assert np.asarray(anomaly_map).max() / 1000 == pytest.approx(
        min(65.535, result["regions"][0]["score"]), rel=0.02
    )


def test_batch_preserves_order_and_reports_errors(running_server):
    uploads = [
        ("files", (f"{index}.jpg", data))
        for index, data in enumerate([DEFECTIVE_IMAGE, b"junk", make_jpeg(seed="train1")])
    ]
    results = running_server.client.post(f"{INSPECT}-batch", files=uploads).json()
    assert [(r["uri"][-5:], r["verdict"]) for r in results] == [
        ("0.jpg", "reject"),
        ("1.jpg", "error"),
        ("2.jpg", "pass"),
    ]


def test_concurrent_requests_use_their_own_category_model(running_server):
    def post_image(category):
        return running_server.client.post(
            f"/v1/categories/{category}/inspect", content=make_jpeg(category, "q")
        ).json()["score"]

    expected_scores = {
        category: load_champion(running_server.home, category)
        .inspect(make_jpeg(category, "q"))
        .score
        for category in ("washer", "board")
    }
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(post_image, list(expected_scores) * 12)) == pytest.approx(
            list(expected_scores.values()) * 12, rel=1e-3
        )


@pytest.mark.parametrize(
    ("path", "request_options", "status", "expected_message"),
    [
        ("/v1/categories/nut/inspect", {"content": DEFECTIVE_IMAGE}, 404, "'nut' has no champion"),
        ("/v1/categories/..%2F..%2Fx/inspect", {"content": DEFECTIVE_IMAGE}, 404, "no champion"),
        (INSPECT, {"content": b"/etc/hostname"}, 422, "not an image"),
        (INSPECT, {"data": {"file": "/etc/hostname"}, "files": {"other": b""}}, 422, "as a file"),
        (INSPECT, {"content": make_oversized_png(20_000, 20_000)}, 413, "pixels"),
        (INSPECT, {"content": bytes(3 * 2**20)}, 413, "2 MiB"),
        (INSPECT, {"content": [bytes(2**20)] * 3}, 413, "2 MiB"),  # chunked, with no length
        (f"{INSPECT}-batch", {"files": [("files", ("a", b"x"))] * 7}, 413, "at most 6 images"),
        (
            INSPECT,
            {"content": DEFECTIVE_IMAGE, "headers": {"origin": "http://other.example"}},
            403,
            "another site",
        ),
        (
            INSPECT,
            {"content": DEFECTIVE_IMAGE, "headers": {"sec-fetch-site": "same-site"}},
            403,
            "another site",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_response_has_status_and_detail(
    running_server, path, request_options, status, expected_message
):
    response = running_server.client.post(path, **request_options)
    assert response.status_code == status and expected_message in response.json()["detail"]


def test_overload_returns_503_with_detail(running_server):
    with ThreadPoolExecutor(40) as pool:
        responses = list(
            pool.map(
                lambda _: running_server.client.post(INSPECT, content=make_jpeg(seed="train1")),
                range(120),
            )
        )
    assert {response.status_code for response in responses} == {200, 503}
    assert all(
        "Overloaded" in response.text for response in responses if response.status_code == 503
    )


def test_all_routes_except_probes_require_token(running_server):
    paths = [
        "/",
        "/review",
        "/docs",
        "/openapi.json",
        "/metrics",
        "/static/console.css",
        "/console/results/x/image",
        "/v1/categories",
    ]
    for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": "Basic !"}):
        assert {
            httpx.get(running_server.server.url + path, headers=headers).status_code
            for path in paths
        } == {401}
    assert (
        httpx.post(running_server.server.url + INSPECT, content=DEFECTIVE_IMAGE).status_code == 401
    )
    assert [
        httpx.get(running_server.server.url + path).status_code for path in ("/healthz", "/readyz")
    ] == [200, 200]
    assert INSPECT.replace("washer", "{category}") in running_server.client.get("/docs").text


def test_non_loopback_host_requires_token(tmp_path):
    assert "FAULTLINE_TOKEN" in run_cli(tmp_path, "serve", "--host", "0.0.0.0", status=2)


def test_only_non_loopback_port_requires_cluster_token(running_server):
    processes = psutil.Process(running_server.server.process.pid).children(recursive=True)
    listening = [
        c.laddr for process in processes for c in process.net_connections() if c.status == "LISTEN"
    ]
    (exposed,) = [
        address
        for address in listening
        if not ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback
    ]
    with (
        grpc.insecure_channel(f"127.0.0.1:{exposed.port}") as channel,
        pytest.raises(grpc.RpcError) as error,
    ):
        channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=10)
    assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_online_inspections_are_recorded_counted_and_monitored_for_drift(running_server):
    dim_image = (make_image(seed="train1") * 0.7).astype(np.uint8)
    for _ in range(20):
        result = running_server.client.post(
            f"{INSPECT}?camera=dim", content=encode_16_bit(dim_image, 16)
        ).json()

    def list_flagged():
        families = text_string_to_metric_families(running_server.client.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        assert sum(s.value for s in samples if s.name == "faultline_inspections_total") >= 20
        return [
            s.labels
            for s in samples
            if s.name == "faultline_drift" and s.value and s.labels["camera"] == "dim"
        ]

    assert wait_until(list_flagged, 30) == [
        {"category": "washer", "camera": "dim", "state": "camera changed"}
    ]
    wait_for_row(running_server.home, result["id"])
    assert "dim: camera changed" in running_server.client.get("/").text


def test_serial_and_images_are_recorded(running_server):
    root = str(running_server.home / "online")
    for image, verdict in ((DEFECTIVE_IMAGE, "reject"), (make_jpeg(seed="train1"), "pass")):
        serial = "=007 <b>é&#"
        response = running_server.client.post(INSPECT, params={"serial": serial}, content=image)
        result = Result.model_validate(response.json())
        row = wait_for_row(running_server.home, result.id)
        assert (result.verdict, result.serial, result.defect_type) == (verdict, serial, None)
        assert (row["verdict"], row["serial"], row["defect_type"]) == (verdict, serial, None)
        assert wait_until(partial(read_recorded_image, root, row), 60) == image
        assert bool(row["overlay"]) == (verdict == "reject")
        if row["overlay"]:
            wait_until(Path(root, row["overlay"]).is_file, 60)


def test_stalled_uploads_time_out_and_do_not_block_others(running_server):
    headers = {"authorization": f"Bearer {running_server.token}"}
    stalled = [
        running_server.server.start_upload(INSPECT, 300_000, bytes(1000), headers)
        for _ in range(64)
    ]
    assert running_server.client.post(INSPECT, content=DEFECTIVE_IMAGE).status_code == 200
    for connection in stalled:
        with closing(connection), connection.getresponse() as response:
            assert response.status == 408 and b"serve.upload_timeout_seconds" in response.read()


def test_proxy_refuses_uploads_before_reading_them(running_server):
    """Serve's proxy sends 100 Continue as soon as it reads a body."""

    def read_status(stack, content_length, token=running_server.token):
        headers = {"authorization": f"Bearer {token}", "expect": "100-continue"}
        connection = running_server.server.start_upload(INSPECT, content_length, headers=headers)
        stack.callback(connection.close)
        return int(connection.sock.recv(1000).split()[1])

    with ExitStack() as stack:
        assert read_status(stack, 1000, "wrong") == 401
        assert read_status(stack, 3 * 2**20) == 413
        assert [read_status(stack, 2 * 2**20) for _ in range(3)] == [100, 503, 503]
        assert running_server.client.post(INSPECT, content=DEFECTIVE_IMAGE).status_code == 200
    assert 'status="413"' in running_server.client.get("/metrics").text
    # The disconnected client's reservation is released.
    wait_until(
        lambda: running_server.client.post(INSPECT, content=bytes(2 * 2**20)).status_code == 422, 30
    )


def test_server_follows_registry_under_load_and_survives_its_outage(
    trained_root, washer, tmp_path, monkeypatch
):
    first_inspector, home = load_champion(trained_root.home), tmp_path / "home"
    with Tracking(tmp_path / "mlflow") as tracking:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking.environment["MLFLOW_TRACKING_URI"])
        registry = make_context(home).registry
        registry.set_champion(register_inspector(home, "washer", first_inspector))
        with Faultline(tmp_path / "log", {"FAULTLINE_HOME": str(home)}) as server:
            with generate_load(server.url + INSPECT, DEFECTIVE_IMAGE) as load:
                results = load.results
                wait_until(lambda: results)
                registry.set_champion(register_inspector(home, "washer", washer))
                wait_until(lambda: results[-1]["model_version"] == 2, 60)
                roll_back_champion(make_context(home), "washer")
                wait_until(lambda: results[-1]["model_version"] == 1, 60)
                registry.set_champion(register_damaged_version(home, washer))
                wait_until(lambda: "Version 3 of washer cannot be" in server.log.read_text(), 60)
                tracking.kill()
                wait_until(
                    lambda: "faultline_registry_up 0" in httpx.get(f"{server.url}/metrics").text, 60
                )
                wait_until(lambda: "The registry cannot be read" in server.log.read_text(), 60)
                count_before = len(results)
                wait_until(lambda: len(results) > count_before + 5)
            assert load.errors == []
            scores = {result["model_version"]: result["score"] for result in results}
            expected_scores = {
                1: first_inspector.inspect(DEFECTIVE_IMAGE).score,
                2: washer.inspect(DEFECTIVE_IMAGE).score,
            }
            assert scores == pytest.approx(expected_scores, rel=1e-3)
            # Without a token, a host name that resolves to loopback is refused.
            assert httpx.get(server.url, headers={"host": "other.example"}).status_code == 403

            # This body crosses the proxy in several chunks, and is answered just before SIGTERM.
            large_image = io.BytesIO()
            grey_image = Image.fromarray(make_image(defect="foreign body")).convert("L")
            grey_image.resize((6000, 6000), Image.Resampling.NEAREST).save(large_image, "BMP")
            response = httpx.post(server.url + INSPECT, content=large_image.getvalue(), timeout=60)
            results.append(response.raise_for_status().json())
            processes = server.list_processes()
            server.process.terminate()
            assert server.process.wait(60) == 0
            wait_until(lambda: not filter_running(processes), 30)
            assert server.log.read_text().endswith("so champions stay as they are.\n")
    rows = {row["id"]: row for row in read_result_rows(home / "online")}
    assert len(read_result_rows(home / "online")) == len(results)
    assert set(rows) == {result["id"] for result in results}
    last_row = rows[results[-1]["id"]]
    assert read_recorded_image(str(home / "online"), last_row) == large_image.getvalue()
    assert all((home / "online" / row["overlay"]).is_file() for row in rows.values())


def test_sigterm_to_every_process_loses_no_answered_row(home, tmp_path):
    with Faultline(tmp_path / "log", {"FAULTLINE_HOME": str(home)}) as server:
        with generate_load(server.url + INSPECT, DEFECTIVE_IMAGE) as load:
            wait_until(lambda: len(load.results) > 20)
            server.send_signal(signal.SIGTERM)
            assert server.process.wait(90) == 0
        assert "Traceback" not in server.log.read_text()
    recorded_ids = [row["id"] for row in read_result_rows(home / "online")]
    assert len(recorded_ids) == len(set(recorded_ids))
    assert {result["id"] for result in load.results} <= set(recorded_ids)
