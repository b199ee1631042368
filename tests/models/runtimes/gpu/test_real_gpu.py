"""TensorRT on a real GPU: `pytest -m gpu`."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from belt_harness import RECIPE
from logit_assertions import assert_logits_agree

from seedline.models.model_file import FLOAT_GRAPH, GPU_GRAPHS, CropCard, read_model
from seedline.models.runtimes.factory import open_runtime
from seedline.models.runtimes.onnx_runtime import OnnxRuntime
from seedline.models.runtimes.tensorrt.discovery import find_gpu, get_gpu_status

pytestmark = pytest.mark.gpu
MODEL = read_model(RECIPE.model, CropCard)


@pytest.fixture(scope="module", autouse=True)
def empty_engine_cache(tmp_path_factory):
    """An empty cache directory, so that each precision is built exactly once."""
    if problem := get_gpu_status().problem:
        pytest.skip(problem)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEEDLINE_ENGINES", str(tmp_path_factory.mktemp("engines")))
        yield


def open_gpu_runtime(precision="int8"):
    return closing(open_runtime(MODEL, "tensorrt", precision, print))


def assert_matches_fp32_graph(runtime, sample_indices):
    fp32_logits = OnnxRuntime(MODEL.graphs[FLOAT_GRAPH], "FP32").compute_logits(MODEL.samples)
    logits = runtime.compute_logits(MODEL.samples[sample_indices])
    assert_logits_agree(logits, fp32_logits[sample_indices], len(MODEL.card.classes), tolerance=0.3)


@pytest.mark.parametrize("precision", GPU_GRAPHS)
def test_batches_of_any_size_agree_with_the_cpu(precision, rng):
    with open_gpu_runtime(precision) as runtime:
        for batch_size in (1, 2, 31, 32, 256, 257, 1000, 1):
            assert_matches_fp32_graph(runtime, rng.integers(len(MODEL.samples), size=batch_size))


def test_concurrent_threads_get_correct_logits(rng):
    batches = [rng.integers(len(MODEL.samples), size=batch_size) for batch_size in rng.integers(1, 60, 100)]
    with open_gpu_runtime() as runtime, ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda sample_indices: assert_matches_fp32_graph(runtime, sample_indices), batches))


def test_reopening_uses_the_cache_and_closing_leaves_no_context():
    for attempt in range(3):
        with open_gpu_runtime() as runtime:
            assert attempt == 0 or not runtime.was_built
        assert find_gpu().cuda.Context.get_current() is None


def test_engine_build_command_builds_once_and_exits_cleanly(seedline):
    assert "TensorRT" in seedline("engine", "build", RECIPE.model, "--precision", "fp16")
    assert "Already built" in seedline("engine", "build", RECIPE.model, "--precision", "fp16")


def test_bench_sorts_on_the_gpu_and_times_each_batch_size(seedline, tmp_path):
    seedline("bench", "--seconds", 1, "--json", "bench.json")
    result = json.loads((tmp_path / "bench.json").read_text())
    assert result["runtime"].startswith("TensorRT")
    assert [row["seeds"] for row in result["gpu"]["batches"]] == [1, 32, 256]
