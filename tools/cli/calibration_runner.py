"""Runs the calibration procedures at a terminal, for `seedline calibrate`."""

import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import typer

from seedline.calibration import procedures, self_test
from seedline.calibration.procedures import CalibrationResult
from seedline.calibration.profile_editor import is_tray_profile
from seedline.calibration.speckle_procedure import calibrate_speckle
from seedline.calibration.technician import CancelledError
from seedline.models.errors import InputError
from seedline.models.io.output import (
    check_outputs_distinct,
    create_empty_directory,
    open_binary_output,
    open_json_output,
)
from seedline.tools.cli.terminal_technician import PassiveTechnician, TerminalTechnician
from seedline.tools.config_files import DEMO_RECIPE
from seedline.tools.output.terminal import build_key_value_table, console, print_warning
from seedline.tools.reports.service_report import render_service_report


def run_calibration(
    profile_path: Path, recipe_path: Path | None, step_names: Sequence[str], json_path: Path | None, *, unattended: bool
) -> int:
    """Calibrate a belt or a tray station, and return the exit status."""
    check_outputs_distinct([json_path], [profile_path, recipe_path])
    with open_json_output(json_path) as write_json, _open_technician(unattended=unattended) as technician:
        if "speckle" in step_names or (not step_names and is_tray_profile(profile_path)):
            result = calibrate_speckle(profile_path, technician, render_report=render_service_report)
        else:
            result = procedures.calibrate_belt(
                profile_path, recipe_path, technician, render_report=render_service_report, step_names=step_names
            )
        write_json(_serialize_result(result))
    console.print(
        f"\nSaved. To undo it: seedline calibrate rollback {profile_path}" if result.saved else "\nNothing was saved."
    )
    return _print_summary(result)


def run_drift_check(profile_path: Path, json_path: Path | None, *, unattended: bool) -> int:
    """Check a belt for drift, and return the exit status."""
    check_outputs_distinct([json_path], [profile_path])
    with open_json_output(json_path) as write_json, _open_technician(unattended=unattended) as technician:
        result = procedures.check_drift(profile_path, technician, render_report=render_service_report)
        write_json(_serialize_result(result))
    console.print()
    return _print_summary(result)


def run_rollback(profile_path: Path, *, unattended: bool) -> None:
    """Offer to restore the previous version of the profile."""
    with _open_technician(unattended=unattended) as technician:
        console.print(
            "Rolled back." if procedures.roll_back_profile(profile_path, technician) else "Nothing was changed."
        )


def write_target(profile_path: Path, output_path: Path) -> None:
    """Write the machine's calibration target as a PDF."""
    check_outputs_distinct([output_path], [profile_path])
    if output_path.suffix.lower() != ".pdf":
        raise InputError(f"{output_path}: the target is a PDF. Give a name that ends in .pdf.")
    pdf = procedures.render_target_pdf(profile_path)
    with open_binary_output(output_path) as file:
        file.write(pdf)
    console.print(f"Print {output_path} at 100%, on matt paper. Measure its line before you trim it to fit the belt.")


def run_self_test(
    seed: int, spread_ms: float, output_directory: Path | None, json_path: Path | None, *, chute_sensor: bool
) -> int:
    """Calibrate a simulated machine with faults drawn from the random `seed`, and return the exit status."""
    if output_directory:
        create_empty_directory(output_directory)
    document = self_test.generate_faulty_profile(seed, chute_sensor=chute_sensor, spread_ms=spread_ms)
    with open_json_output(json_path) as write_json, tempfile.TemporaryDirectory() as scratch_directory:
        directory = output_directory or Path(scratch_directory)
        result = self_test.run_self_test(document, directory, DEMO_RECIPE, PassiveTechnician(), render_service_report)
        write_json({"seed": seed, "chute_sensor": chute_sensor, "spread_ms": spread_ms, **result.to_json()})
    _print_self_test_result(result)
    return 0 if result.passed else 1


def _print_self_test_result(result: self_test.SelfTestResult) -> None:
    lot = result.lot
    calibration = result.calibration
    rows = {
        "Scale error": f"{result.scale_error:.3%} (target {self_test.MAX_SCALE_ERROR:.1%})",
        "Position error": f"{lot.position_error_mm:.2f} mm (target {self_test.MAX_POSITION_ERROR_MM:g})",
        "Timing error": f"{lot.timing_error_ms:.2f} ms (target {self_test.MAX_TIMING_ERROR_MS:g})",
        "Faulty valves": f"{_format_faults(result.detected_faults)} (actual: {_format_faults(result.true_faults)})",
        "Ejected": f"{lot.marked_ejected_fraction:.2%} of {lot.marked_seed_count} marked seeds in working lanes "
        f"(target {self_test.MIN_EJECTED_FRACTION:.1%})",
        "Effort": f"{calibration.test_seed_count:,} test seeds, {calibration.manual_count_total} manual counts",
    }
    console.print("\nCompared with the simulated machine's ground truth", style="bold")
    console.print(build_key_value_table(rows.items()))
    console.print("Every target was met." if result.passed else "A target was missed.")


def _format_faults(faults: self_test.FaultyValves) -> str:
    dead, swapped = (", ".join(map(str, lanes)) or "none" for lanes in faults)
    return f"dead {dead}; swapped {swapped}"


@contextmanager
def _open_technician(*, unattended: bool) -> Iterator[TerminalTechnician]:
    """Yield a terminal technician. SIGTERM and SIGHUP are handled like Ctrl-C, so that every device is closed."""
    signals = (signal.SIGTERM, signal.SIGHUP)
    previous_handlers = [signal.signal(signal_number, signal.default_int_handler) for signal_number in signals]
    with tempfile.TemporaryDirectory(prefix="seedline-") as figure_directory:
        technician = TerminalTechnician(Path(figure_directory), unattended=unattended)
        try:
            yield technician
        except (CancelledError, KeyboardInterrupt) as error:
            print_warning(f"\nStopped, with every output off. {error}".rstrip())
            raise typer.Exit(1) from None
        finally:
            technician.stop_live_display()
            for signal_number, handler in zip(signals, previous_handlers, strict=True):
                signal.signal(signal_number, handler)


def _print_summary(result: CalibrationResult) -> int:
    """Print the failed steps and the report's path, and return the exit status."""
    failed_titles = [step_result.step.title for step_result in result.step_results if not step_result.passed]
    console.print(f"Failed: {', '.join(failed_titles)}." if failed_titles else "Every check passed.")
    console.print(f"Report: {result.report_path}")
    return 0 if result.passed else 1


def _serialize_result(result: CalibrationResult) -> dict[str, object]:
    """Return `result` with the released keys of `calibrate --json`."""
    return {
        "passed": result.passed,
        "saved": result.saved,
        "report": str(result.report_path),
        "test_seeds": result.test_seed_count,
        "manual_counts": result.manual_count_total,
        "checks": [
            {"step": step_result.step.name, **check.to_json(), "advice": "" if check.passed else check.remedy}
            for step_result in result.step_results
            for check in step_result.checks
        ],
    }
