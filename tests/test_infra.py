"""Checks the manifests against the real CLI and config."""

import os
import re
import shlex
import subprocess
from importlib.metadata import requires
from string import Template

import pytest
import ray
import yaml
from kubernetes_validate import validate
from ray.serve.schema import ServeDeploySchema

from benchmarks.gpu import PAPER
from faultline.cli import service
from faultline.cli.main import build_parser
from faultline.config import load_config
from faultline.serving.ray_proxy import create_middleware
from faultline.telemetry import NO_TELEMETRY
from tests.helpers import ROOT, require_program

JOBS = {"train_all": "train", "score_archive": "score", "serve": "serve", "promote": "promote"}


@pytest.fixture(scope="module")
def manifests():
    require_program("kubectl")
    rendered = subprocess.check_output(["kubectl", "kustomize", ROOT / "infra/kubernetes"])
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(rendered)}


def iterate_pods(value):
    if isinstance(value, dict) and "containers" in value:
        yield value
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from iterate_pods(child)


def parse_command(tokens, variables):
    script, *rest = (
        Template(token.replace("$(", "${").replace(")", "}")).substitute(variables)
        for token in tokens
    )
    assert os.access(ROOT / script, os.X_OK)
    arguments = build_parser().parse_args([JOBS[script[5:-3]], *rest])
    load_config(arguments.config, arguments.set)
    return arguments


def test_job_commands_parse_with_the_cli(manifests):
    variables = manifests["ConfigMap"]["data"]
    train = parse_command(shlex.split(manifests["RayJob"]["spec"]["entrypoint"]), variables)
    (pod,) = iterate_pods(manifests["CronJob"])
    score = parse_command(pod["containers"][0]["args"], variables)
    assert (train.data, score.out) == (variables["IMAGES"], variables["RESULTS"])
    assert manifests["CronJob"]["spec"]["concurrencyPolicy"] == "Forbid"


def test_service_names_an_existing_builder_and_preset(manifests):
    spec = manifests["RayService"]["spec"]
    (app,) = ServeDeploySchema(**yaml.safe_load(spec["serveConfigV2"])).applications
    assert app.import_path == f"{service.__name__}:{service.build.__name__}"
    callback = manifests["ConfigMap"]["data"]["RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"]
    assert callback == f"{create_middleware.__module__}.{create_middleware.__name__}"
    assert load_config(app.args["config"]).serve.min_replicas > 1
    assert spec["rayClusterConfig"] == manifests["RayCluster"]["spec"]


def test_cluster_preset_worker_pools_fit_the_cluster(manifests):
    spec, config = manifests["RayCluster"]["spec"], load_config("cluster")
    (group,) = spec["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    cluster, serve = config.cluster, config.serve
    for count, cpus, gpus in [
        (cluster.actors, cluster.cpus_per_actor, cluster.gpus_per_actor),
        (cluster.trainers, cluster.cpus_per_trainer, cluster.gpus_per_trainer),
        (serve.max_replicas, serve.cpus_per_replica, serve.gpus_per_replica),
    ]:
        workers_per_node = min(int(limits["cpu"]) // cpus, int(limits["nvidia.com/gpu"]) // gpus)
        assert count <= workers_per_node * group["maxReplicas"]
    assert spec["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]


def test_every_pod_is_valid_non_root_and_has_limits(manifests):
    pods = list(iterate_pods(manifests))
    assert len(pods) == 6
    validate(manifests["CronJob"], "1.33", strict=True)
    for pod in pods:
        validate({"apiVersion": "v1", "kind": "Pod", "spec": pod}, "1.33", strict=True)
        (container,) = pod["containers"]
        assert container["securityContext"]["runAsNonRoot"] and container["resources"]["limits"]
        assert container["image"] in ("faultline:cpu", "faultline:cuda")
        assert all("valueFrom" in variable for variable in container.get("env", []))


def test_compose_file_is_valid_and_publishes_only_on_loopback():
    require_program("docker-compose")
    secrets = ["S3_SECRET", "FAULTLINE_TOKEN", "RAY_AUTH_TOKEN", "POSTGRES_PASSWORD"]
    command = ["docker-compose", "-f", ROOT / "infra/compose.yaml", "config"]
    rendered = subprocess.check_output(command, env=os.environ | dict.fromkeys(secrets, "x"))
    services = yaml.safe_load(rendered)["services"]
    assert {p["host_ip"] for s in services.values() for p in s.get("ports", [])} == {"127.0.0.1"}
    assert [name for name, service in services.items() if "build" in service] == ["bucket"]
    tokens = services["serve"]["command"]
    assert parse_command(tokens[tokens.index("--") + 1 :], {}).port == 8000


def test_image_disables_all_telemetry():
    dockerfile = (ROOT / "infra/Dockerfile").read_text()
    assert [
        name for name, value in NO_TELEMETRY.items() if f"{name}={value}" not in dockerfile
    ] == []


def test_cuda_image_uses_the_cuda_version_of_the_installed_torch():
    (backend,) = re.findall(r"TORCH=cu(\d+)(\d) ", (ROOT / "infra/Dockerfile").read_text())
    toolkits = [line for line in requires("torch") if line.startswith("cuda-toolkit")]
    if not toolkits:
        pytest.skip("torch is not a CUDA build")
    assert f"=={'.'.join(backend)}" in toolkits[0]


def test_gpu_benchmark_baseline_is_the_published_recipe():
    changes = [f"{part}.{k}={v}" for part, values in PAPER.items() for k, v in values.items()]
    assert load_config("paper", changes) == load_config("paper")
