"""The whole configuration: default.yaml, then a --config file, then each --set."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from faultline import filesystem
from faultline.datasets.path_pattern import PathPattern
from faultline.errors import UsageError
from faultline.models.runtime import Runtime
from faultline.recipe import Recipe, from_dict, require_minimum, require_setting

PRESETS = Path(__file__).parent / "presets"
_RECIPE_SECTIONS = tuple(section.name for section in fields(Recipe))

KeyPath = tuple[str, ...]


def _require_gpu_requests(settings: object, *names: str) -> None:
    require_minimum(settings, 0, *names)
    for name in names:
        gpus = getattr(settings, name) or 0
        require_setting(
            gpus < 1 or gpus == int(gpus), f"{name} must be below 1 or a whole number, got {gpus}"
        )


@dataclass(frozen=True)
class DataSettings:
    source: str | None = None
    holdout: float = 0.1
    labels: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_setting(
            0 <= self.holdout <= 0.5, f"holdout must be in [0, 0.5], got {self.holdout}"
        )


@dataclass(frozen=True)
class ClusterSettings:
    actors: int = 0
    cpus_per_actor: int = 1
    gpus_per_actor: float | None = None
    trainers: int = 0
    cpus_per_trainer: int = 1
    gpus_per_trainer: float | None = None
    shared_disk: bool = False
    start_timeout_seconds: int = 900

    def __post_init__(self) -> None:
        require_minimum(self, 0, "actors", "trainers")
        require_minimum(self, 1, "cpus_per_actor", "cpus_per_trainer", "start_timeout_seconds")
        _require_gpu_requests(self, "gpus_per_actor", "gpus_per_trainer")


@dataclass(frozen=True)
class ArchiveSettings:
    pattern: str = ""
    category: str | None = None
    error_share: float = 0.1
    local_up_to: int = 300

    def __post_init__(self) -> None:
        require_setting(
            0 <= self.error_share <= 1, f"error_share must be in [0, 1], got {self.error_share}"
        )
        require_minimum(self, 0, "local_up_to")
        PathPattern(self.pattern, self.category)


@dataclass(frozen=True)
class GateSettings:
    synthetic: int = 48
    significance: float = 0.05
    tolerance: float = 0.1
    replay: str | None = None
    replay_images: int = 100

    def __post_init__(self) -> None:
        require_minimum(self, 12, "synthetic")
        require_minimum(self, 0, "replay_images")
        require_setting(
            0 < self.significance < 1, f"significance must be in (0, 1), got {self.significance}"
        )
        require_setting(
            0 <= self.tolerance < 1, f"tolerance must be in [0, 1), got {self.tolerance}"
        )


@dataclass(frozen=True)
class ServeSettings:
    min_replicas: int = 1
    max_replicas: int = 0
    cpus_per_replica: int = 2
    gpus_per_replica: float | None = None
    loaded_models: int = 200
    max_waiting: int = 64
    max_megabytes: int = 512
    max_images: int = 256
    max_inflight_megabytes: int = 640
    upload_timeout_seconds: int = 10
    max_model_megabytes: int = 1024
    max_passed_megabytes: int = 10240
    retention_days: int = 30
    window_days: int = 30

    def __post_init__(self) -> None:
        require_minimum(self, 0, "max_replicas", "max_passed_megabytes")
        _require_gpu_requests(self, "gpus_per_replica")
        require_minimum(self, 1, "min_replicas", "cpus_per_replica", "loaded_models", "max_waiting")
        require_minimum(self, 1, "max_megabytes", "max_images", "retention_days", "window_days")
        require_minimum(self, 1, "max_inflight_megabytes", "upload_timeout_seconds")
        require_minimum(self, 1, "max_model_megabytes")


@dataclass(frozen=True)
class PartSettings:
    cameras: dict[str, str] = field(default_factory=dict)  # camera name to category


@dataclass(frozen=True)
class NotifySettings:
    webhook: str | None = None


@dataclass(frozen=True)
class NamedPaths:
    """The settings that the user named, each as a path such as ("views", "tokens")."""

    file: tuple[KeyPath, ...] | None = None  # None without --config
    command_line: tuple[KeyPath, ...] = ()


@dataclass(frozen=True)
class Config(Recipe):
    """The recipe for all categories, overrides for single ones, and the platform's settings."""

    categories: dict[str, dict[str, Any]] = field(default_factory=dict)
    data: DataSettings = field(default_factory=DataSettings)
    runtime: Runtime = field(default_factory=Runtime)
    cluster: ClusterSettings = field(default_factory=ClusterSettings)
    archive: ArchiveSettings = field(default_factory=ArchiveSettings)
    gate: GateSettings = field(default_factory=GateSettings)
    serve: ServeSettings = field(default_factory=ServeSettings)
    parts: PartSettings = field(default_factory=PartSettings)
    notify: NotifySettings = field(default_factory=NotifySettings)
    named_paths: NamedPaths = field(default=NamedPaths(), init=False, compare=False, repr=False)

    def get_recipe(self, category: str = "", overrides: Mapping[str, Any] | None = None) -> Recipe:
        """`overrides` is keyed by dotted names, such as `views.tokens`."""
        key_prefix = f"categories.{category}." if category in self.categories else ""
        category_values = self.categories.get(category, {})
        for section in category_values:
            require_setting(
                section in _RECIPE_SECTIONS,
                f"{key_prefix}{section} is not a setting. A category may set: "
                f"{', '.join(_RECIPE_SECTIONS)}.",
            )
        values = {name: value for name, value in asdict(self).items() if name in _RECIPE_SECTIONS}
        values = _merge_settings(values, category_values)
        for key, value in (overrides or {}).items():
            values = _merge_settings(values, _nest_value(key, value))
        return _validate_settings(Recipe, values, key_prefix)

    def list_named_keys(self, category: str) -> tuple[set[str] | None, set[str]]:
        """The dotted recipe keys that --config (None if absent) and --set name for `category`.

        Any other value that is not the default counts as given on the command line.
        """
        defaults = flatten_settings(asdict(Recipe()))

        def select_keys(paths: Iterable[KeyPath]) -> set[str]:
            prefix = ("categories", category)
            return {".".join(p[2:] if p[:2] == prefix else p) for p in paths} & defaults.keys()

        file_keys = select_keys(self.named_paths.file or ())
        values = flatten_settings(asdict(self.get_recipe(category)))
        changed_keys = {key for key, value in values.items() if value != defaults[key]}
        return (
            None if self.named_paths.file is None else file_keys,
            select_keys(self.named_paths.command_line) | (changed_keys - file_keys),
        )


