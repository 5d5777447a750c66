"""A category's training plan and its fingerprint. Making one writes nothing."""

from dataclasses import asdict, dataclass

from faultline import filesystem
from faultline.errors import UsageError
from faultline.hashing import compute_sha256, hash_values
from faultline.models.encoder import EncoderSpec
from faultline.recipe import DecisionSettings, Recipe
from faultline.workflows.training.selection import ImageSelection

_REVISION = 3  # part of the fingerprint: increase it when training changes


@dataclass(frozen=True)
class TrainingPlan(ImageSelection):
    category: str
    recipe: Recipe
    encoding: EncoderSpec
    fingerprint: str  # of all that determines the model

    @property
    def evaluation_key(self) -> str:
        """A hash of all that determines the report of a given model."""
        images = (*self.test_images, *self.held_out)
        return hash_values([(image.uri, *image.label_key) for image in images])


def make_plan(category: str, recipe: Recipe, selection: ImageSelection) -> TrainingPlan:
    encoding = EncoderSpec.from_recipe(recipe, [i.metadata for i in selection.train_images])
    network_key = hash_values(
        _REVISION,
        encoding.key,
        asdict(recipe) | {"backbone": None, "decision": None},
        [(image.digest, image.sample.is_marked_good) for image in selection.train_images],
        *(image.label_key for image in selection.defects),
    )
    return TrainingPlan(
        **vars(selection),
        category=category,
        recipe=recipe,
        encoding=encoding,
        fingerprint=compute_fingerprint(network_key, recipe.decision),
    )


def get_network_key(fingerprint: str) -> str:
    """The part that two models share if they differ only in their decision settings."""
    return fingerprint.partition("-")[0]


def compute_fingerprint(network_key: str, decision: DecisionSettings) -> str:
    """`decision.roi` contributes its file's content, not its path."""
    try:
        roi = decision.roi and compute_sha256(
            filesystem.read_bytes(filesystem.normalize_uri(decision.roi))
        )
    except FileNotFoundError:
        raise UsageError(f"decision.roi: {decision.roi} does not exist.") from None
    return f"{network_key}-{hash_values(asdict(decision) | {'roi': roi})[:10]}"
