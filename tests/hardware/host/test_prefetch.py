import itertools
import threading
from contextlib import closing

import pytest

from seedline.hardware.host.prefetch import prefetch_items


@pytest.mark.parametrize("count", [0, 1, 4, 50])
def test_prefetched_items_keep_their_order(count):
    assert list(prefetch_items(iter(range(count)), "producer")) == list(range(count))


def test_items_before_an_exception_are_delivered():
    items = prefetch_items((1 / (6 - index) for index in range(9)), "producer")
    assert len(list(itertools.islice(items, 6))) == 6
    with pytest.raises(ZeroDivisionError):
        next(items)


def test_prefetching_is_bounded_and_closing_stops_the_thread():
    counter = itertools.count()
    with closing(prefetch_items(counter, "producer")) as items:
        next(items)
    assert next(counter) < 20
    assert not any(thread.name.startswith("producer") for thread in threading.enumerate())


def test_immediate_start_produces_only_max_chunks_before_the_first_next():
    counter = itertools.count()
    is_second_produced = threading.Event()

    def produce_item(index):
        if index == 1:
            is_second_produced.set()
        return index

    source = map(produce_item, counter)
    with closing(prefetch_items(source, "producer", chunk_size=1, max_chunks=2, start_immediately=True)) as items:
        assert is_second_produced.wait(60)
        assert next(items) == 0
    assert next(counter) == 2
