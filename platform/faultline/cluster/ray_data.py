"""Ray Data: streams shards of work through one pool of long-lived actors.

The dataset's rows are shard indices, which a generator emits as the driver fills a ShardQueue.
So the input can still be growing while the actors work, and every task can be rerun.
"""

import logging
import pickle
import threading
import time
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import batched, count
from typing import Any, Protocol

import pyarrow as pa
import ray
import ray.data

from faultline.cluster.attempt_tracker import create_attempt_tracker
from faultline.cluster.connection import WorkerPoolSpec, size_worker_pool
from faultline.cluster.shard_queue import ShardQueue
from faultline.config import ClusterSettings
from faultline.errors import FaultlineError
from faultline.models.runtime import Runtime

MIN_ITEMS_PER_ACTOR = 8  # also the size of the first shards, before any has been timed
_MAX_FIXED_SHARD_SIZE, _MAX_STREAMED_SHARD_SIZE = 32, 4096  # items
_TARGET_SHARD_SECONDS = 2.0
_MAX_SHARD_GROWTH = 4  # times, for each completed shard
_MAX_SHARDS_PER_SECOND = 20  # each costs the driver several milliseconds
_TASKS_PER_ACTOR = 2
_MAX_ITEM_ATTEMPTS = 2
_STOP_TIMEOUT_SECONDS = 5.0
WORKER_CRASH_MESSAGE = (
    "it killed the worker that read it, twice (out of memory, or a decoder's crash)"
)


class Worker[Item, Result](Protocol):
    def __call__(self, items: list[Item]) -> list[Result]: ...

    def make_error_result(self, item: Item, reason: str) -> Result:
        """The result for an item that cannot be processed."""


@dataclass(frozen=True)
class ShardJob[Item, Result]:
    """What an actor does with a shard: decode its table, run the worker, encode the results."""

    make_worker: Callable[[Runtime], Worker[Item, Result]]
    decode_items: Callable[[pa.Table], list[Item]]
    encode_results: Callable[[list[Result]], pa.Table]
    # Counts the results that took the full work. Shards are sized by the time for each of those.
    count_timed_results: Callable[[list[Result]], int] = len


