"""The recipe: every setting that shapes a model. configs/default.yaml explains each one."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from itertools import repeat
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from faultline.errors import UsageError
from faultline.models.methods import METHODS

_SCALAR_TYPES: dict[type, tuple[Any, str]] = {
    bool: (bool, "true or false"),
    int: (Integral, "an integer"),
    float: (Real, "a number"),
    str: (str | os.PathLike, "text"),
}


def require_setting(condition: bool, message: str) -> None:
    if not condition:
        raise UsageError(message)


def require_minimum(settings: object, minimum: float, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        require_setting(
            value is None or minimum <= value < float("inf"),
            f"{name} must be at least {minimum}, got {value}",
        )


def from_dict[Plain](kind: type[Plain], values: Mapping[str, Any], prefix: str = "") -> Plain:
    """Validates JSON values against nested dataclasses. An omitted field keeps its default.

    A UsageError names the field by its dotted key, which starts with `prefix`.
    """
    hints = get_type_hints(kind)
    known = [field.name for field in fields(kind) if field.init]  # type: ignore[arg-type]
    for name in values:
        if name not in known:
            matches = difflib.get_close_matches(str(name), known, 1)
            advice = f"Did you mean {matches[0]}?" if matches else f"These are: {', '.join(known)}."
            raise UsageError(f"{prefix}{name} is not a setting. {advice}")
    converted = {name: _convert_value(hints[name], values[name], prefix + name) for name in values}
    try:
        return kind(**converted)
    except UsageError as error:
        message = str(error).rstrip(".")
        raise UsageError(f"{'' if message.startswith(prefix) else prefix}{message}.") from None


def _convert_value(hint: Any, value: Any, key: str) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Any or (value is None and NoneType in arguments):
        return value
    if origin in (Union, UnionType):  # always `X | None`
        return _convert_value(arguments[0], value, key)
    if origin is Literal:
        if any(value == option and type(value) is type(option) for option in arguments):
            return value
        expected = f"one of {', '.join(map(str, arguments))}"
    elif origin is tuple:
        expected = "a list" if ... in arguments else f"a list of {len(arguments)} values"
        if isinstance(value, list | tuple):
            item_hints = arguments[:1] * len(value) if ... in arguments else arguments
            if len(item_hints) == len(value):
                return tuple(map(_convert_value, item_hints, value, repeat(key)))
    elif origin is dict or is_dataclass(hint):
        expected = "a mapping of keys to values"
        if origin is None and isinstance(value, hint):
            return value
        if isinstance(value, Mapping):
            if origin is None:
                return from_dict(hint, value, f"{key}.")
            return {k: _convert_value(arguments[1], v, f"{key}.{k}") for k, v in value.items()}
    else:
        accepted, expected = _SCALAR_TYPES[hint]
        if isinstance(value, accepted) and isinstance(value, bool) == (hint is bool):
            return hint(value)
    raise UsageError(f"{key} must be {expected}, got {value!r}.")


@dataclass(frozen=True)
class BackboneSettings:
    name: str = "vit_small_patch14_reg4_dinov2.lvd142m"
    weights: str | None = None
    sha256: str | None = None
    layers: tuple[int, ...] = (5, 7)

    def __post_init__(self) -> None:
        is_increasing = list(self.layers) == sorted(set(self.layers))
        require_setting(
            bool(self.layers) and is_increasing and self.layers[0] >= 0,
            f"layers must be increasing block indices from 0, got {list(self.layers)}",
        )


@dataclass(frozen=True)
class ViewSettings:
    tokens: int = 784
    size: int = 18
    overlap: int = 2
    keep_aspect: bool = True
    smallest_defect: float | None = None
    pooling: float = 0.5
    bits: Literal[8, 10, 12, 14, 16] | None = None
    part_window: bool = True

    def __post_init__(self) -> None:
        require_minimum(self, 16, "tokens")
        require_minimum(self, 1, "smallest_defect")
        require_setting(
            0 <= self.overlap < self.size,
            f"overlap must be in [0, size={self.size}), got {self.overlap}",
        )
        require_setting(0 <= self.pooling <= 1, f"pooling must be in [0, 1], got {self.pooling}")


@dataclass(frozen=True)
class MrftSettings:
    variant: Literal["slim", "published"] = "slim"
    members: int = 2
    width: int = 32
    heads: int = 2
    feed_forward: int = 2
    steps: int = 300
    epochs: int | None = None
    learning_rate: float = 0.004
    jitter: float = 0.5
    swaps: int = 3
    memory: int = 6144
    layer_weights: tuple[float, ...] | None = None
    weight: float = 0.35
    layout_weight: float = 0.7
    hue_weight: float = 1.0

    def __post_init__(self) -> None:
        require_minimum(self, 1, "members", "heads", "feed_forward", "steps", "epochs")
        require_minimum(self, 0, "learning_rate", "jitter", "swaps", "memory")
        require_minimum(self, 0, "weight", "layout_weight", "hue_weight")
        is_divisible = self.width > 0 and self.width % 4 == 0 and self.width % self.heads == 0
        require_setting(
            is_divisible,
            f"width must be a multiple of 4 and of heads={self.heads}, got {self.width}",
        )


@dataclass(frozen=True)
class OcformerSettings:
    classifier: Literal["mlp", "svm", "kde"] = "mlp"
    tokens: int = 196
    members: int = 3
    latent: int = 1000
    epochs: int = 15
    batch: int = 64
    learning_rate: float = 0.0001
    weight_decay: float = 0.0001
    noise_variance: float = 0.01

    def __post_init__(self) -> None:
        require_minimum(self, 1, "members", "epochs", "batch")
        require_minimum(self, 16, "tokens", "latent")
        require_minimum(self, 0, "learning_rate", "weight_decay", "noise_variance")


@dataclass(frozen=True)
class MapSettings:
    upsample: int = 8
    sigma: float = 1.5
    context: float = 0.0
    top_k: int = 450
    region_fraction: float = 0.4

    def __post_init__(self) -> None:
        require_minimum(self, 1, "upsample", "top_k")
        require_minimum(self, 0, "sigma", "context")
        require_setting(
            0 <= self.region_fraction < 1,
            f"region_fraction must be in [0, 1), got {self.region_fraction}",
        )


@dataclass(frozen=True)
class TrainingSettings:
    seed: int = 0
    max_images: int = 2000
    set_aside: float = 0.1

    def __post_init__(self) -> None:
        require_minimum(self, 0, "seed")
        require_minimum(self, 1, "max_images")
        require_setting(
            0 <= self.set_aside <= 0.25, f"set_aside must be in [0, 0.25], got {self.set_aside}"
        )


@dataclass(frozen=True)
class DecisionSettings:
    """The settings that can change without retraining."""

    reject_rate: float = 0.01
    review_rate: float = 0.05
    reject_threshold: float | None = None
    review_threshold: float | None = None
    roi: str | None = None
    roi_boxes: tuple[tuple[float, float, float, float], ...] = ()
    min_defect_area: int = 0
    escape_rate: float | None = None

    def __post_init__(self) -> None:
        require_setting(
            0 < self.reject_rate < 1,
            f"reject_rate must be between 0 and 1 (0.01 is 1%), got {self.reject_rate}",
        )
        require_setting(
            self.reject_rate <= self.review_rate < 1,
            f"review_rate must be in [reject_rate={self.reject_rate}, 1), got {self.review_rate}",
        )
        require_minimum(self, 0.001, "reject_threshold", "review_threshold")
        require_minimum(self, 0, "min_defect_area")
        require_setting(
            self.escape_rate is None or 0 < self.escape_rate < 1,
            f"escape_rate must be between 0 and 1 (0.05 is 5%), got {self.escape_rate}",
        )
        ordered = (self.review_threshold or 0) <= (self.reject_threshold or 1)
        require_setting(
            ordered,
            f"review_threshold must be at most reject_threshold={self.reject_threshold or 1}, "
            f"got {self.review_threshold}",
        )
        for left, top, right, bottom in self.roi_boxes:
            inside = 0 <= left < right <= 1 and 0 <= top < bottom <= 1
            require_setting(
                inside,
                "roi_boxes must each be [left, top, right, bottom] as fractions of the frame, "
                f"got {[left, top, right, bottom]}",
            )


@dataclass(frozen=True)
class Recipe:
    method: Literal["mrft", "ocformer"] = "mrft"
    backbone: BackboneSettings = BackboneSettings()
    views: ViewSettings = ViewSettings()
    mrft: MrftSettings = MrftSettings()
    ocformer: OcformerSettings = OcformerSettings()
    maps: MapSettings = MapSettings()
    training: TrainingSettings = TrainingSettings()
    decision: DecisionSettings = DecisionSettings()

    def __post_init__(self) -> None:
        require_setting(self.method in METHODS, f"method must be {' or '.join(map(repr, METHODS))}")
        weights = self.mrft.layer_weights
        require_setting(
            not weights or len(weights) == len(self.backbone.layers),
            "mrft.layer_weights needs one weight for each of backbone.layers",
        )
        local = self.decision.roi or self.decision.roi_boxes or self.decision.min_defect_area
        require_setting(
            METHODS[self.method].scores_patches or not local,
            f"method {self.method!r} judges the whole image: it takes no roi or min_defect_area",
        )

    @property
    def max_training_images(self) -> int:
        """A low reject rate needs more images than the usual cap."""
        return max(self.training.max_images, int(1.5 / self.decision.reject_rate))
