"""Control of OpenCV's thread pool during an API call."""

from collections.abc import Iterator
from contextlib import contextmanager

import cv2


@contextmanager
def limit_opencv_threads() -> Iterator[None]:
    """Run OpenCV on one thread, as the `seedline` command does, and restore the caller's setting afterwards.

    Seedline schedules its own threads. OpenCV's pool would compete with them and delay frames.
    """
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(thread_count)
