"""Ray Serve: replicas of one web application, whose inspections are batched."""

import logging
import os
import socket
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import ray
from ray import serve

from faultline.cluster.connection import size_worker_pool
from faultline.config import Config

_APPLICATION_NAME = "faultline"
_MAX_BATCH_SIZE = {"cuda": 32, "cpu": 2}  # on a CPU, batching saves only thread switches
_MAX_REPLICAS = 10_000
_PROBLEM_POLL_SECONDS = 2.0
_GRACEFUL_SHUTDOWN_SECONDS = 30.0
_SERVE_LOGGING = {"enable_access_log": False, "log_level": "WARNING"}
log = logging.getLogger(__name__)


class ReplicaBackend(Protocol):
    """The service that a replica wraps."""

    device: str
    submit_job: Callable[[Any], Awaitable[Any]]  # the replica sets it

    async def run_batch(self, jobs: list[Any]) -> list[Any]: ...

    def list_problems(self) -> list[str]: ...

    def close(self) -> None: ...


ReplicaFactory = Callable[[Config], tuple[ReplicaBackend, Any]]  # also gives the ASGI application


class _Replica:
    def __init__(self, create_replica: ReplicaFactory, config: Config) -> None:
        self._service, self._app = create_replica(config)
        self._run_batch.set_max_batch_size(_MAX_BATCH_SIZE[self._service.device])
        self._service.submit_job = self._run_batch

    def __serve_build_asgi_app__(self) -> Any:
        return self._app

    async def list_problems(self) -> list[str]:
        return self._service.list_problems()

    @serve.batch(batch_wait_timeout_s=0)  # type: ignore[untyped-decorator]
    async def _run_batch(self, jobs: list[Any]) -> list[Any]:
        return await self._service.run_batch(jobs)

    def __del__(self) -> None:
        self._service.close()


def build_application(create_replica: ReplicaFactory, config: Config) -> Any:
    """Each replica calls `create_replica` with its own runtime in the config."""
    settings = config.serve
    replicas = size_worker_pool(
        settings.max_replicas, settings.cpus_per_replica, settings.gpus_per_replica, _MAX_REPLICAS
    )
    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name=_APPLICATION_NAME,
        ray_actor_options={"num_cpus": replicas.cpus, "num_gpus": replicas.gpus},
        # Above serve.max_waiting, so that the application refuses first and probes get through.
        max_ongoing_requests=4 * settings.max_waiting + 32,
        max_queued_requests=settings.max_waiting + 32,
        autoscaling_config={
            "min_replicas": settings.min_replicas,
            "max_replicas": max(settings.min_replicas, replicas.size),
            "target_ongoing_requests": 4,
            "upscale_delay_s": 5,
        },
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=_GRACEFUL_SHUTDOWN_SECONDS,
        max_constructor_retry_count=2,
        logging_config=_SERVE_LOGGING,
    )
    runtime = replicas.configure_runtime(config.runtime)
    return deployment.bind(create_replica, replace(config, runtime=runtime))


def run_application(
    app: Any, host: str, port: int, proxy_callback: str, on_ready: Callable[[], None]
) -> None:
    """Serves until interrupted. `proxy_callback` is the import path of the proxy's middleware."""
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    # Proxies inherit the controller's environment.
    variables = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": proxy_callback}
    serve.start(
        http_options={"host": host, "port": port},
        controller_options={"runtime_env": {"env_vars": variables}},
        logging_config=_SERVE_LOGGING,
    )
    handle = None
    try:
        handle = serve.run(app, name=_APPLICATION_NAME, route_prefix="/")
        on_ready()
        _log_problems(handle)
    finally:
        _stop_application(handle, host, port)


def _log_problems(handle: Any) -> None:
    """Replicas' logs do not reach the terminal, so this polls one. It never returns."""
    last_seen_at: dict[str, float] = {}
    while True:
        with suppress(TimeoutError, ray.exceptions.RayError, serve.exceptions.RayServeException):
            for problem in handle.list_problems.remote().result(timeout_s=30):
                if problem not in last_seen_at:
                    log.error("%s", problem)
                last_seen_at[problem] = time.monotonic()
        # Replicas take turns to answer, so a problem counts as solved only after a minute.
        last_seen_at = {text: at for text, at in last_seen_at.items() if time.monotonic() - at < 60}
        time.sleep(_PROBLEM_POLL_SECONDS)


def _stop_application(handle: Any, host: str, port: int) -> None:
    """Uses a thread, since Serve's calls block forever if the signal has also stopped Ray."""
    gcs_host, _, gcs_port = ray.get_runtime_context().gcs_address.rpartition(":")
    addresses = [(gcs_host.strip("[]"), int(gcs_port))]
    if not os.environ.get("RAY_ADDRESS"):  # the proxy is on this machine
        addresses.append((host, port))
    deletion = threading.Thread(target=_delete_application, args=[handle], daemon=True)
    deletion.start()
    deadline = time.monotonic() + _GRACEFUL_SHUTDOWN_SECONDS + 10
    while deletion.is_alive() and time.monotonic() < deadline:
        if not all(_is_listening(*address) for address in addresses):
            return
        deletion.join(0.5)


def _is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError as error:
        return not isinstance(error, ConnectionError)
    return True


def _delete_application(handle: Any) -> None:
    """Lets requests in progress finish, and each replica deliver its spool."""
    with suppress(ray.exceptions.RayError):
        if handle:
            handle.shutdown()
        serve.delete(_APPLICATION_NAME)
        if os.environ.get("RAY_ADDRESS") and not serve.status().applications:
            serve.shutdown()
