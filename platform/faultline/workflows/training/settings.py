"""Resolves a category's recipe from the config, earlier runs' settings and the console's tuning."""

import difflib
import json
import logging
import unicodedata
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from faultline import filesystem
from faultline.config import Config, flatten_settings
from faultline.datasets.validation import Finding, make_findings
from faultline.errors import UsageError
from faultline.hashing import compute_sha256
from faultline.inspection.serialization import read_card
from faultline.recipe import Recipe
from faultline.registry.changes import diff_settings
from faultline.storage.home import Home
from faultline.storage.settings_history import ChosenSettings, read_settings_history
from faultline.storage.tuning import Tuning
from faultline.workflows.training.registry_state import RegistryState

log = logging.getLogger(__name__)

_ROI_KEY = "decision.roi"
_WEIGHTS_KEYS = ("backbone.weights", "backbone.sha256")
# A model of format 1 has no settings history. Its values that differ from these were chosen.
_FORMAT_1_DEFAULTS = {
    "method": "mrft",
    "backbone": {"name": "vit_small_patch14_reg4_dinov2.lvd142m", "layers": [5, 8]},
    "views": {"tokens": 784, "size": 18, "overlap": 4, "keep_aspect": True, "pooling": 0.75},
    "mrft": {"variant": "slim", "members": 2, "width": 128, "heads": 2, "feed_forward": 2}
    | {"steps": 300, "learning_rate": 0.004, "jitter": 0.7, "swaps": 3, "memory": 4096},
    "maps": {"upsample": 8, "sigma": 2.5, "context": 0.3, "top_k": 200},
    "training": {"seed": 0, "max_images": 2000, "set_aside": 0.05},
}
# What reading format 1 gives the settings that it lacks. Tuning saves these in a newer format.
_FORMAT_1_MARKERS = {"views.part_window": False, "maps.region_fraction": 0.0}


@dataclass(frozen=True)
class CategorySettings:
    recipe: Recipe  # its decision.roi is a file in the home
    chosen: ChosenSettings
    tuning: Tuning
    findings: tuple[Finding, ...]


def resolve_settings(
    config: Config, home: Home, category: str, state: RegistryState
) -> CategorySettings:
    """A setting from an earlier run applies until it is named again, or `--config` replaces it."""
    configured = _to_json_values(config.get_recipe(category))
    earlier, findings = _find_earlier_settings(home, category, state)
    file_keys, command_line_keys = config.list_named_keys(category)
    named_keys = (file_keys or set()) | command_line_keys
    inherited_keys = configured.keys() - named_keys
    if "backbone.name" in named_keys and configured["backbone.name"] != earlier.values.get(
        "backbone.name", Recipe().backbone.name
    ):
        inherited_keys -= set(_WEIGHTS_KEYS)
    inherited = ChosenSettings(
        _select_keys(earlier.from_file, inherited_keys if file_keys is None else ()),
        _select_keys(earlier.from_command_line, inherited_keys),
    )
    descriptions = [_describe_setting(key, value) for key, value in inherited.values.items()]
    findings += make_findings("kept settings", "Settings kept from earlier runs:", descriptions)

    try:
        values = configured | inherited.values
        values[_ROI_KEY] = _store_mask(home, category, values[_ROI_KEY])
        if weights := values["backbone.weights"]:
            values["backbone.weights"] = filesystem.normalize_uri(weights)
        tuning = _relocate_tuning(home, category, state.tuning)
        tuning = tuning.drop_overridden(config.get_recipe(category, values).decision)
        tuned = flatten_settings({"decision": tuning.tuned})
        recipe = config.get_recipe(category, values | tuned)
        roi = _store_mask(home, category, recipe.decision.roi)
    except UsageError as error:
        if not descriptions:
            raise
        raise UsageError(
            f"{error} Settings kept from earlier runs: {', '.join(descriptions)}. Change one with "
            "--set, or reset all with --config default."
        ) from None
    recipe = replace(recipe, decision=replace(recipe.decision, roi=roi))

    if tuning.tuned:
        findings.append(Finding("tuned", f"Kept from the console: {', '.join(tuning.tuned)}."))
    if state.champion_card:
        findings += _report_changes(home, state.champion_card.recipe, recipe)
    if weights and filesystem.redact_credentials(weights) != weights:
        values.pop("backbone.weights")  # credentials are never stored
    chosen = ChosenSettings(
        _select_keys(values, inherited.from_file if file_keys is None else file_keys),
        _select_keys(values, inherited.from_command_line.keys() | command_line_keys),
    )
    return CategorySettings(recipe, chosen, tuning, tuple(findings))


