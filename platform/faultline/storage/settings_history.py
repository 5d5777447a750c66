"""The recipe settings that were given to `train`, for each of a category's recent models."""

from dataclasses import asdict, dataclass, field
from typing import Any

from faultline import filesystem
from faultline.errors import FaultlineError
from faultline.storage.home import Home

FORMAT = 1
_MAX_ENTRIES = 100


@dataclass(frozen=True)
class ChosenSettings:
    """JSON values by dotted key, such as `views.tokens`."""

    from_file: dict[str, Any] = field(default_factory=dict)  # --config
    from_command_line: dict[str, Any] = field(default_factory=dict)  # --set

    @property
    def values(self) -> dict[str, Any]:
        return self.from_file | self.from_command_line


def read_settings_history(home: Home, category: str) -> dict[str, ChosenSettings]:
    """By model fingerprint, with the latest run's last."""
    uri = _get_history_uri(home, category)
    try:
        stored = filesystem.read_json(uri, {"format": FORMAT, "models": {}})
        if stored["format"] > FORMAT:
            raise FaultlineError(
                f"{uri} has format {stored['format']}, and this Faultline reads up to {FORMAT}: "
                "upgrade it."
            )
        return {key: ChosenSettings(**entry) for key, entry in stored["models"].items()}
    except (ValueError, KeyError, TypeError) as error:
        raise FaultlineError(
            f"{uri} is corrupt. Restore it, or delete it to use the champion's settings."
        ) from error


def record_settings(home: Home, category: str, fingerprint: str, chosen: ChosenSettings) -> None:
    history = read_settings_history(home, category)
    history.pop(fingerprint, None)
    entries = [*history.items(), (fingerprint, chosen)][-_MAX_ENTRIES:]
    filesystem.write_json(
        _get_history_uri(home, category),
        {"format": FORMAT, "models": {key: asdict(entry) for key, entry in entries}},
    )


def _get_history_uri(home: Home, category: str) -> str:
    return f"{home.get_category_directory('settings', category)}/history.json"
