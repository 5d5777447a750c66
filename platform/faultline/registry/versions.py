"""Each category's registered versions, their aliases, and the champion history."""

import tempfile
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from faultline import filesystem
from faultline.errors import FaultlineError, ModelError, NotFoundError, StorageError
from faultline.inspection import serialization
from faultline.registry.client import Connection, iterate_pages
from faultline.registry.embedded import get_database_stamp
from faultline.storage.home import Home

CHAMPION, CHALLENGER = "champion", "challenger"
_CATEGORY_TAG = "faultline.category"
_FINGERPRINT_TAG = "faultline.fingerprint"
_STATUS_TAG = "faultline.status"
_CHAMPION_HISTORY_TAG = "faultline.champions"
_RETIRED_TAG = "faultline.retired"
_MAX_HISTORY_LENGTH = 200
_INSPECTOR_PATH = "data/inspector"  # within a version's pyfunc model


@dataclass(frozen=True)
class Version:
    category: str
    number: int
    fingerprint: str  # of its images and settings; also the name of its model directory
    run: str
    created: float
    aliases: tuple[str, ...] = field(default=(), compare=False)
    status: str = field(default="", compare=False)  # the last decision on it


class Registry(Connection):
    def __init__(
        self, home: Home, timeout_seconds: int | None = None, max_retries: int | None = None
    ) -> None:
        super().__init__(home, timeout_seconds, max_retries)
        self._version_cache: dict[tuple[str, int, int], Version] = {}
        self._written_cache: object = None

    def list_aliases(self) -> dict[str, dict[str, int]]:
        """Every category, with the version number of each of its aliases."""
        return {category: _get_aliases(model) for category, model in self._list_models().items()}

    def get_champions(self) -> dict[str, Version]:
        """Takes one request if no alias has moved, so that a server can poll every second.

        If the embedded database is unchanged since the last call, MLflow is not imported.
        """
        stamp = get_database_stamp(self.home) if self.is_embedded else None
        if stamp and filesystem.read_json(self.home.champion_cache, {}).get("state") == stamp:
            return self.get_cached_champions()
        champions = {}
        for category, model in self._list_models().items():
            if (number := _get_aliases(model).get(CHAMPION)) is not None:
                key = category, model.creation_timestamp, number
                if key not in self._version_cache:
                    self._version_cache[key] = self.get_version(category, number)
                champions[category] = self._version_cache[key]
        cache = {"state": stamp, "champions": [astuple(v)[:5] for v in champions.values()]}
        if cache != self._written_cache:
            with suppress(StorageError):  # a read-only home still serves
                filesystem.write_json(self.home.champion_cache, cache)
            self._written_cache = cache
        return champions

    def get_cached_champions(self) -> dict[str, Version]:
        """The result of the last `get_champions` with this home, in any process."""
        rows = filesystem.read_json(self.home.champion_cache, {}).get("champions", [])
        return {row[0]: Version(*row) for row in rows}

    def list_versions(self, category: str) -> list[Version]:
        """Oldest first. Empty for an unknown category."""
        if (model := self._get_model(category)) is None:
            return []
        with self.translate_errors():
            model_versions = iterate_pages(
                self.client.search_model_versions, filter_string=f"name = '{model.name}'"
            )
            return sorted(
                (_make_version(category, v, _get_aliases(model)) for v in model_versions),
                key=lambda version: version.number,
            )

    def require_versions(self, category: str) -> list[Version]:
        """As `list_versions`, but raises NotFoundError for an unknown category."""
        if versions := self.list_versions(category):
            return versions
        categories = ", ".join(sorted(self._list_models())) or "none yet"
        raise NotFoundError(
            f"No model is registered for {category!r}. The categories are: {categories}."
        )

    def get_version(self, category: str, number_or_alias: int | str = CHAMPION) -> Version:
        for version in self.require_versions(category):
            if number_or_alias == version.number or number_or_alias in version.aliases:
                return version
        name = number_or_alias if isinstance(number_or_alias, str) else f"version {number_or_alias}"
        raise NotFoundError(f"{category} has no {name}. `faultline models` lists what it has.")

    def register_version(self, category: str, fingerprint: str, run: str) -> Version:
        name = filesystem.escape_name(category)
        with self.translate_errors():
            if (model := self._get_model(category)) is None:
                self.client.create_registered_model(name, {_CATEGORY_TAG: category})
            elif _CATEGORY_TAG not in model.tags:
                raise FaultlineError(
                    f"MLflow already has a model {name!r} that is not Faultline's."
                )
            source = f"{self.client.get_run(run).info.artifact_uri}/model"
            model_version = self.client.create_model_version(
                name, source, run, {_FINGERPRINT_TAG: fingerprint}
            )
        return _make_version(category, model_version, {})

    def delete_version(self, version: Version) -> None:
        """Deletes the version and its model artifacts. Its run and metrics stay."""
        with self.open_artifacts(self.get_source_uri(version)) as repository:
            repository.delete_artifacts()
            self.client.delete_model_version(_get_name(version), str(version.number))

    def set_status(self, version: Version, status: str) -> None:
        with self.translate_errors():
            self.client.set_model_version_tag(
                _get_name(version), str(version.number), _STATUS_TAG, status
            )

    def set_challenger(self, version: Version) -> None:
        self._set_alias(version, CHALLENGER)

    def delete_alias(self, version: Version, alias: str) -> None:
        """Does nothing unless `alias` names this version."""
        if _get_aliases(self._get_model(version.category)).get(alias) == version.number:
            with self.translate_errors():
                self.client.delete_registered_model_alias(_get_name(version), alias)

    def set_champion(self, version: Version, *, rolling_back: bool = False) -> None:
        """Moves the alias. With `rolling_back`, the current champion leaves the history.

        `get_champion_history` appends the alias to the stored history. So the first write does
        not change its result, and moving the alias commits the whole change.
        """
        history = self.get_champion_history(version.category)
        history = history[:-1] if rolling_back else history
        self._write_history(version, history)
        self._set_alias(version, CHAMPION)
        self._write_history(version, [*history, version.number])
        self.delete_alias(version, CHALLENGER)
        if _RETIRED_TAG in self._get_model(version.category).tags:
            with self.translate_errors():
                self.client.delete_registered_model_tag(_get_name(version), _RETIRED_TAG)

    def get_champion_history(self, category: str) -> list[int]:
        """Version numbers, ending with the champion's, even if MLflow's UI moved the alias."""
        if (model := self._get_model(category)) is None:
            return []
        existing = {version.number for version in self.list_versions(category)}
        stored = map(int, model.tags.get(_CHAMPION_HISTORY_TAG, "").split())
        history: list[int] = []
        for number in (*stored, _get_aliases(model).get(CHAMPION, 0)):
            if number in existing and history[-1:] != [number]:
                history.append(number)
        return history

    def retire_category(self, category: str) -> None:
        """Deletes both aliases, and keeps the history. `set_champion` ends the retirement."""
        versions = self.require_versions(category)
        self._write_history(versions[0], self.get_champion_history(category))
        with self.translate_errors():
            self.client.set_registered_model_tag(_get_name(versions[0]), _RETIRED_TAG, "true")
        for version in versions:
            for alias in {CHAMPION, CHALLENGER}.intersection(version.aliases):
                self.delete_alias(version, alias)

    def is_retired(self, category: str) -> bool:
        model = self._get_model(category)
        return bool(model and _RETIRED_TAG in model.tags and CHAMPION not in _get_aliases(model))

    def get_source_uri(self, version: Version) -> str:
        """The artifact location of the version's pyfunc model."""
        with self.translate_errors():
            return str(self.client.get_model_version(_get_name(version), version.number).source)

    def has_artifacts(self, version: Version) -> bool:
        with self.open_artifacts(self.get_source_uri(version)) as repository:
            names = {Path(file.path).name for file in repository.list_artifacts(_INSPECTOR_PATH)}
        return names.issuperset(serialization.MODEL_FILES)

    def list_artifact_sizes(self, version: Version) -> list[int]:
        """In bytes, for each file of the version's model in MLflow."""
        with self.open_artifacts(self.get_source_uri(version)) as repository:
            files = [*repository.list_artifacts(), *repository.list_artifacts(_INSPECTOR_PATH)]
        return [file.file_size or 0 for file in files if not file.is_dir]

    def fetch_model_directory(self, version: Version) -> str:
        """The version's model directory in the home, downloaded from MLflow if it is missing.

        Raises ModelError if MLflow answers but lacks the files too.
        """
        directory = self.home.get_model_directory(version.category, version.fingerprint)
        if filesystem.stat_file(f"{directory}/{serialization.MODEL_FILES[-1]}"):
            return directory
        if not self.has_artifacts(version):
            raise ModelError(
                f"The files of version {version.number} of {version.category} are missing from "
                f"{filesystem.redact_credentials(directory)} and from MLflow's artifacts. "
                "Restore them, or train again."
            )
        with (
            tempfile.TemporaryDirectory() as scratch,
            self.open_artifacts(self.get_source_uri(version)) as repository,
        ):
            downloaded = Path(repository.download_artifacts(_INSPECTOR_PATH, scratch))
            for name in serialization.MODEL_FILES:
                filesystem.write_bytes(f"{directory}/{name}", (downloaded / name).read_bytes())
        return directory

    def _set_alias(self, version: Version, alias: str) -> None:
        with self.translate_errors():
            self.client.set_registered_model_alias(_get_name(version), alias, str(version.number))

    def _write_history(self, version: Version, history: list[int]) -> None:
        if history:
            value = " ".join(map(str, history[-_MAX_HISTORY_LENGTH:]))
            with self.translate_errors():
                self.client.set_registered_model_tag(
                    _get_name(version), _CHAMPION_HISTORY_TAG, value
                )

    def _list_models(self) -> dict[str, Any]:
        with self.translate_errors():
            models = iterate_pages(self.client.search_registered_models, max_results=1000)
            return {m.tags[_CATEGORY_TAG]: m for m in models if _CATEGORY_TAG in m.tags}

    def _get_model(self, category: str) -> Any:
        from mlflow.exceptions import MlflowException

        with self.translate_errors():
            try:
                return self.client.get_registered_model(filesystem.escape_name(category))
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        return None


def _get_name(version: Version) -> str:
    """The name of the version's registered model."""
    return filesystem.escape_name(version.category)


def _get_aliases(model: Any) -> dict[str, int]:
    return {alias: int(number) for alias, number in model.aliases.items()}


def _make_version(category: str, model_version: Any, aliases: dict[str, int]) -> Version:
    number = int(model_version.version)
    return Version(
        category,
        number,
        model_version.tags.get(_FINGERPRINT_TAG) or model_version.run_id,
        model_version.run_id,
        model_version.creation_timestamp / 1000,
        tuple(sorted(alias for alias, target in aliases.items() if target == number)),
        model_version.tags.get(_STATUS_TAG, ""),
    )