def load_config(file: str | None = None, overrides: Sequence[str] = ()) -> Config:
    """`file` is a path, a URL, or the name of a preset such as `paper`."""
    layers = [{} if file is None else _read_yaml(_locate_config_file(file))]
    for override in overrides:
        key, separator, text = override.partition("=")
        require_setting(bool(separator), f"--set takes section.key=value, not {override!r}.")
        layers.append(_nest_value(key.strip(), _parse_value(text)))
    defaults = _read_yaml(str(PRESETS / "default.yaml"))
    config = _validate_settings(Config, reduce(_merge_settings, layers, defaults))
    for category in config.categories:
        config.get_recipe(category)
    named_paths = NamedPaths(
        None if file is None else tuple(path for path, _ in _iterate_leaves(layers[0])),
        tuple(path for layer in layers[1:] for path, _ in _iterate_leaves(layer)),
    )
    object.__setattr__(config, "named_paths", named_paths)  # not a setting, so not an argument
    return config


def flatten_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """From nested sections to dotted keys."""
    return {".".join(path): value for path, value in _iterate_leaves(values)}


def _iterate_leaves(
    values: Mapping[str, Any], prefix: KeyPath = ()
) -> Iterator[tuple[KeyPath, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _iterate_leaves(value, (*prefix, name))
        else:
            yield (*prefix, name), value


def _nest_value(dotted_key: str, value: Any) -> dict[str, Any]:
    name, separator, rest = dotted_key.partition(".")
    return {name: _nest_value(rest, value) if separator else value}


def _locate_config_file(file: str) -> str:
    preset = PRESETS / f"{file.removeprefix('configs/').removesuffix('.yaml')}.yaml"
    uri = filesystem.normalize_uri(file)
    return str(preset) if not filesystem.stat_file(uri) and preset.is_file() else uri


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Keys are strings, so a category 01 or NO keeps its name. A duplicate is an error."""
        keys = [key for key, _ in node.value if key.value != "<<"]
        for index, key in enumerate(keys):
            if key.value in [earlier.value for earlier in keys[:index]]:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} is set twice", problem_mark=key.start_mark
                )
            key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> int | float | str:
        """Decimal only. YAML 1.1 reads 0100 as 64 and 1:30 as 90; the latter stays a string."""
        for number_type in (int, float):
            with suppress(ValueError):
                return number_type(node.value)
        return str(node.value)


# YAML 1.1 reads 1e-4 and 090 as strings.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.?\d*[eE][-+]?\d+)?$"), None
)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _read_yaml(uri: str) -> dict[str, Any]:
    try:
        values = yaml.load(filesystem.read_bytes(uri), _Loader) or {}
    except FileNotFoundError:
        presets = ", ".join(sorted(path.stem for path in PRESETS.glob("*.yaml")))
        raise UsageError(
            f"There is no config file {filesystem.redact_credentials(uri)}. The presets are: "
            f"{presets}."
        ) from None
    except yaml.reader.ReaderError:
        raise UsageError(
            f"{filesystem.redact_credentials(uri)} is not UTF-8 text: save it as UTF-8."
        ) from None
    except yaml.YAMLError as error:
        raise UsageError(
            filesystem.redact_credentials(f"{uri} is not valid YAML: {error}")
        ) from None
    require_setting(
        isinstance(values, dict),
        f"{filesystem.redact_credentials(uri)} must hold sections, as configs/default.yaml does.",
    )
    return dict(values)


def _parse_value(text: str) -> Any:
    try:
        value = yaml.load(text, _Loader)
    except yaml.YAMLError:
        return text
    is_template = isinstance(value, dict) and ":" not in text and bool(value)  # such as {line}
    has_comment = " #" in f" {text}" and not text.lstrip().startswith(("'", '"', "{", "["))
    return text if is_template or has_comment else value


def _merge_settings(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        is_section = isinstance(merged.get(key), dict) and (
            value is None or isinstance(value, Mapping)
        )
        merged[key] = _merge_settings(merged[key], value or {}) if is_section else value
    return merged


def _validate_settings[Settings](
    kind: type[Settings], values: Mapping[str, Any], key_prefix: str = ""
) -> Settings:
    try:
        return from_dict(kind, values, key_prefix)
    except UsageError as error:
        raise UsageError(filesystem.redact_credentials(str(error))) from None
