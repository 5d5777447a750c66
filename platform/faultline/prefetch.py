"""A parallel, ordered `map` with bounded memory, for reading and decoding ahead."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch_map[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    max_pending: int = 4,
    threads: int = 4,
) -> Iterator[Result]:
    """`map`, on threads that run at most `max_pending` items ahead of the consumer."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > max_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
