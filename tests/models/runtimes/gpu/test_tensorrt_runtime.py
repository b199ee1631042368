"""The TensorRT runtime on a fake GPU. Every test also checks that no resource was leaked or misused."""

import gc
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import cv2
import numpy as np
import pytest
from belt_harness import RECIPE, render_seed_image
from fake_gpu import FakeGpu, get_reference_runtime
from lab_fixtures import command as command
from logit_assertions import assert_logits_agree

from seedline.models.errors import InferenceError, InputError
from seedline.models.model_file import (
    FLOAT_GRAPH,
    GPU_GRAPHS,
    CropCard,
    ModelCard,
    make_held_out_dtype,
    read_model,
    write_model,
)
from seedline.models.runtimes.base import compute_max_batch_size
from seedline.models.runtimes.factory import open_runtime
from seedline.models.runtimes.onnx_runtime import OnnxRuntime, open_cpu_runtime
from seedline.models.runtimes.tensorrt.builder import BuildResult
from seedline.models.runtimes.tensorrt.cache import MAX_CACHED_PLANS, EngineCache
from seedline.models.runtimes.tensorrt.discovery import GpuStatus, find_gpu, get_gpu_status
from seedline.tools.bench import gpu as gpu_benchmark
from seedline.tools.output.terminal import console

MODEL = read_model(RECIPE.model, CropCard)


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    def reinstall_modules(**attributes):
        vars(gpu).update(attributes, logger=None)
        gpu.install_modules(lambda name, module: monkeypatch.setitem(sys.modules, name, module))

    monkeypatch.setenv("SEEDLINE_ENGINES", str(tmp_path / "engines"))
    gpu = FakeGpu()
    gpu.reinstall_modules = reinstall_modules
    reinstall_modules()
    yield gpu
    gc.collect()
    assert gpu.find_leaks_and_violations() == []


def open_test_runtime(choice="tensorrt", precision="int8", model=MODEL, warn=lambda _: None):
    return closing(open_runtime(model, choice, precision, warn))


def count_builds_on_open(gpu, **options):
    build_count_before = gpu.calls["build_serialized_network"]
    with open_test_runtime(**options):
        return gpu.calls["build_serialized_network"] - build_count_before


def select_crops(count, first_index=0):
    return MODEL.samples[(first_index + np.arange(count)) % len(MODEL.samples)]


def compute_expected_logits(crops, precision="int8"):
    return pytest.approx(get_reference_runtime(MODEL.graphs[GPU_GRAPHS[precision]]).compute_logits(crops), abs=1e-3)


def compute_fp32_logits():
    return OnnxRuntime(MODEL.graphs[FLOAT_GRAPH], "FP32").compute_logits(MODEL.samples)


@pytest.mark.parametrize("precision", GPU_GRAPHS)
def test_gpu_graphs_agree_with_the_fp32_graph(precision):
    fp32_logits = compute_fp32_logits()
    runtime = OnnxRuntime(MODEL.graphs[GPU_GRAPHS[precision]], precision, disable_optimizations=True)
    assert_logits_agree(runtime.compute_logits(MODEL.samples), fp32_logits, len(MODEL.card.classes), tolerance=0.2)
    assert len(set(fp32_logits.argmax(axis=1))) == len(MODEL.card.classes)


@pytest.mark.parametrize(
    "changes", [{"samples": MODEL.samples[:0]}, {"samples": MODEL.samples[:, 1:]}, {"graphs": {"int8-cpu": b""}}]
)
def test_model_without_valid_samples_or_gpu_graphs_is_rejected(tmp_path, changes):
    with (tmp_path / "invalid.model").open("wb") as file:
        write_model(replace(MODEL, **changes), file)
    with pytest.raises(InputError, match="damaged"):
        read_model(tmp_path / "invalid.model", CropCard)


@pytest.mark.parametrize(("version", "precision"), [("10.3.0", "int8"), ("11.1.0.4", "fp16")])
def test_batches_of_any_size_reuse_the_same_buffers(gpu, version, precision):
    gpu.reinstall_modules(version=version)
    with open_test_runtime("auto", precision) as runtime:
        assert runtime.name == f"TensorRT {version}, Orin (SM 8.7), {precision.upper()}"
        batches = [select_crops(count, index) for index, count in enumerate((1, 7, 7, 256, 257, 2))]
        batches.append(MODEL.samples[::-2, ::-1])
        results = [runtime.compute_logits(crops) for crops in batches]
    for crops, logits in zip(batches, results, strict=True):
        assert logits == compute_expected_logits(crops, precision)
    assert [gpu.calls[name] for name in ("pagelocked_empty", "mem_alloc", "Stream")] == [2, 2, 1]


