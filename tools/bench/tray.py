"""The tray benchmark: the real sensor code and models, in real time on synthetic seeds. No device is opened."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from typing import Any

from seedline.edge.settings.recipe import Recipe
from seedline.edge.settings.tray import SimulatedCarrierSettings, TrayProfile
from seedline.edge.tray.classifiers import create_classifier_pool, load_classifiers
from seedline.edge.tray.sensors.base import InvalidMeasurementError, SensorReading
from seedline.models.errors import InputError
from seedline.tools.bench.config import BenchmarkConfig
from seedline.tools.bench.results import SensorTiming, TrayMeasurement
from seedline.tools.bench.stage_timings import StageTimings
from seedline.tools.bench.synthetic_sensors import SyntheticSensor, build_synthetic_sensor
from seedline.tools.bench.system_info import ResourceMonitor

_STAGES = ("frame", "measuring", "analysis", "classify", "verdict")  # part of the JSON format
_MAX_INVALID_ATTEMPTS = 3
_MAX_IDLE_S = 1  # a longer idle time does not slow the CPU's wake-up any further

_BatchSubmitter = Callable[[list[SensorReading]], Iterable[Future[Any]]]


def benchmark_tray(profile: TrayProfile, recipe: Recipe, config: BenchmarkConfig) -> TrayMeasurement:
    """Time each sensor that `recipe` uses, and derive the station's rate."""
    carrier_keys = profile.carrier.model_dump(include=set(SimulatedCarrierSettings.model_fields), by_alias=True)
    carrier = SimulatedCarrierSettings.model_validate(carrier_keys | {"driver": "simulated"})
    timings = StageTimings(config.duration_s)
    results: dict[str, SensorTiming] = {}
    with (
        closing(load_classifiers(profile.model_copy(update={"carrier": carrier}), recipe, config.warn)) as classifiers,
        create_classifier_pool() as pool,
    ):
        thresholds = classifiers.compute_thresholds(recipe.good_loss)
        sensors = {
            name: build_synthetic_sensor(profile, name, classifier.card)
            for name, classifier in classifiers.by_sensor.items()
        }
        frame_bytes = sum(sensor.frame_bytes for sensor in sensors.values())

        def submit_batches(name: str, readings: list[SensorReading]) -> Iterable[Future[Any]]:
            return classifiers.by_sensor[name].submit_batches(readings, thresholds[name], pool)

        with ResourceMonitor(config.host, config.duration_s, frame_bytes) as monitor:
            for name, sensor in sensors.items():
                config.report_progress(f"Timing the {name} sensor")
                timer = _SensorTimer(name, sensor, partial(submit_batches, name), timings)
                results[name] = timer.time_groups(config.duration_s / len(sensors))

    step_s = (carrier.step_ms + carrier.gate_ms + carrier.fall_ms) / 1e3
    has_valid_results = all(result.pocket_s for result in results.values())
    pocket_s = step_s + sum(result.pocket_s or 0 for result in results.values())
    return TrayMeasurement(
        runtime=classifiers.build_criteria(thresholds).runtime,
        load="; ".join(sensor.load for sensor in sensors.values()),
        sensors=results,
        step_ms=round(1e3 * step_s, 1),
        assumed_step_ms=None if profile.is_simulated else carrier.step_ms,
        seeds_per_s=round(1 / pocket_s, 3) if has_valid_results else 0,
        compute_fraction=round(sum(result.compute_s for result in results.values()) / pocket_s, 3),
        dropped_frame_count=sum(result.dropped_frame_count for result in results.values()),
        missed_deadline_count=sum(result.invalid_count for result in results.values()),
        stages_ms=timings.summarize_stages(*(f"{name} {stage}" for name in results for stage in _STAGES)),
        plots=timings.build_plot_data(*map(_get_plotted_stage, results)),
        resources=monitor.summarize_usage(),
    )


def _get_plotted_stage(sensor_name: str) -> str:
    return "speckle frame" if sensor_name == "speckle" else f"{sensor_name} verdict"


class _SensorTimer:
    """Measures and classifies groups of pockets with one sensor, and adds the durations to `timings`."""

    def __init__(
        self, name: str, synthetic: SyntheticSensor, submit_batches: _BatchSubmitter, timings: StageTimings
    ) -> None:
        self._name = name
        self._synthetic = synthetic
        self._submit_batches = submit_batches
        self._timings = timings

    def time_groups(self, duration_s: float) -> SensorTiming:
        """Time complete groups for at least `duration_s`, and until one is valid or several have been invalid."""
        sensor = self._synthetic.sensor
        settings = self._synthetic.settings
        group_count = 0
        seed_count = 0
        invalid_count = 0
        invalid_reason = None
        with closing(sensor):
            sensor.open()
            end_s = time.monotonic() + duration_s
            while time.monotonic() < end_s or not (group_count or invalid_count >= _MAX_INVALID_ATTEMPTS):
                time.sleep(min(settings.settle_s, _MAX_IDLE_S))
                try:
                    seed_count += self._time_group()
                    group_count += 1
                except InvalidMeasurementError as error:
                    invalid_count += 1
                    invalid_reason = str(error)
        dropped_frame_count = self._synthetic.camera.dropped_frame_count
        if not (group_count or dropped_frame_count):
            raise InputError(f"The {self._name} model cannot be timed on synthetic seeds. {invalid_reason}")
        acquisition_s = self._timings.merge_slices(f"{self._name} measuring").compute_percentile_s(50)
        verdict_s = self._timings.merge_slices(f"{self._name} verdict").compute_percentile_s(50)
        group_s = settings.settle_s + acquisition_s + verdict_s
        return SensorTiming(
            group_count=group_count,
            seed_count=seed_count,
            invalid_count=invalid_count,
            invalid_reason=invalid_reason,
            dropped_frame_count=dropped_frame_count,
            pocket_s=round(group_s / settings.pocket_count, 4) if group_count else None,
            compute_s=round(verdict_s / settings.pocket_count, 5),
        )

    def _time_group(self) -> int:
        """Measure and classify one group of full pockets, and return the number of seeds."""
        name = self._name
        camera = self._synthetic.camera
        started_s = time.monotonic()
        laser_states = self._synthetic.sensor.measure_pockets([True] * self._synthetic.settings.pocket_count)
        is_laser_on = False
        acquired_s = 0.0
        camera.start_counting(started_s)
        try:
            while True:
                was_laser_on = is_laser_on
                is_laser_on = next(laser_states)
                if name == "speckle" and was_laser_on:
                    stages = self._timings.get_slice(camera.last_exposed_s)
                    stages["speckle frame"].add_sample(time.monotonic() - camera.last_exposed_s)
                elif was_laser_on:
                    acquired_s = time.monotonic()
        except StopIteration as stop:
            readings = [entry for entry in stop.value if isinstance(entry, SensorReading)]
        analysed_s = time.monotonic()
        acquired_s = max(acquired_s, camera.last_exposed_s)
        if not readings:
            raise InvalidMeasurementError("No seed was detected in the synthetic image.")
        for batch in self._submit_batches(readings):
            batch.result()
        done_s = time.monotonic()
        stages = self._timings.get_slice(done_s)
        stages[f"{name} measuring"].add_sample(acquired_s - started_s)
        stages[f"{name} analysis"].add_sample(analysed_s - acquired_s)
        stages[f"{name} classify"].add_sample(done_s - analysed_s)
        stages[f"{name} verdict"].add_sample(done_s - acquired_s)
        return len(readings)
