"""The actor that holds shards between the driver and the workers."""

import asyncio

from faultline.cluster.attempt_tracker import AttemptTracker


class ShardQueue(AttemptTracker):
    """Shards are indexed from 0, and kept until removed, so that Ray can rerun any task."""

    def __init__(self) -> None:
        super().__init__()
        self._shards: dict[int, bytes] = {}
        self._shard_count, self._is_closed = 0, False
        self._changed = asyncio.Event()

    async def append_shard(self, shard: bytes) -> None:
        self._shards[self._shard_count] = shard
        self._shard_count += 1
        self._changed.set()

    async def close_queue(self) -> None:
        self._is_closed = True
        self._changed.set()

    async def wait_for_shard(self, index: int) -> bool:
        """False if the queue was closed before shard `index`."""
        while index >= self._shard_count and not self._is_closed:
            self._changed.clear()
            await self._changed.wait()
        return index < self._shard_count

    async def start_shard(self, index: int) -> tuple[int, bytes]:
        """The attempt's number, from 1, and the shard."""
        return self.start_attempt(index), self._shards[index]

    async def remove_shard(self, index: int) -> None:
        del self._shards[index]
        self.reset_attempts(index)