def test_concurrent_threads_get_correct_logits_and_any_thread_may_close(gpu):
    batches = [select_crops(1 + index % 5, index) for index in range(40)]
    with open_test_runtime() as runtime, ThreadPoolExecutor(4) as executor:
        for crops, logits in zip(batches, executor.map(runtime.compute_logits, batches), strict=True):
            assert logits == compute_expected_logits(crops)
        executor.submit(runtime.close).result()
        with pytest.raises(InferenceError, match="closed"):
            runtime.compute_logits(batches[0])


@pytest.mark.parametrize(
    "call",
    ["push", "set_input_shape", "memcpy_htod_async", "execute_async_v3", "memcpy_dtoh_async", "synchronize", "numbers"],
)
def test_failed_batch_raises_and_does_not_affect_the_next(gpu, call):
    with open_test_runtime() as runtime:
        runtime.compute_logits(select_crops(3))
        gpu.failing_calls = {call}
        with pytest.raises(InferenceError, match=call):
            runtime.compute_logits(select_crops(2, 1))
        gpu.failing_calls = set()
        assert runtime.compute_logits(select_crops(3, 2)) == compute_expected_logits(select_crops(3, 2))


def test_context_that_cannot_be_popped_is_removed_from_the_stack(gpu):
    with open_test_runtime() as runtime:
        gpu.failing_calls = {"pop"}
        for _ in range(2):
            with pytest.raises(InferenceError, match="Start again"):
                runtime.compute_logits(MODEL.samples)
        assert not gpu.push_counts.total()
    gc.collect()
    gpu.violations.clear()  # resources had to be freed without a context


def test_crops_of_another_shape_or_dtype_are_rejected(gpu):
    with open_test_runtime() as runtime:
        for crops in (MODEL.samples[..., :1], MODEL.samples / 255):
            with pytest.raises(ValueError, match="must be uint8 of shape"):
                runtime.compute_logits(crops)


@pytest.mark.parametrize(
    "call",
    [
        *("retain_primary_context", "push", "Builder", "create_network", "parse", "add_optimization_profile"),
        *("create_timing_cache", "set_timing_cache", "build_serialized_network", "Runtime", "deserialize_cuda_engine"),
        *("create_execution_context", "Stream", "pagelocked_empty", "mem_alloc", "set_tensor_address"),
        *("execute_async_v3", "synchronize"),
    ],
)
def test_startup_failure_gives_a_one_line_cause_without_cpu_fallback(gpu, tmp_path, call):
    gpu.failing_calls = {call}
    with pytest.raises(InferenceError, match=f"^[^\n]*{call} (failed|went wrong)[^\n]*$"):
        open_test_runtime("auto")
    assert not (tmp_path / "engines").exists()


def test_engine_that_disagrees_is_neither_used_nor_cached(gpu, tmp_path):
    gpu.logit_offset = 0.4
    with pytest.raises(InferenceError, match="disagrees with ONNX Runtime"):
        open_test_runtime()
    assert not (tmp_path / "engines").exists()


def test_engine_with_more_logits_than_the_model_is_not_executed(gpu):
    with pytest.raises(InferenceError, match="`logits` do not match"):
        open_test_runtime(model=replace(MODEL, held_out=np.zeros(0, make_held_out_dtype(2))))
    assert not gpu.calls["execute_async_v3"]


def test_engine_is_built_once_per_graph_and_timings_are_shared(gpu):
    precisions = ["int8", "int8", "fp16", "int8", "fp16"]
    assert [count_builds_on_open(gpu, precision=precision) for precision in precisions] == [1, 0, 1, 0, 0]
    assert gpu.received_timings == [b"", gpu.platform]


