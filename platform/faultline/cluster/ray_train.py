"""Ray Train: one group of workers, each taking the next category until none is left.

A Train run costs as much to start as a category takes to fit, so all categories share one.
"""

import logging
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from threading import Thread
from typing import Any

import ray
import ray.train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from faultline.cluster.attempt_tracker import create_attempt_tracker
from faultline.cluster.connection import WorkerPoolSpec, size_worker_pool, wait_for_resources
from faultline.config import ClusterSettings
from faultline.errors import FaultlineError, describe_error
from faultline.models.runtime import Runtime

_MAX_JOB_ATTEMPTS = 3
_POLL_INTERVAL_SECONDS = 0.1


def run_training_jobs[Job, Result](
    run_job: Callable[[Job, Runtime], Result],
    jobs: Mapping[str, Job],
    settings: ClusterSettings,
    runtime: Runtime,
) -> Iterator[tuple[str, Result | FaultlineError]]:
    """Yields each job's name and result as it ends. A failure or crash affects no other job."""
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    pending = {name: ray.put(job) for name, job in jobs.items()}
    crash_counts: Counter[str] = Counter()
    while pending:
        # One crash ends the whole worker group, so a job's last attempt runs in isolation.
        isolated = [name for name in pending if crash_counts[name] == _MAX_JOB_ATTEMPTS - 1]
        group = {name: pending[name] for name in isolated[:1] or pending}
        pool = size_worker_pool(
            settings.trainers, settings.cpus_per_trainer, settings.gpus_per_trainer, len(group)
        )
        try:
            # A group is scheduled as a whole, and other applications may hold resources.
            pool = wait_for_resources(
                pool, settings.start_timeout_seconds, None if settings.trainers else 1
            )
        except FaultlineError as timeout_error:
            for name in pending:
                yield name, timeout_error
            return
        attempt_tracker = create_attempt_tracker()
        run = _start_trainer(_build_trainer(run_job, group, attempt_tracker, pool, runtime))
        has_ended = False
        while pending and not has_ended:
            has_ended = run.done()
            for name, result in ray.get(attempt_tracker.drain_results.remote()):
                del pending[name]
                yield name, result
            time.sleep(_POLL_INTERVAL_SECONDS)
        error = run.exception()
        started = ray.get(attempt_tracker.list_started.remote())
        unfinished = [name for name in group if name in pending]
        for name in [name for name in unfinished if name in started] or unfinished:
            crash_counts[name] += 1
            if crash_counts[name] == _MAX_JOB_ATTEMPTS:
                del pending[name]
                reason = str(error).strip().splitlines()[-1]
                message = f"its worker crashed {_MAX_JOB_ATTEMPTS} times, possibly out of memory"
                yield name, FaultlineError(f"{message}: {reason}")


def _build_trainer(
    run_job: Callable[[Any, Runtime], Any],
    jobs: dict[str, Any],
    attempt_tracker: Any,
    pool: WorkerPoolSpec,
    runtime: Runtime,
) -> DataParallelTrainer:
    runtime = pool.configure_runtime(runtime)

    def run_worker_loop() -> None:
        for name, job in jobs.items():
            if ray.get(attempt_tracker.start_attempt.remote(name)) > 1:
                continue  # claimed by another worker
            try:
                result = run_job(ray.get(job), runtime)
            except Exception as error:
                logging.getLogger(__name__).exception("%s failed", name)
                result = FaultlineError(describe_error(error))
            ray.get(attempt_tracker.record_result.remote((name, result)))

    # Workers share no gradients, so TorchTrainer's process group and its ports are unnecessary.
    return DataParallelTrainer(
        run_worker_loop,
        scaling_config=ray.train.ScalingConfig(
            num_workers=pool.size, use_gpu=pool.gpus > 0, resources_per_worker=pool.resources
        ),
        run_config=ray.train.RunConfig(
            name=f"faultline-{uuid.uuid4().hex[:12]}",  # a reused name would resume an old run
            storage_path=f"{tempfile.gettempdir()}/ray/train",
        ),
    )


def _start_trainer(trainer: DataParallelTrainer) -> Future[object]:
    """On a daemon thread, so that Ctrl-C does not wait for the fit."""
    future: Future[object] = Future()

    def run_trainer() -> None:
        try:
            future.set_result(trainer.fit())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run_trainer, daemon=True).start()
    return future
