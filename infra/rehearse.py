"""An end-to-end deployment test: train, promote, score and serve, on one Linux machine.

    python -m infra.rehearse

A head and two workers with one logical GPU each, MLflow on PostgreSQL, and SeaweedFS. Each node
mounts a private disk, and the network has only loopback.
It needs the `dev` extra, and `weed`, `initdb` and `postgres` on the PATH.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path

import httpx
import yaml

from faultline.config import load_config
from faultline.hashing import compute_sha256
from faultline.models.backbone import fetch_weights
from faultline.recipe import BackboneSettings
from faultline.storage import results
from tests.helpers import FLAGS, ROOT, generate_dataset, make_jpeg, write_file
from tests.services import (
    LOOPBACK_ONLY_PREFIX,
    S3,
    Server,
    Tracking,
    find_free_port,
    is_responding,
    make_ray_environment,
    wait_until,
)

_NON_ROOT_PREFIX = "unshare", "--user", "--map-user=1000"  # PostgreSQL refuses to run as root
_PRIVATE_HOME_SCRIPT = (
    'mount -t tmpfs tmpfs "$HOME" && echo {} > ~/ray_bootstrap_config.yaml && exec "$@"'
)
_WEIGHTS = "s3://plant/weights/model.safetensors"


def start_storage(stack, work_directory):
    os.environ.update(stack.enter_context(S3(work_directory / "s3")).environment)
    database, port = work_directory / "postgres", find_free_port()
    subprocess.run(
        [*_NON_ROOT_PREFIX, "initdb", "-U", "mlflow", database],
        check=True,
        stdout=subprocess.DEVNULL,
    )
    postgres = [
        *_NON_ROOT_PREFIX,
        "postgres",
        "-D",
        database,
        "-h",
        "127.0.0.1",
        "-p",
        port,
        "-k",
        work_directory,
    ]
    log = work_directory / "postgres.log"
    stack.enter_context(Server(postgres, log, lambda: "ready to accept" in log.read_text()))
    store = f"postgresql+psycopg2://mlflow@127.0.0.1:{port}/postgres"
    tracking = stack.enter_context(Tracking(work_directory / "mlflow", store, "s3://plant/mlflow"))
    os.environ.update(tracking.environment)


def start_nodes(stack, work_directory):
    """Returns the dashboard's URL, and the nodes."""
    disk, gcs, dashboard = work_directory / "disk", find_free_port(), find_free_port()
    os.environ.update(make_ray_environment(disk), FAULTLINE_HOME="s3://plant/home")
    node_environment = {
        "TMPDIR": str(disk),
        "XDG_CACHE_HOME": str(disk),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    }
    head = "--head", f"--port={gcs}", f"--dashboard-port={dashboard}", "--num-cpus=0"
    worker = f"--address=127.0.0.2:{gcs}", "--num-cpus=8", "--num-gpus=1"
    nodes = []
    for index, role in enumerate([head, worker, worker]):
        command = [
            *(
                "unshare",
                "-rm",
                "sh",
                "-c",
                _PRIVATE_HOME_SCRIPT,
                "sh",
                "ray",
                "start",
                "--block",
                *role,
            ),
            f"--node-ip-address=127.0.0.{index + 2}",
            f"--dashboard-agent-listen-port={find_free_port()}",
            f"--object-store-memory={2**28}",
            *(
                f"--min-worker-port={21000 + 1000 * index}",
                f"--max-worker-port={21999 + 1000 * index}",
            ),
        ]
        log = work_directory / f"node{index}.log"
        node = Server(
            command, log, lambda log=log: "started" in log.read_text(), node_environment, ROOT
        )
        nodes.append(stack.enter_context(node))
    return f"http://127.0.0.1:{dashboard}", nodes


def check_resources(dashboard, config):
    """Checks that each actor class requested its configured GPU fraction, and shared a GPU."""
    listing = "ray", "list", "actors", "--detail", "--format=json", f"--address={dashboard}"
    gpu_fractions, node_counts = defaultdict(set), defaultdict(Counter)
    for actor in json.loads(subprocess.check_output([*listing, "--limit=1000"])):
        requested = actor["required_resources"]
        if gpus := {amount for name, amount in requested.items() if name.startswith("GPU")}:
            gpu_fractions[kind := actor["class_name"].partition("(")[0].partition(":")[0]] |= gpus
            node_counts[kind, actor["job_id"]][actor["node_id"]] += bool(actor["node_id"])
    assert gpu_fractions == {
        "MapWorker": {config.cluster.gpus_per_actor},
        "RayTrainWorker": {config.cluster.gpus_per_trainer},
        "ServeReplica": {config.serve.gpus_per_replica},
    }, gpu_fractions
    max_per_gpu = {
        kind: max(max(n.values()) for (k, _), n in node_counts.items() if k == kind)
        for kind in gpu_fractions
    }
    assert max_per_gpu["MapWorker"] == max_per_gpu["RayTrainWorker"] == 2, max_per_gpu
    print(f"GPU fractions: {dict(gpu_fractions)}. Maximum actors on one GPU: {max_per_gpu}.")