@pytest.mark.parametrize("changes", [{"version": "10.16.2"}, {"name": "Thor"}, {"core_count": 16}])
def test_cache_is_not_used_for_another_tensorrt_version_or_gpu(gpu, changes):
    count_builds_on_open(gpu)
    gpu.reinstall_modules(**changes)
    assert count_builds_on_open(gpu) == 1
    assert (gpu.calls["deserialize_cuda_engine"], gpu.received_timings) == (2, [b"", b""])


def test_truncated_cache_files_are_not_passed_to_tensorrt(gpu, tmp_path):
    count_builds_on_open(gpu)
    for path in (tmp_path / "engines").iterdir():
        path.write_bytes(path.read_bytes()[:-3])
    assert [count_builds_on_open(gpu), count_builds_on_open(gpu)] == [1, 0]
    assert (gpu.calls["deserialize_cuda_engine"], gpu.received_timings) == (3, [b"", b""])


@pytest.mark.parametrize(("old", "new"), [(b"10.3.0", b"10.2.0"), (b"|0.0|", b"|9.0|")], ids=["unloadable", "wrong"])
def test_invalid_cached_engine_and_timings_are_replaced(gpu, old, new):
    with open_test_runtime() as runtime:
        runtime.cache.store_build(BuildResult(runtime.cache.read_plan().replace(old, new, 1), b"another device"))
    assert [count_builds_on_open(gpu), count_builds_on_open(gpu)] == [1, 0]


def test_cache_size_is_bounded(gpu, tmp_path):
    for index in range(MAX_CACHED_PLANS + 3):
        cache = EngineCache(find_gpu(), bytes([index]))
        cache.store_build(BuildResult(b"plan", b""))
    assert cache.read_plan() == b"plan"
    assert len(list((tmp_path / "engines").glob("*.plan"))) == MAX_CACHED_PLANS


def test_unwritable_cache_fails_engine_build_but_only_warns_a_sorter(gpu, tmp_path, command):
    (tmp_path / "engines").write_text("not a directory")
    warnings = []
    with open_test_runtime(warn=warnings.append) as runtime:
        assert runtime.compute_logits(MODEL.samples) == compute_expected_logits(MODEL.samples)
    assert "cannot be saved" in warnings[-1]
    status, output = command("engine", "build", RECIPE.model)
    assert status == 1
    assert "Set SEEDLINE_ENGINES" in output


@pytest.mark.parametrize(
    ("missing", "detected_versions", "problem"),
    [
        ("tensorrt", (), "TensorRT cannot be loaded.*--system-site-packages"),
        ("new release", ("8.6.2",), "older than 10.3"),
        ("pycuda.driver", ("10.3.0",), "pycuda cannot be loaded.*pip install"),
        ("init", ("10.3.0", "2026.1"), "CUDA finds no GPU: init failed"),
        ("Device", ("10.3.0", "2026.1"), "CUDA finds no GPU: Device failed"),
    ],
)
def test_only_auto_falls_back_to_the_cpu_without_a_usable_gpu(gpu, monkeypatch, missing, detected_versions, problem):
    gpu.reinstall_modules(failing_calls={missing}, version="8.6.2" if missing == "new release" else "10.3.0")
    if missing in sys.modules:
        monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(InferenceError, match=problem) as error:
        open_test_runtime("tensorrt")
    assert get_gpu_status() == GpuStatus(*detected_versions, problem=str(error.value))
    warnings = []
    with open_test_runtime("auto", warn=warnings.append) as runtime:
        assert runtime.name.startswith("ONNX Runtime")
    assert warnings == ([f"Using the CPU. {error.value}"] if detected_versions else [])


def test_status_of_a_usable_gpu_has_versions_and_name(gpu):
    assert get_gpu_status() == GpuStatus("10.3.0", "2026.1", "Orin (SM 8.7)")


def test_onnxruntime_choice_makes_no_gpu_call(gpu):
    warnings = []
    with open_test_runtime("onnxruntime", "fp16", warn=warnings.append) as runtime:
        assert runtime.name.endswith("CPU, INT8")
    assert not gpu.calls
    assert "runs in INT8" in warnings[0]


