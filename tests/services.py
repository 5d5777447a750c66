"""Real servers on loopback, for the tests, the benchmarks and the cluster rehearsal."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import boto3
import httpx
import psutil
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from faultline.telemetry import NO_TELEMETRY

SECRET_KEY = "test-secret-9f8e7d6c"

_ENABLE_LOOPBACK_SCRIPT = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execvp(sys.argv[1], sys.argv[1:])
"""
# Runs the command that follows it in a network namespace that has only loopback.
LOOPBACK_ONLY_PREFIX = "unshare", "-rn", sys.executable, "-c", _ENABLE_LOOPBACK_SCRIPT
# What a file or a server that does not exist yet raises.
_NOT_READY_ERRORS = (
    OSError,
    http.client.HTTPException,
    httpx.TransportError,
    BotoCoreError,
    ClientError,
)


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout=120):
    """Returns the first true value of `condition()`. Only I/O errors are retried."""
    deadline, last_result = time.monotonic() + timeout, None
    while time.monotonic() < deadline:
        try:
            if last_result := condition():
                return last_result
        except _NOT_READY_ERRORS as error:
            last_result = error
        time.sleep(0.1)
    raise TimeoutError(f"condition is still false after timeout={timeout} s: {last_result!r}")


def filter_running(processes):
    running = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


def make_ray_environment(directory: Path) -> dict[str, str]:
    """For a Ray started by hand: on loopback, with a token, and with no cloud metadata probes."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    return NO_TELEMETRY | {
        "HOME": str(directory),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.urandom(16).hex(),
    }


class Server:
    def __init__(self, command, log: Path, is_ready, environment=None, cwd=None):
        self.command, self.log, self._is_ready = list(map(str, command)), log, is_ready
        self._options = {"env": os.environ | (environment or {}), "cwd": cwd}

    def start(self):
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command, stdout=log, stderr=log, start_new_session=True, **self._options
            )
        try:
            wait_until(lambda: self.process.poll() is not None or self._is_ready())
        except BaseException:
            self.kill()
            raise
        assert self.process.poll() is None, self.log.read_text()[-3000:]
        return self

    def list_processes(self):
        """The server's process and its descendants."""
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.process.pid)
            return [process, *process.children(recursive=True)]
        return []

    def send_signal(self, signal_number):
        """To every process, as systemd does. Ray's workers have their own process groups."""
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)

    def kill(self):
        self.send_signal(signal.SIGKILL)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    __enter__ = start

    def __exit__(self, *_):
        self.kill()


def is_responding(url: str) -> bool:
    with urllib.request.urlopen(url, timeout=5) as response:
        return response.status == 200


class S3(Server):
    """SeaweedFS, with a bucket called plant."""

    def __init__(self, directory: Path):
        directory.mkdir(parents=True, exist_ok=True)
        keys = {"accessKey": "tester", "secretKey": SECRET_KEY}
        identity = {
            "name": "tester",
            "credentials": [keys],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        ports = {
            f"{part}.port{kind}": find_free_port()
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        command = [
            *("weed", "server", "-s3", f"-dir={directory}", f"-s3.config={directory}/s3.json"),
            *(
                "-ip=127.0.0.1",
                "-ip.bind=127.0.0.1",
                "-master.telemetry=false",
                "-s3.port.iceberg=0",
            ),
            *("-master.volumeSizeLimitMB=1024", "-volume.max=40"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        super().__init__(command, directory / "log", self._accepts_writes)

    def _accepts_writes(self):
        client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            aws_access_key_id="tester",
            aws_secret_access_key=SECRET_KEY,
            config=Config(retries={"total_max_attempts": 1}, read_timeout=5),
        )
        if not client.list_buckets()["Buckets"]:
            client.create_bucket(Bucket="plant")
        return client.put_object(Bucket="plant", Key="ready", Body=b"yes")


class Tracking(Server):
    """An MLflow server that keeps artifacts itself, or in the bucket that `artifacts` names."""

    def __init__(self, directory: Path, store=None, artifacts=None, environment=None):
        url = f"http://127.0.0.1:{(port := find_free_port())}"
        self.environment = {"MLFLOW_TRACKING_URI": url}
        command = [
            *(
                sys.executable,
                "-m",
                "mlflow",
                "server",
                "--host",
                "127.0.0.1",
                "--port",
                port,
                "--workers",
                1,
            ),
            *("--backend-store-uri", store or f"sqlite:///{directory}/mlflow.db"),
            *("--artifacts-destination", artifacts or directory / "artifacts"),
        ]
        server_environment = NO_TELEMETRY | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        super().__init__(
            command,
            directory / "log",
            lambda: is_responding(f"{url}/health"),
            server_environment | (environment or {}),
        )


class Faultline(Server):
    """`faultline serve`. Its process cannot import `blocked_modules`."""

    def __init__(self, log: Path, environment, *arguments, blocked_modules=()):
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        script = (
            f"import runpy, sys; sys.modules.update(dict.fromkeys({blocked_modules!r}));"
            "runpy.run_module('faultline', run_name='__main__')"
        )
        entry_point = ("-c", script) if blocked_modules else ("-m", "faultline")
        command = [sys.executable, *entry_point, "serve", "--port", self.port, *arguments]
        environment = {"XDG_STATE_HOME": str(log.parent / "state")} | environment  # the spool
        super().__init__(command, log, lambda: is_responding(f"{self.url}/readyz"), environment)

    def start_upload(self, path: str, content_length: int, body=b"", headers=None):
        """Sends a POST's headers and `body`, and returns the open connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.putrequest("POST", path)
        for name, value in ({"content-length": content_length} | (headers or {})).items():
            connection.putheader(name, value)
        connection.endheaders(body)
        return connection
