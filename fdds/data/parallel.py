"""Work done ahead of its use, in threads.

Pillow, NumPy and torch release the interpreter lock while they decode, copy and resize. Unlike worker
processes, threads need no shared memory and cannot outlive a killed run.
"""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

MAX_DEFAULT_WORKERS = 16


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_DEFAULT_WORKERS)


def map_ahead[T, R](
    function: Callable[[T], R], items: Iterable[T], workers: int | None = None, ahead: int = 0
) -> Generator[R, None, None]:
    """`map`, in order, holding a bounded number of results: `ahead`, or two for each worker."""
    workers = default_workers() if workers is None else workers
    if workers == 0:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(workers, "fdds-data")
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > max(ahead, 2 * workers):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_groups[T, R](
    function: Callable[[T], R], items: Sequence[T], group: int, workers: int | None = None
) -> Generator[R, None, None]:
    """`map_ahead` for items so small that handing each to a thread would cost more than its work."""
    groups = (items[first : first + group] for first in range(0, len(items), group))
    with closing(map_ahead(lambda part: list(map(function, part)), groups, workers)) as results:
        for part in results:
            yield from part
