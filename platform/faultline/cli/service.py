"""The command `serve`, and `build`, which starts the same server from a RayService."""

import argparse
import logging
import os
import socket
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from faultline.cli.command import CommandResult, add_command
from faultline.cli.output import print_fields
from faultline.errors import FaultlineError, UsageError
from faultline.hashing import compute_sha256

if TYPE_CHECKING:
    from fastapi import FastAPI

    from faultline.cli.command import Subparsers
    from faultline.config import Config
    from faultline.serving.service import InspectionService
    from faultline.storage.home import Home
    from faultline.workflows.context import Context

_PROXY_CALLBACK = "faultline.serving.ray_proxy.create_middleware"
log = logging.getLogger(__name__)


def register_commands(subparsers: "Subparsers") -> None:
    serve = add_command(subparsers, "serve", run_serve, "serve the API and the console")
    serve.add_argument(
        "--host", default="127.0.0.1", help="any but a loopback address needs FAULTLINE_TOKEN"
    )
    serve.add_argument("--port", type=_parse_port, default=8000)
    serve.add_argument(
        "--model",
        metavar="DIR",
        help="serve only this exported model's API, without Ray, MLflow or the console",
    )


def run_serve(context: "Context", arguments: Namespace) -> CommandResult:
    with suppress(KeyboardInterrupt):
        if arguments.model is None:
            run_server(context, arguments.host, arguments.port)
        else:
            _serve_exported_model(context, arguments.model, arguments.host, arguments.port)
    return CommandResult({}, print_fields)


def run_server(context: "Context", host: str, port: int) -> None:
    """Serves the registry's champions on Ray Serve, until SIGINT or SIGTERM."""
    from faultline.serving.middleware import is_loopback
    from faultline.storage.recorder import Recorder
    from faultline.storage.spool import get_state_directory

    token_sha256 = _read_token_sha256(is_required=not is_loopback(host))
    _ = context.registry  # reports a wrong MLFLOW_TRACKING_URI before replicas start
    if not os.environ.get("RAY_ADDRESS"):
        _open_listener(host, port).close()
        # The embedded Ray's processes have a temporary HOME, which must not hold their spools.
        os.environ["XDG_STATE_HOME"] = str(get_state_directory().parent)
        # Delivers the spools of replicas that stop without doing so. It closes after Ray.
        context.enter_context(Recorder(context.home.online))
    context.ensure_cluster()
    from faultline.cluster import ray_serve

    application = _build_application(context, token_sha256)
    ray_serve.run_application(
        application, host, port, _PROXY_CALLBACK, partial(_log_address, host, port)
    )


def build(arguments: Mapping[str, Any]) -> Any:
    """A RayService's import path. Its arguments are `config`, and `set` as a list."""
    from faultline.config import load_config
    from faultline.workflows.context import Context

    config = load_config(arguments.get("config"), arguments.get("set", ()))
    return _build_application(Context(config), _read_token_sha256(is_required=True))


def _build_application(context: "Context", token_sha256: str | None) -> Any:
    from faultline.cluster.ray_serve import build_application

    create_replica = partial(_create_replica, context.home, token_sha256)
    return build_application(create_replica, context.config)


def _create_replica(
    home: "Home", token_sha256: str | None, config: "Config"
) -> "tuple[InspectionService, FastAPI]":
    """Runs in the replica, so that the driver does not hold the server's libraries in memory."""
    from faultline.serving.app import create_app
    from faultline.serving.service import InspectionService

    service = InspectionService(config, home, token_sha256)
    return service, create_app(service)


def _serve_exported_model(context: "Context", directory: str, host: str, port: int) -> None:
    from faultline.serving.middleware import is_loopback
    from faultline.serving.pipeline import InspectionPipeline
    from faultline.serving.standalone import ExportedModelSource, run_standalone_server

    token_sha256 = _read_token_sha256(is_required=not is_loopback(host))
    with _open_listener(host, port) as listener:
        models = ExportedModelSource(directory, context.config.runtime)
        pipeline = InspectionPipeline(models, context.home.online, context.config, token_sha256)
        for category, status in models.get_statuses().items():
            log.info("Loaded version %d of %r.", status.version, category)
        _log_address(host, port)
        run_standalone_server(pipeline, listener)


def _open_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise FaultlineError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None


def _log_address(host: str, port: int) -> None:
    log.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)


def _read_token_sha256(is_required: bool) -> str | None:
    token = os.environ.get("FAULTLINE_TOKEN", "").strip()
    if is_required and not token:
        raise UsageError(
            "A host other than loopback needs a token: set FAULTLINE_TOKEN to a long random string."
        )
    return compute_sha256(token.encode()) if token else None


def _parse_port(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**16:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)
