"""The belt benchmark: an offline run, a real-time run, the layout limits and the rate search."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from seedline.edge.belt.scene_builder import PREVIEW_FRAME_COUNT
from seedline.edge.settings.belt import BeltProfile
from seedline.edge.settings.recipe import Recipe
from seedline.tools.bench.belt.harness import BenchmarkHarness
from seedline.tools.bench.belt.limits import LayoutChecker, create_busy_frame_timer
from seedline.tools.bench.belt.rate_search import ATTEMPT_COUNT, MAX_UTILIZATION, search_max_rate
from seedline.tools.bench.belt.realtime_run import STAGES, STEP_DURATION, RealtimeRunStatistics
from seedline.tools.bench.belt.synthetic_frames import SyntheticFrames
from seedline.tools.bench.config import BenchmarkConfig
from seedline.tools.bench.results import (
    SCHEDULING_LATENCY,
    VALVE_LATENCY,
    BeltMeasurement,
    LineUtilization,
    LinkInfo,
    RateSearch,
    RateTrial,
)
from seedline.tools.bench.system_info import ResourceMonitor

_OFFLINE_RUN_FRACTION = 0.1  # of the real-time run's duration
_MAX_OFFLINE_RUN_S = 5
_TRIAL_FRACTION = 0.15  # of the real-time run's duration
_MAX_TRIAL_S = 60
_STARTUP_MARGIN = 1.1  # `seedline run` times its first frames, which may hold as many seeds as a trial's
_MIN_SECOND_SEARCH_RATIO = 1.2  # of the fastest belt to the profile's speed


def benchmark_belt(profile: BeltProfile, recipe: Recipe, config: BenchmarkConfig) -> BeltMeasurement:
    """Measure the belt pipeline on this computer. No real valve is operated."""
    with ExitStack() as stack:
        harness = BenchmarkHarness(profile, recipe, config, stack)
        measurement = _measure_configured_line(harness, profile, config)
        config.report_progress("Searching for the highest seed rate")
        searches = [_search_at_speed(harness, profile, measurement.speed_mm_s, config)]
        max_speed_mm_s = measurement.limits.max_speed_mm_s or 0
        if searches[0].limited_by == "belt" and max_speed_mm_s > _MIN_SECOND_SEARCH_RATIO * measurement.speed_mm_s:
            searches.append(_search_at_speed(harness, profile, max_speed_mm_s, config))
    return replace(measurement, rate_searches=searches)


def _measure_configured_line(
    harness: BenchmarkHarness, profile: BeltProfile, config: BenchmarkConfig
) -> BeltMeasurement:
    frames, source = _select_frames(harness, profile, config)
    offline = harness.run_offline(frames, min(_OFFLINE_RUN_FRACTION * config.duration_s, _MAX_OFFLINE_RUN_S))
    config.report_progress(f"Sorting in real time for {config.duration_s:g} s")
    with ResourceMonitor(config.host, config.duration_s, frames.belt_image.nbytes if frames else 0) as monitor:
        run = harness.run_realtime(frames, config.duration_s)

    sorter = harness.create_sorter(frames)
    scene = sorter.scene
    timings = run.timings
    slow_frame_s = timings.merge_slices(SCHEDULING_LATENCY).compute_percentile_s(99.9) - profile.camera.delivery_delay_s
    stall_s = max(slow_frame_s - timings.merge_slices(STEP_DURATION).compute_percentile_s(50), 0)
    timer = create_busy_frame_timer(frames.render_first_frames(PREVIEW_FRAME_COUNT) if frames else harness.preview)
    seeds_per_s = run.seed_count / run.duration_s
    config.report_progress("Testing the fastest belt and the shortest valve distance")
    checker = LayoutChecker(profile, sorter, timer, stall_s, slow_frame_s)
    limits = checker.find_limits(partial(_try_layout, harness, config, seeds_per_s))

    size = f"{scene.geometry.shape[1]}x{scene.geometry.shape[0]}"
    return BeltMeasurement(
        runtime=sorter.loaded_recipe.runtime.name,
        load=f"{size} at {scene.fps:g} frames a second and {scene.speed_mm_s:,.0f} mm/s, {source}",
        speed_mm_s=scene.speed_mm_s,
        distance_mm=scene.distance_mm,
        seeds_per_s=round(offline.seed_count / offline.elapsed_s),
        frames_per_s=round(offline.frame_count / offline.elapsed_s),
        realtime_fps=scene.fps,
        realtime_seed_count=run.seed_count,
        realtime_seeds_per_s=round(seeds_per_s),
        readout_ms=profile.camera.latency_ms,
        dropped_frame_count=run.dropped_frame_count,
        late_seed_count=run.late_seed_count,
        pulse_count=run.pulse_count,
        late_pulse_count=run.late_pulse_count,
        missed_deadline_count=run.missed_deadline_count,
        min_slack_ms=round(1e3 * run.min_slack_s, 3) if run.seed_count else None,
        stages_ms=timings.summarize_stages(*STAGES),
        scheduling_latency_ms=timings.summarize_stage(SCHEDULING_LATENCY),
        valve_latency_ms=timings.summarize_stage(VALVE_LATENCY),
        plots=timings.build_plot_data(VALVE_LATENCY),
        link=LinkInfo(name=harness.link.name, lead_time_ms=round(1e3 * sorter.timing_budget.link.lead_time_s, 3)),
        limits=limits,
        utilization=_summarize_utilization(run, profile),
        resources=monitor.summarize_usage(),
    )


def _summarize_utilization(run: RealtimeRunStatistics, profile: BeltProfile) -> LineUtilization:
    return LineUtilization(
        cpu_fraction=round(run.cpu_fraction, 3),
        valve_duty=round(run.valve_duty, 4),
        # A slow valve's duty window can be longer than the run, so the mean duty is checked too.
        exceeds_max_duty=bool(run.unpulsed_reject_count) or run.valve_duty > profile.ejector.max_duty,
    )


def _select_frames(
    harness: BenchmarkHarness, profile: BeltProfile, config: BenchmarkConfig
) -> tuple[SyntheticFrames | None, str]:
    """Return synthetic frames, or None for the profile's recording, and the text for the result's `load`."""
    if profile.camera.driver == "file" and not config.seeds_per_s:
        return None, "recorded"
    renderer = harness.create_renderer(harness.create_sorter(None).scene.speed_mm_s)
    seeds_per_s = config.seeds_per_s or min(profile.simulation.seeds_per_s, renderer.max_seeds_per_s)
    if seeds_per_s > renderer.max_seeds_per_s:
        raise profile.make_error(
            "belt",
            f"its capacity is about {renderer.max_seeds_per_s:.0f} of these seeds a second. "
            "Lower --seeds-per-s, or increase belt.speed_mm_s.",
        )
    return renderer.render_frames(seeds_per_s), f"drawn with {seeds_per_s:,.0f} seeds a second"


def _compute_trial_s(config: BenchmarkConfig) -> float:
    return min(_TRIAL_FRACTION * config.duration_s, _MAX_TRIAL_S)


def _try_layout(
    harness: BenchmarkHarness, config: BenchmarkConfig, seeds_per_s: float, speed_mm_s: float, distance_mm: float
) -> bool:
    """Return whether a real-time trial passes with this belt speed and valve distance."""
    renderer = harness.create_renderer(speed_mm_s)
    frames = renderer.render_frames(min(seeds_per_s, renderer.max_seeds_per_s))
    trial_s = _compute_trial_s(config)
    runs = (harness.run_realtime(frames, trial_s, distance_mm, is_trial=True) for _ in range(ATTEMPT_COUNT))
    return any(not run.missed_deadline_count and run.cpu_fraction <= MAX_UTILIZATION for run in runs)


def _search_at_speed(
    harness: BenchmarkHarness, profile: BeltProfile, speed_mm_s: float, config: BenchmarkConfig
) -> RateSearch:
    renderer = harness.create_renderer(speed_mm_s)
    trial_s = _compute_trial_s(config)

    def run_trial(seeds_per_s: float) -> RateTrial:
        frames = renderer.render_frames(seeds_per_s)
        run = harness.run_realtime(frames, trial_s, is_trial=True)
        timer = create_busy_frame_timer(frames.render_first_frames(PREVIEW_FRAME_COUNT))
        checker = LayoutChecker(profile, harness.create_sorter(frames), timer)
        return RateTrial(
            utilization=_summarize_utilization(run, profile),
            seeds_per_s=round(frames.seeds_per_s, 1),
            duration_s=round(run.duration_s, 3),
            seed_count=run.seed_count,
            missed_deadline_count=run.missed_deadline_count,
            rejection_reason=checker.find_rejection_reason(speed_mm_s, profile.ejector.distance_mm, _STARTUP_MARGIN),
            max_latency_ms=round(1e3 * run.timings.merge_slices(SCHEDULING_LATENCY).max_s, 3),
        )

    return search_max_rate(run_trial, renderer.max_seeds_per_s, speed_mm_s=speed_mm_s, trial_s=trial_s)
