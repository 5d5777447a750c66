import os
import shutil
import socket
from http.server import BaseHTTPRequestHandler

import httpx
import mlflow
import pytest
from hypothesis import given, settings, strategies
from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_TIMEOUT

from faultline.errors import FaultlineError, ModelError
from faultline.registry.tracking import record_failure, restore_artifacts, start_run
from faultline.registry.versions import Registry
from faultline.storage.home import Home
from tests.helpers import make_context, make_jpeg, register_inspector
from tests.webhook import serve_http


def test_any_category_name_can_be_part_of_a_parameter_key(home):
    registry = make_context(home).registry
    awkward_names = {"M8 (zinc)", "M8 _zinc_", "A+B", "A#B", "สกรู", "../a//b", "x" * 300, "a\n"}

    @settings(max_examples=10)
    @given(strategies.sets(strategies.text(), max_size=20))
    def check_names(names):
        values = {name: str(index) for index, name in enumerate(names | awkward_names)}
        with start_run(registry, "train", {"categories": values}) as run_id:
            assert sorted(registry.client.get_run(run_id).data.params.values()) == sorted(
                values.values()
            )

    check_names()


def test_run_names_tell_versions_jobs_and_decisions_apart(home, washer):
    register_inspector(home, "washer", washer)
    client = make_context(home).registry.client
    runs = client.search_runs([client.get_experiment_by_name("faultline").experiment_id])
    names = [run.info.run_name for run in runs]
    assert len(set(names)) == len(names) and {"board v1", "washer v1", "washer v2"} < set(names)
    assert any(name.startswith("promoted: washer v1 20") for name in names)


def test_a_deleted_experiment_is_restored(home, washer):
    client = make_context(home).registry.client
    client.delete_experiment(client.get_experiment_by_name("faultline").experiment_id)
    assert register_inspector(home, "washer", washer).number == 2


def test_missing_files_are_restored_from_the_other_copy_or_raise_model_error(home):
    context = make_context(home)
    registry, version = context.registry, context.registry.get_version("washer")
    expected = context.load_inspector(version).inspect(make_jpeg()).score
    shutil.rmtree(home / "mlflow-artifacts")
    restore_artifacts(registry, version)
    shutil.rmtree(home / "models")
    assert context.load_inspector(version).inspect(make_jpeg()).score == expected
    model = mlflow.pyfunc.load_model(registry.get_source_uri(version))
    assert model.predict(make_jpeg())["score"][0] == expected
    with pytest.raises(ModelError, match="version 1 of board are missing"):
        registry.fetch_model_directory(registry.get_version("board"))


def test_a_hung_server_times_out_by_this_registrys_settings_only(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:  # listens, and never answers
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.getsockname()[1]}")
        registry = Registry(Home(str(tmp_path)), timeout_seconds=1, max_retries=1)
        environment = dict(os.environ)
        for expected_request_count in (2, 1):  # after one failure, there are no retries
            with pytest.raises(FaultlineError, match="timeout=1") as raised:
                registry.list_aliases()
            server.setblocking(False)
            for _ in range(expected_request_count):
                server.accept()[0].close()
            with pytest.raises(BlockingIOError):
                server.accept()
    assert not isinstance(raised.value, ModelError) and dict(os.environ) == environment
    assert MLFLOW_HTTP_REQUEST_TIMEOUT.get() == MLFLOW_HTTP_REQUEST_TIMEOUT.default


def test_a_refused_upload_fails_only_that_registration(tracking, washer, tmp_path, monkeypatch):
    upstream, refusals = tracking.environment["MLFLOW_TRACKING_URI"], [413]

    class Proxy(BaseHTTPRequestHandler):
        def forward_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.command == "PUT" and refusals:
                response = httpx.Response(refusals.pop())
            else:
                headers = {"Content-Type": self.headers.get("Content-Type", "")}
                response = httpx.request(
                    self.command, upstream + self.path, content=body, headers=headers, timeout=60
                )
            self.send_response(response.status_code)
            self.end_headers()
            self.wfile.write(response.content)

        do_GET = do_POST = do_PUT = do_DELETE = forward_request

    with serve_http(Proxy) as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        registry = make_context(tmp_path).registry
        with start_run(registry, "train", {}) as parent:
            with pytest.raises(FaultlineError, match="413") as raised:
                register_inspector(tmp_path, "too large", washer)
            record_failure(registry, "too large", str(raised.value), parent)
            version = register_inspector(tmp_path, "next", washer)
        assert registry.client.get_run(parent).info.status == "FINISHED"
        assert not registry.list_versions("too large")
        shutil.rmtree(tmp_path / "models")
        assert make_context(tmp_path).load_inspector(version).card == washer.card
        registry.delete_version(version)
        registry.client.delete_registered_model("next")
