"""Decision settings chosen in the console. They are stored beside a model and inherited."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from faultline import filesystem
from faultline.recipe import DecisionSettings


@dataclass(frozen=True)
class Tuning:
    tuned: dict[str, Any] = field(default_factory=dict)
    configured: dict[str, Any] = field(default_factory=dict)  # the config's values at training

    @classmethod
    def read_from(cls, model_directory: str) -> "Tuning":
        return cls(**filesystem.read_json(f"{model_directory}/tuning.json", {}))

    def write_to(self, model_directory: str) -> None:
        filesystem.write_json(f"{model_directory}/tuning.json", asdict(self))

    def drop_overridden(self, config: DecisionSettings) -> "Tuning":
        """Drops each tuned value whose `config` value has changed since training."""
        current = json.loads(json.dumps(asdict(config)))
        kept = {
            name: value
            for name, value in self.tuned.items()
            if self.configured.get(name, current[name]) == current[name]
        }
        return Tuning(kept, current)
