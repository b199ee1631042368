"""The verdict, warnings and summary rows of a benchmark, shared by the terminal and HTML reports."""

import math

from seedline.edge.reports.formatting import format_count
from seedline.tools.bench.belt.rate_search import MAX_UTILIZATION
from seedline.tools.bench.results import (
    BeltMeasurement,
    BenchmarkResult,
    DishMeasurement,
    LatencySummary,
    RateSearch,
    ResourceUsage,
    StationMeasurement,
    SystemInfo,
    TrayMeasurement,
)

_NOTABLE_VALVE_DUTY = 0.02
_MIN_SAMPLE_COUNTS = {"p99": 1_000, "p99.9": 10_000}  # so that ten samples exceed the percentile
_MAX_LOAD_PER_CORE = 0.75
_MAX_DISH_COUNT_ERROR = 0.2  # relative
_RATE_LIMIT_DESCRIPTIONS = {
    "belt": "which fills the belt",
    "valves": "which is the limit of the valves",
    "computer": "and above that it missed deadlines or had too little time to spare",
}


def has_passed(measurement: StationMeasurement) -> bool:
    """Return whether this computer ran the line as configured."""
    if isinstance(measurement, BeltMeasurement):
        return not _explain_belt_failure(measurement)
    return not (isinstance(measurement, TrayMeasurement) and measurement.missed_deadline_count)


def build_verdict(measurement: StationMeasurement) -> list[str]:
    """Return the conclusion as a headline followed by explanatory sentences."""
    if isinstance(measurement, BeltMeasurement):
        return _build_belt_verdict(measurement)
    if isinstance(measurement, TrayMeasurement):
        return _build_tray_verdict(measurement)
    if isinstance(measurement, DishMeasurement):
        total = measurement.stages_ms["file to count"]
        return [
            f"This device counts a dish in {total.p50 / 1e3:.2f} s.",
            f"The slowest took {total.worst / 1e3:.2f} s. It can count {3.6e6 / total.p50:,.0f} dishes an hour.",
        ]
    return [
        f"This device classifies {measurement.seeds_per_s:,} seeds a second with this model.",
        "That is inference alone. Pass a machine profile and a recipe to benchmark the whole line.",
    ]


def build_warnings(measurement: StationMeasurement, system: SystemInfo, duration_s: float) -> list[str]:
    """Return the conditions that make `measurement` less reliable, each as a sentence."""
    warnings = []
    if not all(_has_enough_samples(summary, "p99.9") for summary in measurement.latency_summaries.values()):
        warning = "* Too few samples: a p99 needs 1,000 and a p99.9 needs 10,000."
        if isinstance(measurement, BeltMeasurement):
            required_s = math.ceil(_MIN_SAMPLE_COUNTS["p99.9"] / measurement.realtime_fps)
            if duration_s < required_s:
                warning += f" --seconds {required_s} gives that many frames."
        warnings.append(warning)
    if system.load_per_core > _MAX_LOAD_PER_CORE:
        warnings.append("Other programs were keeping this computer busy. Stop them, and measure again.")
    if isinstance(measurement, BeltMeasurement):
        warnings += _build_belt_warnings(measurement, system)
    elif isinstance(measurement, TrayMeasurement) and measurement.assumed_step_ms:
        warnings.append(
            f"The carrier was not moved. A step is assumed to take {measurement.assumed_step_ms:g} ms, "
            "plus gate_ms and fall_ms."
        )
    elif isinstance(measurement, DishMeasurement):
        detected_count = measurement.detected_seed_count
        if abs(detected_count / measurement.rendered_seed_count - 1) > _MAX_DISH_COUNT_ERROR:
            warnings.append(
                f"The model detected {detected_count} of {measurement.rendered_seed_count} synthetic seeds, "
                "so its time on real dishes may differ."
            )
    return warnings


