"""Entry points that run a benchmark and assemble its result."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from seedline.edge.settings.belt import BeltProfile
from seedline.edge.settings.profile import AnyProfile
from seedline.edge.settings.recipe import Recipe
from seedline.edge.settings.station import InferenceSettings
from seedline.models.errors import InputError
from seedline.models.io.output import check_outputs_distinct
from seedline.models.model_file import CropCard, read_model
from seedline.models.runtimes.factory import select_gpu
from seedline.tools.bench.assessment import build_verdict, build_warnings, has_passed
from seedline.tools.bench.belt.benchmark import benchmark_belt
from seedline.tools.bench.belt.valve_timing import benchmark_valve_drivers
from seedline.tools.bench.config import BenchmarkConfig
from seedline.tools.bench.gpu import benchmark_gpu
from seedline.tools.bench.model import benchmark_inference
from seedline.tools.bench.results import BenchmarkResult, StationMeasurement
from seedline.tools.bench.system_info import read_system_info
from seedline.tools.bench.tray import benchmark_tray
from seedline.tools.config_files import DEMO_MACHINE, DEMO_RECIPE, load_machine_config, override_settings

_VALVE_RUN_FRACTION = 0.3  # of the real-time run's duration, for each valve driver
_MAX_VALVE_RUN_S = 60


class PreparedBenchmark(NamedTuple):
    """A benchmark whose input files have been validated."""

    run: Callable[[BenchmarkConfig], BenchmarkResult]
    is_belt: bool


def run_benchmark(
    path: str | os.PathLike[str] | None = None,
    recipe_path: str | os.PathLike[str] | None = None,
    *,
    duration_s: float = 10.0,
    seeds_per_s: float | None = None,
    link_ms: float = 0.0,
    runtime: str | None = None,
    precision: str | None = None,
    warn: Callable[[str], None] = warnings.warn,
) -> BenchmarkResult:
    """Measure whether this computer can run a line, as `seedline bench` does. No valve, gate or laser is operated.

    `path` is a machine profile, which needs `recipe_path`, or a model file. The default is the demo's belt.
    `duration_s` is the length of the real-time run. For a belt, `seeds_per_s` is the rate of synthetic seeds, and
    `link_ms` is added to each round trip to the valves. `runtime` and `precision` override the profile's `inference`
    section. Raise `InputError` if a file or an argument is invalid.
    """
    for name, value in (("duration_s", duration_s), ("seeds_per_s", seeds_per_s)):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} must be a positive number, not {value}.")
    if not 0 <= link_ms < math.inf:
        raise InputError(f"link_ms must be 0 or a positive number, not {link_ms}.")
    benchmark = prepare_benchmark(
        Path(path) if path else None, Path(recipe_path) if recipe_path else None, runtime=runtime, precision=precision
    )
    if (seeds_per_s or link_ms) and not benchmark.is_belt:
        raise InputError(f"{path}: seeds_per_s and link_ms apply only to a belt's profile.")
    return benchmark.run(BenchmarkConfig(duration_s, seeds_per_s, link_ms, warn=warn))


def prepare_benchmark(
    path: Path | None,
    recipe_path: Path | None,
    *,
    runtime: str | None,
    precision: str | None,
    output_paths: Sequence[Path | None] = (),
) -> PreparedBenchmark:
    """Select the benchmark for `path`, as in `run_benchmark`, and check that no output would overwrite an input."""
    overrides = {key: value for key, value in (("runtime", runtime), ("precision", precision)) if value}
    try:
        inference = InferenceSettings.model_validate(overrides)
    except ValidationError as error:
        detail = error.errors()[0]
        raise InputError(f"{detail['loc'][0]} cannot be {detail['input']!r}. {detail['msg']}.") from None
    if path and not recipe_path:
        if path.suffix.lower() in (".yaml", ".yml"):
            raise InputError(f"{path}: name a recipe after the machine profile.")
        check_outputs_distinct(output_paths, [path])
        return PreparedBenchmark(partial(benchmark_model, path, inference), is_belt=False)
    profile, recipe = load_machine_config(path or DEMO_MACHINE, recipe_path or DEMO_RECIPE, *output_paths)
    profile = override_settings(profile, "inference", **overrides)
    run = partial(benchmark_station, profile, recipe, with_valve_drivers=not path)
    return PreparedBenchmark(run, is_belt=isinstance(profile, BeltProfile))


def benchmark_station(
    profile: AnyProfile, recipe: Recipe, config: BenchmarkConfig, *, with_valve_drivers: bool = False
) -> BenchmarkResult:
    """Benchmark a belt or a tray station. `with_valve_drivers` also times both drivers, on a simulated belt."""

    def measure_station() -> StationMeasurement:
        if not isinstance(profile, BeltProfile):
            return benchmark_tray(profile, recipe, config)
        measurement = benchmark_belt(profile, recipe, config)
        if not with_valve_drivers:
            return measurement
        config.report_progress("Timing the valve drivers")
        duration_s = min(_VALVE_RUN_FRACTION * config.duration_s, _MAX_VALVE_RUN_S)
        return replace(measurement, valve_drivers=benchmark_valve_drivers(profile, recipe, duration_s, config.warn))

    model_paths = [criterion.model for criterion in recipe.criteria]
    return _collect_result(measure_station, model_paths, profile.inference, config)


def benchmark_model(path: Path, inference: InferenceSettings, config: BenchmarkConfig) -> BenchmarkResult:
    """Benchmark the model file at `path` by itself."""
    return _collect_result(lambda: benchmark_inference(read_model(path), inference, config), [path], inference, config)


def _collect_result(
    measure: Callable[[], StationMeasurement],
    model_paths: list[Path],
    inference: InferenceSettings,
    config: BenchmarkConfig,
) -> BenchmarkResult:
    """Call `measure`, and add the system information, the GPU comparison and the assessment."""
    started_at = datetime.now().astimezone().isoformat(timespec="seconds")
    system = read_system_info(config.host)  # first, so that its load average excludes the benchmark itself
    measurement = measure()
    models = [read_model(path) for path in model_paths]
    gpu_comparison = None
    if models[0].card.kind == "photograph" and (gpu := select_gpu(inference.runtime, lambda _: None)):
        gpu_comparison = benchmark_gpu(gpu, read_model(model_paths[0], CropCard), inference.precision, config.warn)
    return BenchmarkResult(
        started_at=started_at,
        duration_s=config.duration_s,
        system=system,
        measurement=measurement,
        model=", ".join(f"{path.name} ({model.digest[:12]})" for path, model in zip(model_paths, models, strict=True)),
        gpu=gpu_comparison,
        passed=has_passed(measurement),
        warnings=build_warnings(measurement, system, config.duration_s),
        verdict=build_verdict(measurement),
    )
