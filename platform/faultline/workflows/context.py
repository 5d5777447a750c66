"""What every workflow needs: the config, the home, the registry and progress output."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import batched
from typing import TYPE_CHECKING, Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from faultline.config import Config
from faultline.errors import FaultlineError, describe_error
from faultline.inspection.inspector import Inspector, load
from faultline.inspection.serialization import read_card
from faultline.models.runtime import Runtime
from faultline.storage.home import Home

if TYPE_CHECKING:
    from faultline.cluster.ray_data import Worker
    from faultline.registry.versions import Registry, Version

_IN_PROCESS_BATCH_SIZE = 32
_PROGRESS_LOG_INTERVAL_SECONDS = 10.0


@dataclass
class Context(ExitStack):
    """Exiting it stops the cluster, if one was started."""

    config: Config
    home: Home = field(default_factory=Home.from_environment)

    def __post_init__(self) -> None:
        super().__init__()

    @cached_property
    def registry(self) -> "Registry":
        from faultline.registry.versions import Registry

        return Registry(self.home)

    @property
    def requires_cluster(self) -> bool:
        """Whether even a small job runs on Ray: it is connected, named, or has configured pools."""
        ray, settings = sys.modules.get("ray"), self.config.cluster
        return bool(
            (ray and ray.is_initialized())
            or os.environ.get("RAY_ADDRESS")
            or settings.actors
            or settings.trainers
            or (settings.gpus_per_actor, settings.gpus_per_trainer) != (None, None)
        )

    def load_inspector(self, version: "Version") -> Inspector:
        return open_model(
            self.registry.fetch_model_directory(version), self.config, self.config.runtime
        )

    def ensure_cluster(self, *shared_uris: str) -> None:
        """Ray is imported and started only by work that needs it."""
        from faultline.cluster.connection import connect_cluster

        self.enter_context(connect_cluster(self.config.cluster, self.home.uri, *shared_uris))

    def map_shards[Item, Result](
        self,
        make_worker: "Callable[[Runtime], Worker[Item, Result]]",
        items: Sequence[Item],
        shared_uris: Sequence[str],
        *,
        in_process: bool = False,
    ) -> Iterator[list[Result]]:
        """Processes `items` on the cluster, or with `in_process` in this process."""
        if in_process or not items:
            worker = make_worker(self.config.runtime)
            return (worker(list(batch)) for batch in batched(items, _IN_PROCESS_BATCH_SIZE))
        self.ensure_cluster(*shared_uris)
        from faultline.cluster.connection import size_worker_pool, wait_for_resources
        from faultline.cluster.ray_data import map_shards

        settings = self.config.cluster
        first_actor = size_worker_pool(1, settings.cpus_per_actor, settings.gpus_per_actor, 1)
        wait_for_resources(first_actor, settings.start_timeout_seconds)
        return map_shards(make_worker, items, settings, self.config.runtime)

    def run_jobs[Job, Result](
        self,
        run_job: Callable[[Job, Runtime], Result],
        jobs: Mapping[str, Job],
        shared_uris: Sequence[str],
        *,
        in_process: bool = False,
    ) -> Iterator[tuple[str, Result | FaultlineError]]:
        """Runs named jobs on Ray Train, or with `in_process` in this process."""
        if jobs and not in_process:
            self.ensure_cluster(*shared_uris)
            from faultline.cluster.ray_train import run_training_jobs

            yield from run_training_jobs(run_job, jobs, self.config.cluster, self.config.runtime)
            return
        # A model depends on the thread count, and must not depend on where it was trained.
        runtime = replace(self.config.runtime, threads=self.config.cluster.cpus_per_trainer)
        for name, job in jobs.items():
            result: Result | FaultlineError
            try:
                result = run_job(job, runtime)
            except Exception as error:
                result = FaultlineError(describe_error(error))
            yield name, result


def open_model(directory: str, config: Config, runtime: Runtime) -> Inspector:
    """The config's backbone.weights applies only to models of the config's backbone.name."""
    weights = config.backbone.weights
    if weights and read_card(directory).encoding.backbone.name != config.backbone.name:
        weights = None
    return load(directory, weights=weights, runtime=runtime)


class ProgressCallback(Protocol):
    def __call__(self, count: int, total: int | None = None) -> None:
        """Adds `count` completed items. `total` replaces the total, for work still being listed."""


@contextmanager
def show_progress(title: str, total: int) -> Iterator[ProgressCallback]:
    """On stderr: a bar on a terminal, else log lines. Nothing is shown while the total is 0."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description:<12}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    progress = Progress(*columns, console=console, redirect_stdout=False)
    task_id, next_log_time = progress.add_task(title, total=total), 0.0
    (task,) = progress.tasks

    def advance_progress(count: int, total: int | None = None) -> None:
        nonlocal next_log_time
        progress.update(task_id, advance=count, total=total)
        if task.total and console.is_interactive:
            progress.start()
        elif task.total and (time.monotonic() >= next_log_time or (count and task.finished)):
            line = f"{title}: {task.completed:,.0f} of {task.total:,.0f} ({task.elapsed:.0f} s)"
            print(line, file=sys.stderr, flush=True)
            next_log_time = time.monotonic() + _PROGRESS_LOG_INTERVAL_SECONDS

    try:
        advance_progress(0)
        yield advance_progress
    finally:
        if progress.live.is_started:
            progress.stop()
