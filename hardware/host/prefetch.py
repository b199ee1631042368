"""Prefetches the items of an iterator in a background thread."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


def prefetch_items(
    items: Iterator[T], thread_name: str, *, chunk_size: int = 4, max_chunks: int = 3, start_immediately: bool = False
) -> Generator[T, None, None]:
    """Return a generator of `items`, which one background thread produces ahead. Close it to stop the thread.

    Waking the thread is costly, so it produces `chunk_size` items at a time. At most `max_chunks` chunks exist,
    including the one being consumed. The thread starts with the first `next`, unless `start_immediately` is set.
    An exception from `items` is raised after all items that precede it.
    """
    executor = ThreadPoolExecutor(1, thread_name)
    pending: deque[tuple[Future[None], list[T]]] = deque()

    def submit_chunks() -> None:
        while len(pending) < max_chunks:
            chunk: list[T] = []
            pending.append((executor.submit(chunk.extend, islice(items, chunk_size)), chunk))

    def generate_items() -> Generator[T, None, None]:
        try:
            while True:
                submit_chunks()
                future, chunk = pending.popleft()
                error = future.exception()
                yield from chunk
                if error:
                    raise error
                if not chunk:
                    return
        finally:
            executor.shutdown(cancel_futures=True)

    if start_immediately:
        submit_chunks()
    return generate_items()
