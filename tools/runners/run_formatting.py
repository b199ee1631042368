"""Terminal tables for the results of belt, tray and offline runs."""

from collections import Counter

from rich.table import Table

from seedline.edge.reports.formatting import format_percent
from seedline.tools.output.terminal import build_key_value_table
from seedline.tools.runners.run_summary import BeltRunResult, MachineSummary, SortResult, TrayRunResult


def format_run_result(result: SortResult | BeltRunResult | TrayRunResult) -> Table:
    """Format `result` as a table for the terminal."""
    if isinstance(result, TrayRunResult):
        rows = [*_format_tray_rows(result), *_format_purity_rows(result)]
    elif isinstance(result, BeltRunResult):
        rows = [*_format_sorting_rows(result.sorting), *_format_belt_rows(result), *_format_purity_rows(result.sorting)]
    else:
        rows = [*_format_sorting_rows(result), *_format_purity_rows(result)]
    return build_key_value_table(rows)


def _format_sorting_rows(result: SortResult) -> list[tuple[str, str]]:
    rows = [
        ("Runtime", result.runtime),
        ("Seeds", f"{result.seed_count:,} in {result.elapsed_s:.2f} s, {result.seeds_per_s:,.0f} a second"),
        *_format_verdict_rows(result),
        ("Belt speed", f"{result.belt_speed_mm_s:,.0f} mm/s"),
        ("Aim", f"±{result.lateral_uncertainty_mm:.2f} mm and ±{result.arrival_uncertainty_ms:.2f} ms at the valves"),
        ("Color correction", result.correction.format_summary()),
    ]
    if count := result.duty_limited_count:
        rows.append(("Not ejected", f"{count:,} rejects met a valve at its duty limit. Feed more slowly."))
    return rows


def _format_belt_rows(result: BeltRunResult) -> list[tuple[str, str]]:
    rows = [
        _format_state_row(result.machine),
        ("Frames", f"{result.sorting.frame_count:,} sorted, {result.dropped_frame_count:,} dropped"),
        ("Exposure to pulse", ", ".join(f"{name} {value:.1f} ms" for name, value in result.latency_ms.items())),
        ("Pulses", f"{result.fired_pulse_count:,} fired, {result.late_pulse_count:,} too late"),
    ]
    if missed := result.machine.disposition_counts["missed"]:
        rows.append(("Missed", f"{missed:,} of the rejects got no air, and are in the accept bin"))
    if uninspected_s := result.machine.uninspected_s:
        rows.append(("Uninspected", f"{uninspected_s:.2f} s, in which seed may have passed without a verdict"))
    return rows


def _format_tray_rows(result: TrayRunResult) -> list[tuple[str, str]]:
    rows = [
        ("Runtime", result.runtime),
        ("Seeds", f"{result.seed_count:,} in {result.elapsed_s:.1f} s, {result.seeds_per_s:.2f} a second"),
        *_format_verdict_rows(result),
        _format_state_row(result.machine),
        ("Carrier", f"{result.step_count:,} steps, {result.empty_pocket_count:,} pockets empty"),
    ]
    for name, sensor in result.sensors.items():
        text = f"{sensor.measurement_count:,} measurements, {sensor.invalid_count:,} invalid"
        if sensor.measurement_count:
            latency_ms = sensor.verdict_latency_ms
            text += f"; verdicts {latency_ms['p50']:.0f} ms after the laser, {latency_ms['worst']:.0f} ms at worst"
        rows.append((name.capitalize(), text))
    if missed := result.machine.disposition_counts["missed"]:
        rows.append(("Missed", f"{missed:,} seeds reached the gate while it was open, and may be in the accept bin"))
    return rows


def _format_state_row(machine: MachineSummary) -> tuple[str, str]:
    return "State", ", ".join([machine.state, *machine.alarm_titles])


def _format_verdict_rows(result: SortResult | TrayRunResult) -> list[tuple[str, str]]:
    counts = Counter(result.reason_counts).most_common()
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts if reason != "good")
    rejected = f"{result.rejected_count:,}"
    return [("Accepted", f"{result.accepted_count:,}"), ("Rejected", f"{rejected}: {reasons}" if reasons else rejected)]


def _format_purity_rows(result: SortResult | TrayRunResult) -> list[tuple[str, str]]:
    if (bins := result.bins) is None:
        removal = format_percent(result.expected_off_type_removal)
        loss = format_percent(result.expected_good_loss)
        return [("Expected", f"{removal} of off-types and {loss} of good seed rejected, by held-out scores")]
    purity = f"{format_percent(bins.purity_in)} in, {format_percent(bins.purity_out)} out"
    removal = format_percent(bins.off_type_removal)
    return [
        ("Purity", f"{purity}, counted in the simulated bins"),
        ("Reject bin", f"{removal} of the off-types, {format_percent(bins.good_loss)} of the good seed"),
    ]
