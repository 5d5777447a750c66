"""The table of methods: what each can do, and how to train and load its head.

Importing this module does not import torch. A new method is a package, an entry in `METHODS` and
a name in `Recipe.method`.
"""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

    from faultline.models.encoder import EncoderSpec
    from faultline.models.runtime import Array
    from faultline.models.training_data import TrainingData, TrainingResult
    from faultline.recipe import Recipe


@dataclass(frozen=True)
class Method:
    # Defines `train_head(training_data)` and `build_head(recipe, encoding, member_count)`.
    training_module: str
    # The head scores each patch, so a region of interest and a minimum defect area apply.
    # Otherwise it scores the whole image, and Grad-CAM makes the anomaly map.
    scores_patches: bool
    # For a head that reads the class token: the backbone's patch count. None for patch features.
    get_class_token_patch_count: Callable[["Recipe"], int] | None
    # Whether the head loses too much precision in bf16.
    requires_float32: Callable[["Recipe"], bool]
    # The radius, as a fraction of the frame, of the synthetic defects that it must detect.
    large_defect_extent: float

    def train_head(self, training_data: "TrainingData") -> "TrainingResult":
        """Deterministic for one seed and thread count. It restores torch's global state."""
        import torch

        module = importlib.import_module(self.training_module)
        threads = torch.get_num_threads()
        torch.set_num_threads(training_data.runtime.threads or threads)
        try:
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                torch.manual_seed(training_data.recipe.training.seed)
                return module.train_head(training_data)
        finally:
            torch.set_num_threads(threads)

    def load_head(
        self, recipe: "Recipe", encoding: "EncoderSpec", weights: Mapping[str, "Array"]
    ) -> "nn.Module":
        """The trained head: from a batch of tiles' features to an error for each token."""
        import torch

        module = importlib.import_module(self.training_module)
        member_count = len({name.split(".")[1] for name in weights if name.startswith("members.")})
        with torch.random.fork_rng(devices=[]):
            head = module.build_head(recipe, encoding, member_count)
        state = {name: torch.tensor(value) for name, value in weights.items()}
        # Training sets a memory bank's size. A buffer that an earlier format lacks keeps its value.
        for name, buffer in head.named_buffers():
            buffer.resize_(state.setdefault(name, buffer).shape)
        head.load_state_dict(state)
        return head.eval().requires_grad_(False)

    def load_scorer(
        self, training_data: "TrainingData", weights: Mapping[str, "Array"]
    ) -> Callable[["Array"], "Array"]:
        """Returns the trained head as a function of one image's features, without compiling it."""
        import torch

        device = training_data.runtime.device
        head = self.load_head(training_data.recipe, training_data.encoding, weights).to(device)

        def score_tokens(features: "Array") -> "Array":
            tiles = torch.tensor(features, device=device).float().split(1)
            return torch.cat([head(tile) for tile in tiles]).cpu().numpy()

        return score_tokens


METHODS = {
    "mrft": Method(
        training_module="faultline.models.mrft.training",
        scores_patches=True,
        get_class_token_patch_count=None,
        requires_float32=lambda recipe: recipe.mrft.variant == "slim",
        large_defect_extent=0.2,
    ),
    "ocformer": Method(
        training_module="faultline.models.ocformer.training",
        scores_patches=False,
        get_class_token_patch_count=lambda recipe: recipe.ocformer.tokens,
        requires_float32=lambda recipe: True,
        large_defect_extent=1.5,  # it detects a wrong object, not a local defect
    ),
}
