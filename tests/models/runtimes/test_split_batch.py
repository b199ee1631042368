import itertools
import threading
from concurrent.futures import Future
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from belt_harness import RECIPE

from seedline.models.errors import InferenceError
from seedline.models.model_file import CropCard, read_model
from seedline.models.runtimes import onnx_runtime
from seedline.models.runtimes.onnx_runtime import SplitBatchRuntime, open_cpu_runtime

CROPS = np.arange(30.0)[:, None]


def open_split_runtime(compute_logits):
    return closing(SplitBatchRuntime(SimpleNamespace(name="fake", compute_logits=compute_logits, close=lambda: None)))


def test_split_batches_give_exactly_the_unsplit_logits(monkeypatch, rng):
    monkeypatch.setattr(onnx_runtime, "_MIN_SPLIT_DURATION_S", 0)
    model = read_model(RECIPE.model, CropCard)
    runtime = open_cpu_runtime(model)
    with closing(SplitBatchRuntime(runtime)) as split_runtime:
        for batch_size in range(1, 40):
            crops = rng.choice(model.samples, batch_size)
            assert np.array_equal(split_runtime.compute_logits(crops), runtime.compute_logits(crops))


@pytest.mark.parametrize(("call_duration_s", "expected_sizes"), [(0.0005, [30]), (0.01, [15, 15])])
def test_only_a_slow_batch_is_split(monkeypatch, call_duration_s, expected_sizes):
    fake_time = SimpleNamespace(perf_counter=itertools.count(0, call_duration_s).__next__)
    monkeypatch.setattr(onnx_runtime, "time", fake_time)
    batch_sizes = []
    with open_split_runtime(lambda crops: batch_sizes.append(len(crops)) or crops) as runtime:
        runtime.compute_logits(CROPS)
        batch_sizes.clear()
        assert np.array_equal(runtime.compute_logits(CROPS), CROPS)
    assert batch_sizes == expected_sizes


def test_caller_computes_both_halves_if_the_second_thread_does_not_start(monkeypatch):
    monkeypatch.setattr(onnx_runtime.ThreadPoolExecutor, "submit", lambda *_: Future())
    with open_split_runtime(lambda crops: crops) as runtime:
        assert np.array_equal(runtime.compute_logits(CROPS), CROPS)


def test_exception_in_the_second_thread_reaches_the_caller():
    both_started = threading.Barrier(2, timeout=60)

    def compute_logits(crops):
        both_started.wait()
        if crops[0]:
            raise InferenceError("the second half failed")
        return crops

    with open_split_runtime(compute_logits) as runtime, pytest.raises(InferenceError, match="second half"):
        runtime.compute_logits(CROPS)
