"""What differs between two models: their settings and their training images."""

from dataclasses import asdict, dataclass
from typing import Any

from faultline.config import flatten_settings
from faultline.inspection.card import ModelCard
from faultline.recipe import Recipe


@dataclass(frozen=True)
class Changes:
    settings: dict[str, tuple[Any, Any]]  # the old and the new value, by dotted name
    images_added: int
    images_removed: int
    defects_added: int
    defects_removed: int


def diff_cards(old: ModelCard, new: ModelCard) -> Changes:
    return Changes(
        diff_settings(old.recipe, new.recipe),
        len(set(new.trained_on) - set(old.trained_on)),
        len(set(old.trained_on) - set(new.trained_on)),
        len(set(new.trained_on_defects) - set(old.trained_on_defects)),
        len(set(old.trained_on_defects) - set(new.trained_on_defects)),
    )


def diff_settings(old: Recipe, new: Recipe) -> dict[str, tuple[Any, Any]]:
    old_values = flatten_settings(asdict(old))
    return {
        name: (old_values.get(name), value)
        for name, value in flatten_settings(asdict(new)).items()
        if value != old_values.get(name)
    }
