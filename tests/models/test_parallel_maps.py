import os

import pytest

from seedline.models.parallel import map_in_processes, map_in_threads

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def test_process_map_preserves_order():
    numbers, process_ids = zip(*map_in_processes(lambda number: (number, os.getpid()), range(500)), strict=True)
    assert numbers == tuple(range(500))
    assert os.getpid() not in process_ids[1:]


def test_thread_map_prefetch_is_bounded():
    items = iter(range(1000))
    assert next(map_in_threads(abs, items, max_workers=2)) == 0
    assert next(items) < 20
