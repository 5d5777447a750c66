"""Trains an MRFT to reconstruct a good tile's target from tokens with jitter and swapped blocks."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from faultline.models.checkpoint import Checkpoint
from faultline.models.mrft.network import PublishedHead
from faultline.models.mrft.slim_head import SlimHead
from faultline.models.training_data import TrainingData
from faultline.recipe import MrftSettings

_MAX_EPOCHS = 6  # more epochs overfit a small training set
_WARM_UP_FRACTION = 0.15
_MAX_BLOCK_FRACTION = 0.4  # of the grid's side


def train_member[Key](
    head: SlimHead | PublishedHead,
    member_index: int,
    keys: list[Key],
    read_tile: Callable[[Key], Tensor],
    read_target: Callable[[Key], Tensor],
    training_data: TrainingData,
) -> list[float]:
    """Takes one tile at each step, and returns the loss at each step."""
    settings, member = training_data.recipe.mrft, head.members[member_index]
    is_slim = settings.variant == "slim"
    step_count = (
        settings.epochs * len(keys)
        if settings.epochs
        else min(settings.steps, _MAX_EPOCHS * len(keys))
    )
    parameters = [parameter for parameter in member.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(
        parameters, settings.learning_rate, weight_decay=0.01 * is_slim, fused=True
    )
    directory = training_data.checkpoint
    checkpoint = Checkpoint(
        directory and f"{directory}/{member_index}.safetensors", member, optimiser
    )
    losses = checkpoint.restore_state()
    seed, runtime = (training_data.recipe.training.seed, member_index), training_data.runtime
    uses_bf16 = not is_slim and runtime.uses_bf16()
    for step in range(len(losses), step_count):
        # Seeding by step makes a resumed fit identical to an uninterrupted one.
        rng = np.random.default_rng((*seed, 0, step))
        order = np.random.default_rng((*seed, 1, step // len(keys))).permutation(len(keys))
        key = keys[order[step % len(keys)]]
        source_tiles = [read_tile(keys[i]) for i in rng.integers(len(keys), size=settings.swaps)]
        factor = _compute_one_cycle_factor((step + 0.5) / step_count) if is_slim else 1
        optimiser.param_groups[0]["lr"] = settings.learning_rate * factor
        with torch.autocast(runtime.device, torch.bfloat16, enabled=uses_bf16):
            corrupted = _corrupt_tokens(read_tile(key), source_tiles, settings, rng)
            loss = head.compute_error(member, corrupted[None], read_target(key)[None]).mean()
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimiser.step()
        losses.append(loss.item())
        checkpoint.save_if_due(losses, force=step == step_count - 1)
    return losses


def _compute_one_cycle_factor(progress: float) -> float:
    if progress < _WARM_UP_FRACTION:
        return progress / _WARM_UP_FRACTION
    return math.cos((progress - _WARM_UP_FRACTION) / (1 - _WARM_UP_FRACTION) * math.pi / 2) ** 2


def _corrupt_tokens(
    tokens: Tensor, source_tiles: list[Tensor], settings: MrftSettings, rng: np.random.Generator
) -> Tensor:
    """Blends in a random block of each source tile, then adds jitter: z′ = z + ε."""
    corrupted, grid = tokens.clone(), np.array(tokens.shape[:2])
    max_block = np.maximum(2, grid * _MAX_BLOCK_FRACTION).astype(int)
    for source_tile in source_tiles:
        rows, columns = block_shape = rng.integers(1, max_block + 1)
        (y, x), (source_y, source_x) = rng.integers(grid - block_shape + 1, size=(2, 2))
        block = source_tile[source_y : source_y + rows, source_x : source_x + columns]
        corrupted[y : y + rows, x : x + columns].lerp_(block, rng.uniform(0.5, 1))
    generator = torch.Generator(tokens.device).manual_seed(int(rng.integers(2**62)))
    noise = torch.randn(tokens.shape, generator=generator, device=tokens.device)
    return corrupted + settings.jitter * noise
