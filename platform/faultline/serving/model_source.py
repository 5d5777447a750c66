"""What the inspection pipeline requires of the place that its models come from."""

from dataclasses import dataclass
from typing import Protocol

from faultline.inspection.inspector import Inspector
from faultline.serving.schemas import ModelStatus


@dataclass(frozen=True)
class ServedModel:
    category: str
    version_number: int
    inspector: Inspector
    card_json: bytes  # in memory, so that recording never reads from the model's storage


class ModelSource(Protocol):
    async def get_champion(self, category: str) -> ServedModel:
        """Raises NotFoundError for an unknown category, and ModelError if it cannot be loaded."""

    def get_statuses(self) -> dict[str, ModelStatus]:
        """By category. Never blocks."""

    def close(self) -> None: ...