def build_setup_rows(result: BenchmarkResult) -> list[tuple[str, str]]:
    """Return labelled rows that describe the computer, the model and the load."""
    system = result.system
    measurement = result.measurement
    rows = [
        ("Computer", system.computer),
        ("Power mode", system.power_mode),
        ("Clocks", system.clocks),
        ("Versions", ", ".join(f"{name} {version}" for name, version in system.versions.items())),
        ("Model", result.model),
        ("Runtime", measurement.runtime),
        ("Load", measurement.load),
    ]
    if isinstance(measurement, BeltMeasurement):
        link = measurement.link
        rows.append(("Link", f"{link.name}, which needs {link.lead_time_ms:.2f} ms of lead time"))
    return [(label, value) for label, value in rows if value]


def build_result_rows(measurement: StationMeasurement) -> list[tuple[str, str]]:
    """Return labelled rows with the throughput, the missed deadlines and the resource usage."""
    rows = []
    if isinstance(measurement, BeltMeasurement):
        rows += _build_belt_rows(measurement)
    elif isinstance(measurement, TrayMeasurement):
        for name, sensor in measurement.sensors.items():
            failures = f"{sensor.invalid_count} invalid, {format_count(sensor.dropped_frame_count, 'frame')} dropped"
            rows.append((name.capitalize(), f"{format_count(sensor.group_count, 'measurement')}, {failures}"))
    return rows + _build_resource_rows(measurement.resources)


def format_percentile(summary: LatencySummary, percentile: str) -> str:
    """Format one percentile of `summary`, followed by `*` if it has too few samples."""
    marker = "\N{NO-BREAK SPACE}" if _has_enough_samples(summary, percentile) else "*"
    return f"{summary.percentiles[percentile]:,.2f}{marker}"


def _has_enough_samples(summary: LatencySummary, percentile: str) -> bool:
    return summary.sample_count >= _MIN_SAMPLE_COUNTS.get(percentile, 0)


def _explain_belt_failure(belt: BeltMeasurement) -> list[str]:
    """Return why the line did not run as configured, or an empty list if it did."""
    if reason := belt.limits.rejection_reason:
        return ["This device cannot run this line.", f"`seedline run` would refuse it: {reason}"]
    cpu_fraction = belt.utilization.cpu_fraction
    overload = f"It was busy for {cpu_fraction:.0%} of the time, and the limit is {MAX_UTILIZATION:.0%}."
    if missed_count := belt.missed_deadline_count:
        sentences = [f"This device missed {format_count(missed_count, 'deadline')}."]
        if cpu_fraction > MAX_UTILIZATION:
            sentences.append(overload)
        elif belt.late_pulse_count == missed_count and "modbus-timed" not in belt.link.name:
            sentences.append("Pulses were lost to stalls or a busy link. `driver: modbus-timed` tolerates both.")
        return sentences
    if cpu_fraction > MAX_UTILIZATION:
        return ["This device has too little time to spare for this line.", overload]
    if belt.utilization.exceeds_max_duty:
        return [
            "The valves cannot keep up with this line.",
            "They reach ejector.max_duty, so some rejects get no pulse.",
            "Lower the feed rate, or use more valves or shorter pulses.",
        ]
    return []


def _build_belt_verdict(belt: BeltMeasurement) -> list[str]:
    sentences = _explain_belt_failure(belt) or ["This device can run this line."]
    sentences += map(_describe_rate_search, belt.rate_searches)
    if has_passed(belt) and belt.rate_searches:
        search = belt.rate_searches[0]  # at the profile's belt speed
        if search.limited_by == "computer" and search.seeds_per_s < belt.realtime_seeds_per_s:
            sentences.append(
                f"The trials did not reach this line's {belt.realtime_seeds_per_s:,} seeds a second, so the margin "
                "is small. Run the benchmark for several minutes before you rely on it."
            )
    limits = belt.limits
    if rejected := limits.rejected_speed:
        sentences.append(f"{rejected.speed_mm_s:,} mm/s is too fast: {rejected.reason}.")
    speed_limit = "It supports no belt"
    if limits.max_speed_mm_s:
        speed_limit = f"The fastest belt that it supports is {limits.max_speed_mm_s:,} mm/s"
    distance_limit = "no valve distance is enough"
    if limits.min_distance_mm:
        distance_limit = f"the shortest valve distance is {limits.min_distance_mm:,} mm"
    sentences.append(
        f"{speed_limit} with the valves at {belt.distance_mm:g} mm, "
        f"and {distance_limit} at {belt.speed_mm_s:,.0f} mm/s."
    )
    return sentences


