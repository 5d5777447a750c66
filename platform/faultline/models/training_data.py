"""The input and the output of a method's training."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from faultline.models.encoder import EncoderSpec
from faultline.models.runtime import Array, Runtime
from faultline.recipe import Recipe

if TYPE_CHECKING:
    from torch import Tensor

MIN_SCREENING_IMAGES = 10  # fewer do not show which errors are usual
_SINGLE_MEMBER_FOLDS = 5


class Screening(NamedTuple):
    """The indices of "good" images with high held-out scores."""

    outliers: Set[int] = frozenset()  # almost certainly defective, and set aside
    suspects: Set[int] = frozenset()  # the outliers, and the images that may be defective


@dataclass(frozen=True)
class TrainingData:
    recipe: Recipe
    encoding: EncoderSpec
    runtime: Runtime
    read_features: Callable[[int], Array]  # by image index
    group_ids: list[int]  # each image's group of near duplicates, which is held out as a whole
    original_image_count: int  # without augmented copies and images marked good
    marked_good: Set[int] = frozenset()
    screen_images: Callable[[Mapping[int, Array]], Screening] = lambda _: Screening()  # from errors
    checkpoint: str | None = None  # the URI of a directory for checkpoints

    def read_tensor(self, image: int) -> "Tensor":
        """Returns (tiles, rows, columns, channels) in float32 on the training device."""
        import torch

        return torch.tensor(self.read_features(image), device=self.runtime.device).float()

    def split_folds(self, member_count: int) -> list[tuple[list[int], list[int]]]:
        """Returns the training and the held-out image indices of each member of an ensemble."""
        fold_count = member_count if member_count > 1 else _SINGLE_MEMBER_FOLDS
        fold_count = min(fold_count, len(set(self.group_ids)))
        image_folds = list(enumerate(group % fold_count for group in self.group_ids))
        return [
            (
                [image for image, image_fold in image_folds if image_fold != fold],
                [image for image, image_fold in image_folds if image_fold == fold],
            )
            for fold in range(min(member_count, fold_count))
        ]


@dataclass(frozen=True)
class DefectExample:
    read_features: Callable[[], Array]
    errors: Array  # the method's, (tiles, rows, columns)
    coverage: Array | None  # the fraction of each token that the mask covers
    type_index: int | None
    stitch_errors: Callable[[Array], Array]  # from the tiles to the frame's grid


@dataclass(frozen=True)
class TrainingResult:
    weights: dict[str, Array]
    errors: dict[int, Array]  # held-out (tiles, rows, columns), by image index
    set_aside: Set[int] = frozenset()
    loss: list[float] = field(default_factory=list)  # at each step