def test_classify_uses_the_engine_from_engine_build(gpu, command, tmp_path, rng):
    status, output = command("engine", "build", RECIPE.model, "--precision", "FP16")
    assert status == 0
    assert "Built" in output
    assert "Already built" in command("engine", "build", RECIPE.model, "--precision", "fp16")[1]
    cv2.imwrite(str(tmp_path / "seeds.png"), render_seed_image("vetch", rng, columns=3))
    status, output = command("classify", RECIPE.model, tmp_path / "seeds.png", "--precision", "fp16")
    assert (status, gpu.calls["build_serialized_network"]) == (0, 1)
    assert "vetch 3 100.0%" in output
    assert "Runtime: TensorRT 10.3.0, Orin (SM 8.7), FP16" in output
    command("engine", "build", RECIPE.model, "--precision", "fp16", "--force")
    assert gpu.received_timings == [b"", b""]


def test_engine_build_exits_with_1_without_a_gpu_and_2_without_a_model(gpu, command):
    gpu.failing_calls = {"init"}
    assert [command("engine", "build", path)[0] for path in (RECIPE.model, "missing.model")] == [1, 2]


@pytest.fixture
def short_benchmark(monkeypatch):
    for name in ("_ROUND_COUNT", "_CALLS_PER_ROUND", "_WARM_UP_CALLS"):
        monkeypatch.setattr(gpu_benchmark, name, 1)


def test_bench_times_only_tensorrt_without_pytorch(gpu, short_benchmark, command, monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_benchmark, "find_spec", lambda _: None)
    monkeypatch.setattr(
        "seedline.tools.bench.model.open_runtime", lambda model, *_: get_reference_runtime(model.graphs["int8-cpu"])
    )
    status, output = command("bench", RECIPE.model, "--seconds", 0.1, "--json", tmp_path / "bench.json")
    assert status == 0
    assert "Compared with nothing: it needs the train extra" in output
    batches = json.loads((tmp_path / "bench.json").read_text())["gpu"]["batches"]
    assert [(row["seeds"], row["speed_up"]) for row in batches] == [(1, None), (32, None), (256, None)]


def test_bench_names_the_batch_sizes_that_miss_the_target(gpu, short_benchmark, monkeypatch, capsys):
    pytorch = object()
    monkeypatch.setattr(gpu_benchmark, "_open_pytorch", lambda _: ("PyTorch", pytorch))
    monkeypatch.setattr(
        gpu_benchmark, "_time_call_s", lambda function, crops: 0.003 if function is pytorch else len(crops) * 2e-5
    )
    comparison = gpu_benchmark.benchmark_gpu(find_gpu(), MODEL, "int8")
    assert [batch.speed_up for batch in comparison.batches] == [150, 4.69, 0.59]
    console.print(gpu_benchmark.render_gpu_comparison(comparison))
    assert "missed at batches of 256" in capsys.readouterr().out


@pytest.mark.training
def test_pytorch_baseline_agrees_with_the_fp32_graph():
    from seedline.models.training.graphs.torch_runtime import TorchRuntime

    logits = TorchRuntime(MODEL.graphs["fp16-gpu"], MODEL.card.crop.shape, "cpu").compute_logits(MODEL.samples)
    assert logits == pytest.approx(compute_fp32_logits(), abs=0.05)
    with pytest.raises(InferenceError, match="uantizeLinear layer cannot be rebuilt"):
        TorchRuntime(MODEL.graphs["int8-gpu"], MODEL.card.crop.shape, "cpu")


@pytest.mark.parametrize("path", sorted(RECIPE.model.parent.glob("*.model")), ids=lambda path: path.name)
def test_every_model_kind_runs_with_only_its_fp32_graph(gpu, path):
    model = read_model(path, ModelCard)
    model = replace(model, graphs={FLOAT_GRAPH: model.graphs[FLOAT_GRAPH]})
    expected_logits = open_cpu_runtime(model).compute_logits(model.samples)
    warnings = []
    with open_test_runtime(model=model, warn=warnings.append) as runtime:
        assert runtime.name.endswith("FP32")
        assert runtime.compute_logits(model.samples) == pytest.approx(expected_logits, abs=1e-3)
    assert any("not quantized" in warning for warning in warnings) == (model.card.kind != "fusion")


def test_max_batch_size_decreases_with_input_size():
    shapes = (MODEL.card.crop.shape, (224, 224, 4), (4000, 4000, 3))
    assert list(map(compute_max_batch_size, shapes)) == [256, 31, 1]
