"""Counts attempts at each unit of work, to limit retries of one that crashes its worker."""

from collections import Counter
from typing import Any

import ray

from faultline.cluster.connection import get_driver_affinity


class AttemptTracker:
    def __init__(self) -> None:
        self._attempt_counts: Counter[object] = Counter()
        self._results: list[Any] = []

    def start_attempt(self, key: object) -> int:
        """Returns the attempt's number, from 1."""
        self._attempt_counts[key] += 1
        return self._attempt_counts[key]

    def reset_attempts(self, key: object) -> None:
        del self._attempt_counts[key]

    def list_started(self) -> list[object]:
        return list(self._attempt_counts)

    def record_result(self, result: Any) -> None:
        self._results.append(result)

    def drain_results(self) -> list[Any]:
        results, self._results = self._results, []
        return results


def create_attempt_tracker(
    name: str | None = None, actor_class: type[AttemptTracker] = AttemptTracker
) -> Any:
    """Starts the actor on the driver's node, so that it survives the loss of any other node."""
    return (
        ray.remote(actor_class)
        .options(name=name, num_cpus=0, scheduling_strategy=get_driver_affinity())
        .remote()
    )