def size_actor_pool(settings: ClusterSettings, item_count: int) -> WorkerPoolSpec:
    max_count = max(1, item_count // MIN_ITEMS_PER_ACTOR)
    return size_worker_pool(
        settings.actors, settings.cpus_per_actor, settings.gpus_per_actor, max_count
    )


def map_shards[Item, Result](
    make_worker: Callable[[Runtime], Worker[Item, Result]],
    items: Sequence[Item],
    settings: ClusterSettings,
    runtime: Runtime,
) -> Iterator[list[Result]]:
    """As `stream_shards`, for a list of picklable items, in shards of at most 32."""
    actors = size_actor_pool(settings, len(items))
    shard_size = max(1, min(_MAX_FIXED_SHARD_SIZE, len(items) // (4 * actors.size)))
    shards = map(_pickle_values, batched(items, shard_size))
    job = ShardJob(make_worker, _unpickle_values, _pickle_values)
    for table in stream_shards(job, lambda _: next(shards, None), actors, runtime):
        yield _unpickle_values(table)


def stream_shards(
    job: ShardJob[Any, Any],
    take_shard: Callable[[int], pa.Table | None],
    actors: WorkerPoolSpec,
    runtime: Runtime,
) -> Generator[pa.Table]:
    """Yields each shard's results exactly once, in any order, even if actors or nodes die.

    A background thread calls `take_shard(suggested_size)` until it returns None. If it raises, so
    does this generator, after the shards already taken.
    """
    # Actors find the queue by name: a handle in their arguments would prevent their restart.
    queue_name = f"shard-queue-{uuid.uuid4().hex}"
    queue = create_attempt_tracker(queue_name, ShardQueue)
    feeder = _ShardFeeder(queue, take_shard, actors.size)
    try:
        dataset = _build_dataset(job, actors, runtime, queue_name)
        for batch in dataset.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            for output in batch.to_pylist():
                if output["error"]:
                    raise pickle.loads(output["error"])
                feeder.complete_shard(output["index"], output["seconds_per_item"])
                yield _deserialize_table(output["results"])
        feeder.completion.result()
    finally:
        feeder.stop()
        ray.kill(queue)


class _ShardFeeder:
    """Keeps a bounded number of shards in the queue, sized by the measured time for each item."""

    def __init__(
        self, queue: Any, take_shard: Callable[[int], pa.Table | None], actor_count: int
    ) -> None:
        self._queue, self._take_shard = queue, take_shard
        self._free_slots = threading.Semaphore((_TASKS_PER_ACTOR + 1) * actor_count)
        self._target_seconds = max(_TARGET_SHARD_SECONDS, actor_count / _MAX_SHARDS_PER_SECOND)
        self._shard_size, self._is_stopped = MIN_ITEMS_PER_ACTOR, False
        self.completion: Future[None] = Future()
        self._thread = threading.Thread(target=self._feed_queue, daemon=True)
        self._thread.start()

    def complete_shard(self, index: int, seconds_per_item: float) -> None:
        """`seconds_per_item` is 0 for a shard that had no timed item."""
        if seconds_per_item:
            max_size = min(_MAX_SHARD_GROWTH * self._shard_size, _MAX_STREAMED_SHARD_SIZE)
            self._shard_size = max(1, min(int(self._target_seconds / seconds_per_item), max_size))
        self._queue.remove_shard.remote(index)
        self._free_slots.release()

    def stop(self) -> None:
        self._is_stopped = True
        self._free_slots.release()
        self._thread.join(_STOP_TIMEOUT_SECONDS)

    def _feed_queue(self) -> None:
        try:
            while self._free_slots.acquire() and not self._is_stopped:
                shard = self._take_shard(self._shard_size)
                if shard is None or self._is_stopped:
                    break
                ray.get(self._queue.append_shard.remote(_serialize_table(shard)))
            self.completion.set_result(None)
        except Exception as error:
            self.completion.set_exception(error)
        if not self._is_stopped:  # a Ray call after shutdown would start a new cluster
            self._queue.close_queue.remote()


def _build_dataset(
    job: ShardJob[Any, Any], actors: WorkerPoolSpec, runtime: Runtime, queue_name: str
) -> Any:
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current().copy()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = 1  # bytes: each row is emitted at once, as its own block
    context.autoscaling_config.actor_pool_util_downscaling_threshold = -1  # idle actors stay
    with ray.data.DataContext.current(context):
        indices = ray.data.from_items([0]).map_batches(
            partial(_generate_shard_indices, queue_name),
            batch_size=None,
            num_cpus=0,
            label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        )
        return indices.map_batches(
            _ShardActor,
            fn_constructor_args=(job, actors.configure_runtime(runtime), queue_name),
            batch_size=1,
            # With a range, the run continues on fewer actors when a node is lost.
            compute=ray.data.ActorPoolStrategy(
                min_size=1,
                max_size=actors.size,
                initial_size=actors.size,
                max_tasks_in_flight_per_actor=_TASKS_PER_ACTOR,
            ),
            num_cpus=actors.cpus,
            num_gpus=actors.gpus,
        )


def _generate_shard_indices(queue_name: str, _: object) -> Iterator[pa.Table]:
    queue = ray.get_actor(queue_name)
    for index in count():
        if not ray.get(queue.wait_for_shard.remote(index)):
            return
        yield pa.table({"index": [index]})


class _ShardActor:
    """Ray reruns a dead actor's shard. A rerun processes the shard's items one at a time."""

    def __init__(self, job: ShardJob[Any, Any], runtime: Runtime, queue_name: str) -> None:
        self._job, self._worker = job, job.make_worker(runtime)
        self._queue = ray.get_actor(queue_name)

    def __call__(self, batch: dict[str, Any]) -> pa.Table:
        index = int(batch["index"][0])
        attempt, shard = ray.get(self._queue.start_shard.remote(index))
        start_time = time.perf_counter()
        items = self._job.decode_items(_deserialize_table(shard))
        output = {"index": index, "results": b"", "error": b"", "seconds_per_item": 0.0}
        try:
            results = (
                self._worker(items)
                if attempt == 1
                else [self._retry_item((index, i), item) for i, item in enumerate(items)]
            )
            output["results"] = _serialize_table(self._job.encode_results(results))
            if timed_count := self._job.count_timed_results(results):
                output["seconds_per_item"] = (time.perf_counter() - start_time) / timed_count
        except FaultlineError as error:  # the driver raises it without Ray's traceback
            output["error"] = pickle.dumps(error)
        return pa.Table.from_pylist([output])

    def _retry_item(self, key: tuple[int, int], item: Any) -> Any:
        if ray.get(self._queue.start_attempt.remote(key)) > _MAX_ITEM_ATTEMPTS:
            return self._worker.make_error_result(item, WORKER_CRASH_MESSAGE)
        (result,) = self._worker([item])
        ray.get(self._queue.reset_attempts.remote(key))
        return result


def _serialize_table(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def _deserialize_table(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()


def _pickle_values(values: Sequence[Any]) -> pa.Table:
    return pa.table({"pickle": [pickle.dumps(list(values))]})


def _unpickle_values(table: pa.Table) -> list[Any]:
    return list(pickle.loads(table["pickle"][0].as_py()))
