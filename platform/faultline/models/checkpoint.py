"""Checkpoints of a training loop, from which a killed fit resumes."""

import time

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import nn

from faultline import filesystem

SAVE_INTERVAL_SECONDS = 30.0


class Checkpoint:
    def __init__(self, uri: str | None, model: nn.Module, optimiser: torch.optim.Optimizer) -> None:
        self._uri, self._model, self._optimiser = uri, model, optimiser
        self._saved_at = time.monotonic()

    def restore_state(self) -> list[float]:
        """Restores the model and optimiser, and returns the loss at each step already taken."""
        if self._uri is None:
            return []
        try:
            saved = safetensors.torch.load(filesystem.read_bytes(self._uri))
        except (FileNotFoundError, SafetensorError):
            return []
        self._model.load_state_dict(
            {name: saved[f"model/{name}"] for name in self._model.state_dict()}
        )
        state = self._optimiser.state_dict()
        for key, value in saved.items():
            if key.startswith("optimiser/"):
                _, index, name = key.split("/")
                state["state"].setdefault(int(index), {})[name] = value
        self._optimiser.load_state_dict(state)
        return saved["loss"].tolist()

    def save_if_due(self, loss: list[float], force: bool = False) -> None:
        if self._uri is None or not (
            force or time.monotonic() - self._saved_at >= SAVE_INTERVAL_SECONDS
        ):
            return
        tensors = {f"model/{name}": value for name, value in self._model.state_dict().items()}
        for index, state in self._optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser/{index}/{name}": value for name, value in state.items()}
        tensors["loss"] = torch.tensor(loss)
        filesystem.write_bytes(
            self._uri, safetensors.torch.save({k: v.cpu().contiguous() for k, v in tensors.items()})
        )
        self._saved_at = time.monotonic()
