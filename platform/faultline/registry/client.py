"""The connection to MLflow: a tracking server, or the embedded database.

MLflow takes seconds to import, so it is imported on the first call that needs it.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property, partial
from typing import Any

from faultline import filesystem
from faultline.errors import FaultlineError, UsageError
from faultline.registry import embedded
from faultline.storage.home import Home

_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_MAX_RETRIES = "MLFLOW_HTTP_REQUEST_MAX_RETRIES"
# Retries after 0, 14 and 28 s outlast a server restart. The user's own variables take precedence.
_DEFAULT_HTTP_SETTINGS = {
    _TIMEOUT: "15",
    _MAX_RETRIES: "3",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "7",
}
_http_settings: ContextVar[Mapping[str, str] | None] = ContextVar("http_settings", default=None)


class Connection:
    """`timeout_seconds` and `max_retries` apply to each HTTP request of this connection only."""

    def __init__(
        self, home: Home, timeout_seconds: int | None = None, max_retries: int | None = None
    ) -> None:
        self.home, self.uri = home, _get_tracking_uri(home)
        self.is_embedded = self.uri == embedded.make_sqlite_uri(home.database)
        overrides = {_TIMEOUT: timeout_seconds, _MAX_RETRIES: max_retries}
        self._http_settings = {
            name: os.environ.get(name, default) for name, default in _DEFAULT_HTTP_SETTINGS.items()
        } | {name: str(value) for name, value in overrides.items() if value is not None}
        self._is_unreachable = False

    @cached_property
    def client(self) -> Any:
        from mlflow import MlflowClient

        with self.translate_errors():
            if self.is_embedded:
                embedded.prepare_database(self.home)
            return MlflowClient(self.uri, self.uri)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Wraps calls to MLflow: applies the HTTP settings, and raises only FaultlineError.

        After a request has exhausted its retries, later ones are tried once until one succeeds.
        """
        _install_http_settings()
        no_retries = {_MAX_RETRIES: "0"} if self._is_unreachable else {}
        with _http_settings.set(self._http_settings | no_retries):
            try:
                yield
            except FaultlineError:
                raise
            except Exception as error:  # artifact stores raise their own libraries' types
                reason = (str(error).splitlines() or [type(error).__name__])[0]
                self._is_unreachable = reason.startswith("API request to")
                raise FaultlineError(
                    filesystem.redact_credentials(f"MLflow at {self.uri} failed: {reason}")
                ) from error
        self._is_unreachable = False

    @contextmanager
    def open_artifacts(self, artifact_uri: str) -> Iterator[Any]:
        """Yields MLflow's artifact repository at `artifact_uri`, within `translate_errors`."""
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        with self.translate_errors():
            repository = get_artifact_repository(artifact_uri, self.uri)
            # Downloads run in this pool, whose threads do not inherit the context.
            repository.thread_pool = ThreadPoolExecutor(
                4, initializer=partial(_http_settings.set, _http_settings.get())
            )
            with repository.thread_pool:
                yield repository


def iterate_pages(search: Callable[..., Any], **query: Any) -> Iterator[Any]:
    page = search(**query)
    yield from page
    while page.token:
        page = search(**query, page_token=page.token)
        yield from page


def _get_tracking_uri(home: Home) -> str:
    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        return uri
    if not filesystem.is_local(home.uri):
        raise UsageError(
            f"FAULTLINE_HOME is {filesystem.redact_credentials(home.uri)}, and SQLite needs a "
            "local file. Set MLFLOW_TRACKING_URI."
        )
    return embedded.make_sqlite_uri(home.database)


@cache
def _install_http_settings() -> None:
    """MLflow reads its HTTP settings only from the environment. Makes it ask the context first."""
    from mlflow import environment_variables

    def get_setting(name: str) -> str | None:
        return (_http_settings.get() or os.environ).get(name)

    for name in _DEFAULT_HTTP_SETTINGS:
        getattr(environment_variables, name).get_raw = partial(get_setting, name)