def check_category_names(config: Config, known_names: Collection[str]) -> None:
    """Refuses a misspelt name in `categories`. One config file may serve several data sets."""
    candidates = {_fold_name(name): name for name in known_names if name not in config.categories}
    for name in (name for name in config.categories if name not in known_names):
        message = f"categories.{name}: there is no category {name!r}."
        if similar := difflib.get_close_matches(_fold_name(name), candidates, 1, 0.8):
            raise UsageError(f"{message} Did you mean {candidates[similar[0]]!r}?")
        if any(path[:2] == ("categories", name) for path in config.named_paths.command_line):
            raise UsageError(f"{message} The categories are: {', '.join(sorted(known_names))}.")
        log.warning("%s Its settings are not used in this run.", message)


def _find_earlier_settings(
    home: Home, category: str, state: RegistryState
) -> tuple[ChosenSettings, list[Finding]]:
    """The latest run's settings or, if its version was refused or rolled back, the champion's."""
    history = read_settings_history(home, category)
    if not history:
        return _infer_settings(state.latest_model_directory), []
    fingerprint, latest = next(reversed(history.items()))
    version = state.find_version(fingerprint)
    if not version or not state.is_withdrawn(version):
        return latest, []
    earlier = history.get(state.champion.fingerprint) if state.champion else None
    earlier = earlier or _infer_settings(state.champion_directory)
    dropped = [
        _describe_setting(key, value)
        for key, value in latest.values.items()
        if earlier.values.get(key) != value
    ]
    message = f"Not inherited from version {version.number}, which was refused or rolled back:"
    return earlier, make_findings("dropped settings", message, dropped)


def _infer_settings(model_directory: str | None) -> ChosenSettings:
    """The settings of a model that is not in the history: those that are not defaults."""
    if not model_directory:
        return ChosenSettings()
    values, defaults = _to_json_values(read_card(model_directory).recipe), _to_json_values(Recipe())
    if _FORMAT_1_MARKERS.items() <= values.items():
        defaults |= flatten_settings(_FORMAT_1_DEFAULTS) | _FORMAT_1_MARKERS
    tuning = Tuning.read_from(model_directory)
    values |= flatten_settings({"decision": _select_keys(tuning.configured, tuning.tuned)})
    return ChosenSettings(
        {
            key: value
            for key, value in values.items()
            if value != defaults.get(key, value) and "***" not in str(value)  # a redacted URL
        }
    )


def _store_mask(home: Home, category: str, uri: str | None) -> str | None:
    """Copies a region of interest into the home, where every node and later runs can read it."""
    if not uri:
        return None
    try:
        data = filesystem.read_bytes(home.resolve_moved_uri(filesystem.normalize_uri(uri)))
    except FileNotFoundError:
        raise UsageError(
            f"decision.roi: {filesystem.redact_credentials(uri)} does not exist."
        ) from None
    copy_uri = f"{home.get_category_directory('masks', category)}/{compute_sha256(data)[:16]}.png"
    if not filesystem.stat_file(copy_uri):
        filesystem.write_bytes(copy_uri, data)
    return copy_uri


def _relocate_tuning(home: Home, category: str, tuning: Tuning) -> Tuning:
    """Makes the mask that was configured at training comparable with today's copy."""
    with suppress(UsageError):
        if roi := _store_mask(home, category, tuning.configured.get("roi")):
            return replace(tuning, configured=tuning.configured | {"roi": roi})
    return tuning


def _report_changes(home: Home, previous: Recipe, recipe: Recipe) -> list[Finding]:
    if roi := previous.decision.roi:
        decision = replace(previous.decision, roi=home.resolve_moved_uri(roi))
        previous = replace(previous, decision=decision)
    changes = [
        filesystem.redact_credentials(f"{_describe_setting(key, new)}, was {json.dumps(old)}")
        for key, (old, new) in diff_settings(previous, recipe).items()
    ]
    return make_findings("changed settings", "Settings that differ from the champion's:", changes)


def _to_json_values(recipe: Recipe) -> dict[str, Any]:
    return flatten_settings(json.loads(json.dumps(asdict(recipe))))


def _select_keys(values: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in keys}


def _describe_setting(key: str, value: object) -> str:
    return f"{key}={json.dumps(value, ensure_ascii=False)}"


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip()
