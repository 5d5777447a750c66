"""Joins the cluster at RAY_ADDRESS, or starts a private one on this machine."""

import importlib.util
import logging
import math
import os
import secrets
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray

from faultline import filesystem
from faultline.config import ClusterSettings
from faultline.errors import FaultlineError, UsageError
from faultline.models.runtime import Runtime
from faultline.telemetry import NO_TELEMETRY

# Endpoints for workers. Credentials are never forwarded: Ray displays a job's environment.
_FORWARDED_VARIABLES = (
    "MLFLOW_TRACKING_URI",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_DEFAULT_REGION",
    "AWS_REGION",
    "AWS_EC2_METADATA_DISABLED",
)
_RELEASE_TIMEOUT_SECONDS = 5.0  # for the previous stage's actors to release their resources
_WAIT_LOG_INTERVAL_SECONDS = 60.0
_OBJECT_STORE_BYTES = 256 * 2**20  # images and features never pass through it
_DEFAULT_GPU_FRACTION = 0.5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerPoolSpec:
    """The number of workers, and the resources that each requests."""

    size: int
    cpus: int
    gpus: float

    def __str__(self) -> str:
        return f"{self.size} worker(s) with {self.cpus} CPU and {self.gpus:g} GPU each"

    @property
    def resources(self) -> dict[str, float]:
        """One worker's request, in Ray's format."""
        return {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})

    def count_workers(self, node_resources: Mapping[str, float]) -> int:
        """How many workers fit on one node. A fractional request cannot span two GPUs."""
        count = int(node_resources.get("CPU", 0) // self.cpus)
        if not self.gpus:
            return count
        gpu_count = int(node_resources.get("GPU", 0))
        if self.gpus >= 1:
            return min(count, int(gpu_count // self.gpus))
        return min(count, gpu_count * math.floor(1 / self.gpus + 1e-9))

    def configure_runtime(self, runtime: Runtime) -> Runtime:
        """A worker's runtime. Ray does not hide a node's GPUs from a worker that requests none."""
        if runtime.engine == "auto" and not self.gpus:
            has_openvino = importlib.util.find_spec("openvino")
            runtime = replace(runtime, engine="openvino" if has_openvino else "torch")
        return replace(runtime, threads=self.cpus)


@contextmanager
def connect_cluster(settings: ClusterSettings, *shared_uris: str) -> Iterator[None]:
    """`shared_uris` are the locations that every node must be able to access."""
    owns_connection, sigterm_handler = not ray.is_initialized(), signal.getsignal(signal.SIGTERM)
    with tempfile.TemporaryDirectory(prefix="faultline-") as private_home:
        try:
            if owns_connection:
                if address := os.environ.get("RAY_ADDRESS"):
                    _join_cluster(address)
                else:
                    _start_local_cluster(Path(private_home))
                # Ray's own handler would print a crash report for a plain SIGTERM.
                signal.signal(signal.SIGTERM, sigterm_handler)
            _require_shared_storage(settings, shared_uris)
            yield
        finally:
            if owns_connection:
                ray.shutdown()


def size_worker_pool(
    requested_count: int, cpus: int, gpus: float | None, max_count: int
) -> WorkerPoolSpec:
    """A `requested_count` of 0 fills the cluster. `gpus` of None is half a GPU, if it has any."""
    if gpus is None:
        gpus = _DEFAULT_GPU_FRACTION if ray.cluster_resources().get("GPU") else 0.0
    nodes = _list_node_resources()
    cpus = min(cpus, int(max(node.get("CPU", 0) for node in nodes)) or cpus)
    pool = WorkerPoolSpec(1, cpus, gpus)
    capacity = sum(map(pool.count_workers, nodes))
    return replace(pool, size=max(1, min(requested_count or capacity, max_count)))


def wait_for_resources(
    pool: WorkerPoolSpec, timeout_seconds: float, min_size: int | None = None
) -> WorkerPoolSpec:
    """Waits until all of `pool` can be scheduled, or as much of it as possible down to `min_size`.

    The pending placement group is what makes an autoscaler add nodes.
    """
    min_size, deadline = min_size or pool.size, time.monotonic() + timeout_seconds
    capacity = sum(map(pool.count_workers, _list_node_resources()))
    if capacity < min_size and not os.environ.get("RAY_ADDRESS"):  # a local cluster cannot grow
        raise FaultlineError(
            f"Cannot start {pool} on this machine: {_describe_resources()}. Set RAY_ADDRESS, or "
            "lower the pool sizes and requests in the cluster section of the config."
        )
    while pool.size > min_size:
        with _request_resources(pool) as group:
            if group.wait(_RELEASE_TIMEOUT_SECONDS):
                return pool
        available = ray.available_resources()
        free_count = min(
            int(available.get(name, 0) / amount + 1e-9) for name, amount in pool.resources.items()
        )
        pool = replace(pool, size=max(min_size, min(free_count, pool.size - 1)))
    with _request_resources(pool) as group:
        interval = _RELEASE_TIMEOUT_SECONDS
        while not group.wait(max(1, min(interval, deadline - time.monotonic()))):
            if time.monotonic() >= deadline:
                raise FaultlineError(
                    f"Could not start {pool} within cluster.start_timeout_seconds="
                    f"{timeout_seconds:g}: {_describe_resources()}. Add nodes, or lower the pool "
                    "sizes and requests in the cluster section of the config."
                )
            log.warning("Waiting for %s: %s.", pool, _describe_resources())
            interval = _WAIT_LOG_INTERVAL_SECONDS
    return pool


def get_driver_affinity() -> ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy:
    node_id = ray.get_runtime_context().get_node_id()
    return ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_id, soft=False)


@contextmanager
def _request_resources(pool: WorkerPoolSpec) -> Iterator[Any]:
    group = ray.util.placement_group([pool.resources] * pool.size)
    try:
        yield group
    finally:
        ray.util.remove_placement_group(group)


def _list_node_resources() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _describe_resources() -> str:
    available, total = ray.available_resources(), ray.cluster_resources()
    amounts = (
        f"{available.get(name, 0):g} of {total.get(name, 0):g} {name}" for name in ("CPU", "GPU")
    )
    return f"the cluster has {' and '.join(amounts)} free"


def _join_cluster(address: str) -> None:
    forwarded = {
        name: value
        for name in _FORWARDED_VARIABLES
        if (value := os.environ.get(name)) and filesystem.redact_credentials(value) == value
    }
    # A submitted job already has its environment, and Ray refuses a second one that overlaps it.
    submitted = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    try:
        ray.init(
            runtime_env=None if submitted else {"env_vars": NO_TELEMETRY | forwarded},
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise FaultlineError(
            f"Cannot join the Ray cluster at RAY_ADDRESS={address}: {error}"
        ) from error


def _start_local_cluster(private_home: Path) -> None:
    """Ray probes cloud metadata addresses unless its HOME holds a bootstrap file.

    So its processes get a HOME of links to the user's own, with that file beside them.
    """
    for entry in Path.home().glob(".*"):
        if entry.name != ".ray":
            (private_home / entry.name).symlink_to(entry)
    (private_home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["XDG_CACHE_HOME"] = str(filesystem.get_node_cache_directory().parent)
    # Ray's core warns, on the user's terminal, about the way that Ray Data starts its actors.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    os.environ["RAY_AUTH_MODE"] = "token"
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    home, os.environ["HOME"] = str(Path.home()), str(private_home)
    try:
        with _suppress_native_stderr():  # where Ray's core announces RAY_BACKEND_LOG_LEVEL
            ray.init(
                address="local",
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
    finally:
        os.environ["HOME"] = home


@contextmanager
def _suppress_native_stderr() -> Iterator[None]:
    sys.stderr.flush()
    original_descriptor = os.dup(2)
    try:
        with open(os.devnull, "wb") as devnull:
            os.dup2(devnull.fileno(), 2)
        yield
    finally:
        os.dup2(original_descriptor, 2)
        os.close(original_descriptor)


def _require_shared_storage(settings: ClusterSettings, uris: tuple[str, ...]) -> None:
    # A head without CPUs can only run work on nodes that join later.
    is_multi_node = len(_list_node_resources()) > 1 or not ray.cluster_resources().get("CPU")
    local_uris = [uri for uri in uris if filesystem.is_local(uri)]
    if is_multi_node and local_uris and not settings.shared_disk:
        raise UsageError(
            f"The cluster has several nodes, and {local_uris[0]} is on this node's disk alone. "
            "Put the data, the results and FAULTLINE_HOME in a bucket (s3://…) and set "
            "MLFLOW_TRACKING_URI. If every node mounts that path, pass "
            "--set cluster.shared_disk=true."
        )