def run_deployment_test(stack, work_directory):
    name = BackboneSettings().name  # replaces the licensed backbone, and is fetched from S3 too
    weights = fetch_weights(name, None, None).read_bytes()
    start_storage(stack, work_directory)
    write_file(_WEIGHTS, weights)
    backbone = {"name": name, "weights": _WEIGHTS, "sha256": compute_sha256(weights)}
    flags = ["--config=cluster", *FLAGS, *(f"--set=backbone.{k}={v}" for k, v in backbone.items())]
    dashboard, nodes = start_nodes(stack, work_directory)

    def submit_job(job, *arguments, options=()):
        command = ["ray", "job", "submit", f"--address={dashboard}", *options, "--"]
        subprocess.run([*command, f"jobs/{job}.py", *arguments, *flags], check=True)

    generate_dataset("s3://plant/images")
    submit_job("train_all", "s3://plant/images")
    write_file("s3://plant/images/washer/train/good/new.jpg", make_jpeg(seed="new"))
    submit_job("train_all", "s3://plant/images")
    submit_job("promote", "washer")

    for night in (1, 2):
        for n in range(16):
            write_file(
                f"s3://plant/archive/washer/{night}-{n}.jpg", make_jpeg(seed=n, defect="stain")
            )
        locations = "s3://plant/archive", "--out=s3://plant/results"
        submit_job("score_archive", *locations, "--set=archive.local_up_to=0")
        parts = (results.read_part(part.uri) for part in results.list_parts("s3://plant/results"))
        rows = [row for part in parts for row in part.to_pylist()]
        assert Counter((r["model_version"], r["verdict"]) for r in rows) == {
            (2, "reject"): 16 * night
        }

    url = f"http://127.0.0.1:{(port := find_free_port())}"
    batch_score = next(row["score"] for row in rows if row["uri"].endswith("/1-0.jpg"))

    def check_serving():
        wait_until(lambda: is_responding(f"{url}/readyz"), 300)
        response = httpx.post(
            f"{url}/v1/categories/washer/inspect",
            content=make_jpeg(seed=0, defect="stain"),
            headers={"authorization": f"Bearer {os.environ['FAULTLINE_TOKEN']}"},
            timeout=60,
        ).json()
        assert response["model_version"] == 2 and abs(response["score"] / batch_score - 1) < 1e-3, (
            response
        )

    submit_job("serve", f"--port={port}", options=["--no-wait", "--submission-id=serve"])
    check_serving()
    check_resources(dashboard, load_config("cluster"))
    subprocess.run(["ray", "job", "stop", f"--address={dashboard}", "serve"], check=True)

    # What KubeRay does with the RayService.
    service = yaml.safe_load((ROOT / "infra/kubernetes/service.yaml").read_text())
    serve_config = yaml.safe_load(service["spec"]["serveConfigV2"])
    serve_config["http_options"] = {"host": "127.0.0.1", "port": port}
    (work_directory / "serve.yaml").write_text(yaml.safe_dump(serve_config))
    subprocess.run(["serve", "shutdown", "--yes", f"--address={dashboard}"], check=True)
    subprocess.run(
        ["serve", "deploy", work_directory / "serve.yaml", f"--address={dashboard}"], check=True
    )
    check_serving()

    for node in nodes:
        cache = Path(f"/proc/{node.process.pid}/root{work_directory}/disk/faultline/weights")
        assert [file.stem for file in cache.glob("*.safetensors")] == [backbone["sha256"]]
    print("The deployment test passed.")


if __name__ == "__main__":
    if not sys.argv[1:]:
        fetch_weights(BackboneSettings().name, None, None)  # before the network is isolated
        os.execvp(
            LOOPBACK_ONLY_PREFIX[0],
            [*LOOPBACK_ONLY_PREFIX, sys.executable, "-m", "infra.rehearse", "isolated"],
        )
    os.environ["FAULTLINE_TOKEN"] = os.urandom(16).hex()
    with tempfile.TemporaryDirectory(prefix="fl") as directory, ExitStack() as servers:
        run_deployment_test(servers, Path(directory))