def _describe_rate_search(search: RateSearch) -> str:
    conditions = f"In trials of {search.trial_s:.3g} s at {search.speed_mm_s:,.0f} mm/s"
    if not search.seeds_per_s:
        lowest_rate = min(trial.seeds_per_s for trial in search.trials)
        return f"{conditions} it failed at every rate, down to {lowest_rate:,.0f} seeds a second."
    limit = _RATE_LIMIT_DESCRIPTIONS[search.limited_by]
    text = f"{conditions} it missed no deadline up to {search.seeds_per_s:,.0f} seeds a second, {limit}."
    if search.valve_duty > _NOTABLE_VALVE_DUTY:
        text += f" The valves are then open {search.valve_duty:.0%} of the time, and eject about that much good seed."
    return text


def _build_tray_verdict(tray: TrayMeasurement) -> list[str]:
    sentences = ["This device can run this station." if has_passed(tray) else "Some measurements were invalid."]
    sentences += [sensor.invalid_reason for sensor in tray.sensors.values() if sensor.invalid_reason]
    if tray.seeds_per_s:
        sentences.append(
            f"With every pocket filled it sorts about {3600 * tray.seeds_per_s:,.0f} seeds an hour, "
            f"and waits for the computer {tray.compute_fraction:.0%} of the time."
        )
    return sentences


def _build_belt_warnings(belt: BeltMeasurement, system: SystemInfo) -> list[str]:
    warnings = []
    if not system.has_real_time_priority:
        warnings.append("Real-time priority was not allowed. The service has it, so its tail latency may be lower.")
    if not belt.realtime_seed_count:
        warnings.append("The recording showed no seeds. Use --seeds-per-s for synthetic ones.")
    if not belt.readout_ms:
        warnings.append(
            "The camera's readout time was assumed to be 0. Set camera.latency_ms: "
            f"each millisecond can add {belt.speed_mm_s / 1e3:.2g} mm to the shortest valve distance."
        )
    return warnings


def _build_belt_rows(belt: BeltMeasurement) -> list[tuple[str, str]]:
    realtime_rates = f"{belt.realtime_seeds_per_s:,} seeds and {belt.realtime_fps:g} frames a second"
    deadlines = (
        f"{belt.late_seed_count:,} of {belt.realtime_seed_count:,} seeds, "
        f"{belt.late_pulse_count:,} of {belt.pulse_count:,} pulses, {belt.dropped_frame_count:,} frames dropped"
    )
    if belt.min_slack_ms is not None:
        deadlines += f"; minimum slack {belt.min_slack_ms:.1f} ms"
    return [
        ("Offline", f"{belt.seeds_per_s:,} seeds and {belt.frames_per_s:,} frames a second"),
        ("In real time", f"{realtime_rates}, busy for {belt.utilization.cpu_fraction:.0%} of the time"),
        ("Missed deadlines", deadlines),
        ("Valves", f"open for {belt.utilization.valve_duty:.1%} of the time"),
    ]


def _build_resource_rows(resources: ResourceUsage) -> list[tuple[str, str]]:
    rows = dict.fromkeys(("Memory", "Temperature", "Power"), "not reported")
    if memory := resources.memory_mb:
        rows["Memory"] = f"{memory.maximum:,.0f} MB"
    if temperature := resources.temperature_c:
        rows["Temperature"] = f"{temperature.samples[0]:.0f} °C at first, {temperature.maximum:.0f} °C at most"
    if power := resources.power_w:
        rows["Power"] = f"{power.mean:.1f} W on average, {power.maximum:.1f} W at most"
    return list(rows.items())
