"""The benchmark of a model alone: a classifier's batches, or a dish image. Each call follows an idle period."""

import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from seedline.edge.settings.station import InferenceSettings
from seedline.models.arrays import Array
from seedline.models.germination.detection.card import DishCard
from seedline.models.germination.detection.detector import DishDetector
from seedline.models.io.images import read_image
from seedline.models.model_file import Model, ModelCard
from seedline.models.runtimes.base import Runtime
from seedline.models.runtimes.factory import open_runtime
from seedline.tools.bench.config import BenchmarkConfig
from seedline.tools.bench.results import DishMeasurement, ModelMeasurement, ResourceUsage
from seedline.tools.bench.stage_timings import StageTimings
from seedline.tools.bench.system_info import ResourceMonitor
from seedline.tools.synthetic.dish_renderer import render_random_dishes

_BATCH_SIZES = (1, 32)
_BATCH_IDLE_S = 0.01
_DISH_IDLE_S = 0.2
_DISH_IMAGE_SIZE_PX = (5472, 3648)


def benchmark_inference(
    model: Model[ModelCard], inference: InferenceSettings, config: BenchmarkConfig
) -> ModelMeasurement | DishMeasurement:
    """Time `model` with the runtime and precision in `inference`."""
    with closing(open_runtime(model, inference.runtime, inference.precision, config.warn)) as runtime:
        if isinstance(model.card, DishCard):
            return _time_dish_counting(DishDetector(model.card, runtime), runtime.name, config)
        return _time_batches(runtime, model.samples, config)


def _time_batches(runtime: Runtime, samples: Array, config: BenchmarkConfig) -> ModelMeasurement:
    batches = {f"batch of {size}": samples[np.arange(size) % len(samples)] for size in _BATCH_SIZES}
    calls = {stage: partial(runtime.compute_logits, batch) for stage, batch in batches.items()}

    def run_round(timings: StageTimings) -> None:
        for stage, call in calls.items():
            time.sleep(_BATCH_IDLE_S)
            started_s = time.monotonic()
            call()
            timings.get_slice(started_s)[stage].add_sample(time.monotonic() - started_s)

    timings, resources = _run_rounds(run_round, config)
    stages_ms = timings.summarize_stages(*calls)
    largest_batch = list(calls)[-1]
    shape = "x".join(map(str, samples.shape[1:]))
    return ModelMeasurement(
        runtime=runtime.name,
        load=f"inputs of {shape}, each batch after a rest of {1e3 * _BATCH_IDLE_S:g} ms",
        seeds_per_s=round(1e3 * _BATCH_SIZES[-1] / stages_ms[largest_batch].p50),
        stages_ms=stages_ms,
        plots=timings.build_plot_data(largest_batch),
        resources=resources,
    )


def _time_dish_counting(detector: DishDetector, runtime_name: str, config: BenchmarkConfig) -> DishMeasurement:
    dish = next(render_random_dishes(np.random.default_rng(0), 1, _DISH_IMAGE_SIZE_PX))
    detected_count = 0
    rendered_count = len(dish.boxes)

    def run_round(timings: StageTimings) -> None:
        nonlocal detected_count
        time.sleep(_DISH_IDLE_S)
        started_s = time.monotonic()
        image = read_image(path)
        read_s = time.monotonic()
        detected_count = len(detector.detect_seeds(image))
        done_s = time.monotonic()
        stages = timings.get_slice(started_s)
        stages["read"].add_sample(read_s - started_s)
        stages["detect"].add_sample(done_s - read_s)
        stages["file to count"].add_sample(done_s - started_s)

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "dish.jpg")
        cv2.imwrite(str(path), dish.pixels)
        del dish
        timings, resources = _run_rounds(run_round, config)
    stages_ms = timings.summarize_stages("read", "detect", "file to count")
    return DishMeasurement(
        runtime=runtime_name,
        load=f"a drawn dish of {rendered_count} seeds in a JPEG of {_DISH_IMAGE_SIZE_PX[0]}x{_DISH_IMAGE_SIZE_PX[1]}",
        rendered_seed_count=rendered_count,
        detected_seed_count=detected_count,
        seeds_per_s=round(1e3 * rendered_count / stages_ms["file to count"].p50, 1),
        stages_ms=stages_ms,
        plots=timings.build_plot_data("file to count"),
        resources=resources,
    )


def _run_rounds(
    run_round: Callable[[StageTimings], None], config: BenchmarkConfig
) -> tuple[StageTimings, ResourceUsage]:
    """Call `run_round` once to warm up, and then repeatedly for the configured duration."""
    run_round(StageTimings(config.duration_s))
    config.report_progress(f"Timing the model for {config.duration_s:g} s")
    timings = StageTimings(config.duration_s)
    with ResourceMonitor(config.host, config.duration_s) as monitor:
        end_s = time.monotonic() + config.duration_s
        run_round(timings)
        while time.monotonic() < end_s:
            run_round(timings)
    return timings, monitor.summarize_usage()
