"""Ordered parallel maps with bounded prefetch, and batching for inference."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

_MAX_WORKERS = 8
_ITEMS_PER_TASK = 32
_SEEDS_PER_BATCH = 64
_PREFETCH_TASKS_PER_WORKER = 4

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")
_worker_functions: list[Callable[[Any], Any]] = []  # in a worker process, the last entry is the function to run


def map_in_threads(
    function: Callable[[ItemT], ResultT], items: Iterable[ItemT], max_workers: int = _MAX_WORKERS
) -> Iterator[ResultT]:
    """Apply `function` to `items` in a thread pool and yield the results in order.

    Use it for functions that release the GIL.
    """
    worker_count = min(len(os.sched_getaffinity(0)), max_workers)
    return _map_in_order(ThreadPoolExecutor(worker_count), function, items, _PREFETCH_TASKS_PER_WORKER * worker_count)


def map_in_processes(function: Callable[[ItemT], ResultT], items: Sequence[ItemT]) -> Iterator[ResultT]:
    """Apply `function` to `items` in forked processes and yield the results in order.

    Use it for many small items, where threads would contend for the GIL. `function` may be a closure, but must not use
    a GPU or another thread. The first item runs in this process, so that the workers inherit what it loads or compiles.
    """
    yield from map(function, items[:1])
    worker_count = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)

    def process_chunk(start: int) -> list[ResultT]:
        return list(map(function, items[start : start + _ITEMS_PER_TASK]))

    pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork"), _initialize_worker, (process_chunk,))
    chunk_starts = range(1, len(items), _ITEMS_PER_TASK)
    try:
        for results in _map_in_order(
            pool, _run_worker_function, chunk_starts, _PREFETCH_TASKS_PER_WORKER * worker_count
        ):
            yield from results
    except BrokenExecutor:
        raise ChildProcessError("A worker process was killed, possibly for lack of memory. Run this again.") from None


def group_into_batches(items: Iterable[ItemT], count_seeds: Callable[[ItemT], int]) -> Iterator[list[ItemT]]:
    """Group consecutive `items` until they hold enough seeds for efficient inference. An empty item counts as one."""
    batch: list[ItemT] = []
    seed_count = 0
    for item in items:
        batch.append(item)
        seed_count += max(count_seeds(item), 1)
        if seed_count >= _SEEDS_PER_BATCH:
            yield batch
            batch = []
            seed_count = 0
    if batch:
        yield batch


def _map_in_order(
    pool: Executor, function: Callable[[ItemT], ResultT], items: Iterable[ItemT], max_pending: int
) -> Iterator[ResultT]:
    pending: deque[Future[ResultT]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > max_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _initialize_worker(function: Callable[[Any], Any]) -> None:
    """Store `function`, leave SIGINT to the parent process, and exit when the parent does."""
    _worker_functions.append(function)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _run_worker_function(item: object) -> Any:
    return _worker_functions[-1](item)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
