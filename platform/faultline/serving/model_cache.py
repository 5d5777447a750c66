"""The champions that a replica serves. They follow the registry, and outlast its outages."""

import asyncio
import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from faultline import filesystem
from faultline.errors import ModelError, NotFoundError, describe_error
from faultline.registry.versions import Registry, Version
from faultline.serving.model_source import ServedModel
from faultline.serving.schemas import ModelStatus
from faultline.workflows.context import Context, open_model

_POLL_SECONDS = 1.0
_REGISTRY_TIMEOUT_SECONDS = 15
_RETRY_SECONDS = 30.0  # after a version has failed to load
_LOAD_LOCK_TIMEOUT_SECONDS = 60.0
_MEMORY_PER_MODEL = 16 * 2**20  # a compiled graph's buffers
_MEMORY_PER_TENSOR_BYTE = 3  # the arrays, the converted graph and the compiled graph
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel(ServedModel):
    version: Version
    directory: str

    @property
    def estimated_bytes(self) -> int:
        tensor_bytes = sum(tensor.nbytes for tensor in self.inspector.tensors.values())
        return _MEMORY_PER_MODEL + _MEMORY_PER_TENSOR_BYTE * tensor_bytes


class _LoadFailure(NamedTuple):
    version: Version
    message: str
    retry_at: float


class ModelCache:
    """Holds at most serve.loaded_models models, within serve.max_model_megabytes."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._max_count = context.config.serve.loaded_models
        self._max_bytes = context.config.serve.max_model_megabytes * 2**20
        # Without retries, since the next poll is the retry.
        self._registry = Registry(
            context.home, timeout_seconds=_REGISTRY_TIMEOUT_SECONDS, max_retries=0
        )
        # Other threads change these dicts, so iterate only over copies.
        self._loaded: dict[str, LoadedModel] = {}
        self._failures: dict[str, _LoadFailure] = {}
        self._last_used_at: dict[str, float] = {}
        self._champions: dict[str, Version] = {}
        self._load_lock, self._has_evicted = threading.Lock(), False
        self.registry_up = False
        self._stopped = threading.Event()
        self._poll_registry()
        if not self.registry_up:
            self._champions = self._registry.get_cached_champions()
        threading.Thread(target=self._run_poll_loop, daemon=True).start()

    @property
    def versions(self) -> dict[str, Version]:
        """The version that answers for each category, which a broken champion does not replace."""
        load_errors = self.load_errors
        return {
            category: model.version if model else champion
            for category, champion in self._champions.items()
            if (model := self._loaded.get(category)) or category not in load_errors
        }

    @property
    def load_errors(self) -> dict[str, str]:
        """For each category whose champion cannot be loaded, the cause."""
        return {
            category: failure.message
            for category, failure in self._failures.copy().items()
            if failure.version == self._champions.get(category)
        }

    def get_statuses(self) -> dict[str, ModelStatus]:
        numbers = {category: version.number for category, version in self.versions.items()}
        load_errors = self.load_errors
        return {
            category: ModelStatus(version=numbers.get(category), error=load_errors.get(category))
            for category in self._champions
        }

    async def get_champion(self, category: str) -> LoadedModel:
        """As `get_model`, without blocking the event loop."""
        return self._get_if_loaded(category) or await asyncio.to_thread(self.get_model, category)

    def get_model(self, category: str) -> LoadedModel:
        if model := self._get_if_loaded(category):
            return model
        if (version := self._champions.get(category)) is None:
            raise NotFoundError(f"The category {category!r} has no champion.")
        return self._load_model(version)

    def close(self) -> None:
        self._stopped.set()

    def _get_if_loaded(self, category: str) -> LoadedModel | None:
        if model := self._loaded.get(category):
            self._last_used_at[category] = time.monotonic()
        return model

    def _load_model(self, version: Version) -> LoadedModel:
        category = version.category
        if not self._load_lock.acquire(timeout=_LOAD_LOCK_TIMEOUT_SECONDS):
            raise ModelError(
                f"Version {version.number} of {category} waited {_LOAD_LOCK_TIMEOUT_SECONDS:.0f} s "
                "for another model to load. Try again."
            )
        try:
            if (model := self._loaded.get(category)) and model.version == version:
                return model
            failure = self._failures.get(category)
            if failure and failure.version == version and time.monotonic() < failure.retry_at:
                raise ModelError(failure.message)
            try:
                model = self._open_model(version)
            except Exception as error:
                raise self._record_failure(version, error) from error
            self._loaded[category], self._last_used_at[category] = model, time.monotonic()
            self._failures.pop(category, None)
            self._evict_models(except_category=category)
            return model
        finally:
            self._load_lock.release()

    def _open_model(self, version: Version) -> LoadedModel:
        config, home = self._context.config, self._context.home
        directory = home.get_model_directory(version.category, version.fingerprint)
        if not filesystem.stat_file(f"{directory}/model.json"):
            directory = self._registry.fetch_model_directory(version)
        inspector = open_model(directory, config, config.runtime)
        inspector.warm_up()
        card_json = filesystem.read_bytes(f"{directory}/model.json")
        return LoadedModel(
            version.category, version.number, inspector, card_json, version, directory
        )

    def _record_failure(self, version: Version, error: Exception) -> ModelError:
        cause = filesystem.redact_credentials(describe_error(error))
        message = f"Version {version.number} of {version.category} cannot be served: {cause}"
        log.error("%s", message)
        retry_at = time.monotonic() + _RETRY_SECONDS
        self._failures[version.category] = _LoadFailure(version, message, retry_at)
        return ModelError(message)

    def _evict_models(self, except_category: str) -> None:
        """Unloads the least recently used models until both limits hold."""
        candidates = sorted(
            set(self._loaded) - {except_category}, key=self._last_used_at.__getitem__
        )
        for category in candidates:
            models = self._loaded.copy().values()
            total_bytes = sum(model.estimated_bytes for model in models)
            if len(models) <= self._max_count and total_bytes <= self._max_bytes:
                return
            self._loaded.pop(category, None)
            self._has_evicted = True

    def _run_poll_loop(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            self._poll_registry()

    def _poll_registry(self) -> None:
        """The previous champion answers until the new one is loaded and warmed up."""
        try:
            self._champions = self._registry.get_champions()
        except Exception as error:  # no failure of MLflow may stop serving
            if self.registry_up:
                cause = filesystem.redact_credentials(str(error))
                log.warning("The registry cannot be read, so champions stay as they are: %s", cause)
            self.registry_up = False
            return
        self.registry_up = True
        for category in set(self._loaded) - set(self._champions):
            self._loaded.pop(category, None)
        for version in self._champions.values():
            if self._should_load(version):
                with suppress(ModelError):  # `load_errors` reports it
                    self._load_model(version)

    def _should_load(self, version: Version) -> bool:
        if model := self._loaded.get(version.category):
            return model.version != version
        has_room = len(self._loaded) < self._max_count and not self._has_evicted
        return has_room or version.category in self.load_errors
