"""A self-test of calibration on a simulated machine with hidden faults (`seedline calibrate rehearse`).

After calibration the real pipeline sorts a verification lot, and its pulses are compared with each seed's true path.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from seedline.calibration.procedures import CalibrationResult, calibrate_belt
from seedline.calibration.report import ReportRenderer
from seedline.calibration.simulated_technician import MARKED_LABEL
from seedline.calibration.technician import Technician
from seedline.edge.belt.factory import open_belt_machine
from seedline.edge.belt.pipeline.verdicts import Verdict
from seedline.edge.gateway.actions import MachineAction
from seedline.edge.gateway.messages import MachineRequest
from seedline.edge.request_handler import RequestHandler
from seedline.edge.settings.belt import BeltProfile
from seedline.edge.settings.recipe import Recipe
from seedline.edge.settings.yaml_loader import load_document
from seedline.edge.supervision.state_machine import AT_REST_STATES
from seedline.hardware.clock import VirtualClock
from seedline.hardware.sim.belt.world import BeltLayout, SeedArrival

MAX_SCALE_ERROR = 0.003
MAX_POSITION_ERROR_MM = 0.3
MAX_TIMING_ERROR_MS = 0.2
MIN_EJECTED_FRACTION = 0.995
_VALVE_COUNT = 20
_PITCH_MM = 4.0
_ACROSS_PX = 320
_MM_PER_PX = 0.15
_SPEED_MM_S = 1000.0
_DISTANCE_MM = 120.0
_LOT_DURATION_S = 12.0
_LOT_SEEDS_PER_S = 200.0
_LOT_MARKED_FRACTION = 0.4
_MIN_LANE_FRACTION = 0.025  # of the marked seeds; a lane at the image's edge may have too few to measure


class FaultyValves(NamedTuple):
    """The lanes with a dead valve, and those wired to another lane's output."""

    dead: list[int]
    swapped: list[int]


@dataclass(frozen=True, slots=True)
class LotAccuracy:
    """The aiming errors and ejection rates of the verification lot. Marked seeds in dead lanes are excluded."""

    across_error_mm: float  # the median of the worst lane
    along_error_mm: float
    timing_error_ms: float  # the median of the worst lane
    marked_seed_count: int
    marked_ejected_fraction: float
    good_ejected_fraction: float

    @property
    def position_error_mm(self) -> float:
        """The larger of the errors across and along the belt."""
        return max(self.across_error_mm, self.along_error_mm)


@dataclass(frozen=True, slots=True)
class SelfTestResult:
    """A calibration compared with the ground truth of the simulated machine."""

    calibration: CalibrationResult
    scale_error: float  # relative
    lot: LotAccuracy
    detected_faults: FaultyValves
    true_faults: FaultyValves
    machine_time_s: float

    @property
    def passed(self) -> bool:
        """Whether every accuracy target was met and the faulty valves were identified exactly."""
        return (
            self.scale_error <= MAX_SCALE_ERROR
            and self.lot.position_error_mm <= MAX_POSITION_ERROR_MM
            and self.lot.timing_error_ms <= MAX_TIMING_ERROR_MS
            and self.detected_faults == self.true_faults
            and self.lot.marked_ejected_fraction >= MIN_EJECTED_FRACTION
        )

    def to_json(self) -> dict[str, object]:
        """Return the result with the released keys of `calibrate rehearse --json`."""
        return {
            "scale_error": self.scale_error,
            "position_error_mm": self.lot.position_error_mm,
            "timing_error_ms": self.lot.timing_error_ms,
            "across_error_mm": self.lot.across_error_mm,
            "along_error_mm": self.lot.along_error_mm,
            "marked_seeds": self.lot.marked_seed_count,
            "marked_ejected": self.lot.marked_ejected_fraction,
            "good_lost": self.lot.good_ejected_fraction,
            "bad_valves_named": {"dead": self.detected_faults.dead, "swapped": self.detected_faults.swapped},
            "bad_valves_true": {"dead": self.true_faults.dead, "swapped": self.true_faults.swapped},
            "test_seeds": self.calibration.test_seed_count,
            "manual_counts": self.calibration.manual_count_total,
            "steps_failed": [result.step.name for result in self.calibration.step_results if not result.passed],
            "machine_time_s": self.machine_time_s,
            "passed": self.passed,
        }


def generate_faulty_profile(seed: int, *, chute_sensor: bool, spread_ms: float) -> dict[str, Any]:
    """Return a profile's YAML document with nominal values, and random ground truth in its `simulation` section."""
    rng = np.random.default_rng([seed, 2])

    def draw_uniform(low: float, high: float) -> float:
        return round(float(rng.uniform(low, high)), 4)

    mm_per_px = round(_MM_PER_PX * draw_uniform(0.8, 1.2), 5)
    width_mm = _ACROSS_PX * mm_per_px
    offset_mm = round((width_mm - _VALVE_COUNT * _PITCH_MM) / 2 + draw_uniform(-10, 10), 2)
    visible_lanes = range(int(-offset_mm // _PITCH_MM) + 1, int((width_mm - offset_mm) // _PITCH_MM))
    dead, first, second = rng.choice(visible_lanes, 3, replace=False).tolist()
    delays = rng.random(_VALVE_COUNT)
    delays_ms = spread_ms * ((delays - delays[visible_lanes].min()) / np.ptp(delays[visible_lanes])).clip(0, 1)
    ground_truth = {
        "random_seed": seed,
        "mm_per_px": mm_per_px,
        "skew_deg": draw_uniform(-3, 3),
        "distortion": draw_uniform(-0.06, -0.01),
        "speed_mm_s": round(_SPEED_MM_S * draw_uniform(0.85, 1.15), 1),
        "distance_mm": round(_DISTANCE_MM + draw_uniform(-10, 10), 2),
        "offset_mm": offset_mm,
        "response_ms": draw_uniform(0.5, 5),
        "dead": [dead],
        "wired_to": {first: second, second: first},
        "defocus_px": draw_uniform(0.3, 2.2),
        "brightness": draw_uniform(0.75, 1.2),
        "tint_bgr": [draw_uniform(0.8, 1), 1.0, draw_uniform(0.8, 1)],
        "black_level": int(rng.integers(0, 10)),
        "chute_sensor": chute_sensor,
        "delays_ms": delays_ms.round(3).tolist() if spread_ms else [],
    }
    return {
        "camera": {"driver": "simulated", "fps": 80, "across_px": _ACROSS_PX, "along_px": 300},
        "belt": {"direction": "down", "mm_per_px": _MM_PER_PX, "speed_mm_s": _SPEED_MM_S},
        "ejector": {"driver": "simulated", "valves": _VALVE_COUNT, "pitch_mm": _PITCH_MM, "distance_mm": _DISTANCE_MM},
        "supervisor": {"spin_up_s": 0.1, "drain_s": 0.1},
        "simulation": ground_truth,
    }


def run_self_test(
    document: dict[str, Any], directory: Path, recipe_path: Path, technician: Technician, render_report: ReportRenderer
) -> SelfTestResult:
    """Write `document` from `generate_faulty_profile` to `directory`, calibrate it, and sort a verification lot."""
    path = directory / "machine.yaml"
    path.write_text(yaml.safe_dump(document, sort_keys=False), "utf-8")
    clock = VirtualClock()
    calibration = calibrate_belt(
        path, recipe_path, technician, clock, render_report=render_report, requester="rehearsal"
    )
    profile = load_document(path, BeltProfile)
    return SelfTestResult(
        calibration=calibration,
        scale_error=abs(profile.belt.mm_per_px / document["simulation"]["mm_per_px"] - 1),
        lot=_measure_lot_accuracy(profile, load_document(recipe_path, Recipe)),
        detected_faults=FaultyValves(profile.ejector.out_of_service, sorted(profile.ejector.wired_to)),
        true_faults=FaultyValves(profile.simulation.dead, sorted(profile.simulation.wired_to)),
        machine_time_s=clock.get_time_s(),
    )


def _measure_lot_accuracy(profile: BeltProfile, recipe: Recipe) -> LotAccuracy:
    layout, binned, verdicts = _sort_lot(profile, recipe)
    good_ejections = [is_ejected for arrival, is_ejected in binned if arrival.seed.pose.label != MARKED_LABEL]
    marked = [(arrival, is_ejected) for arrival, is_ejected in binned if arrival.seed.pose.label == MARKED_LABEL]
    ejectable = [
        (arrival, is_ejected)
        for arrival, is_ejected in marked
        if layout.get_lane_index(arrival.seed.x_mm) not in profile.simulation.dead
    ]
    detected_positions = np.array(
        [(verdict.seed.x_mm, verdict.seed.arrival_s * layout.speed_mm_s) for verdict in verdicts]
    )
    errors_by_lane = defaultdict(list)
    for arrival, _ in ejectable:
        x_mm = arrival.seed.x_mm - layout.offset_mm
        lane = layout.get_lane_index(arrival.seed.x_mm)
        verdict = verdicts[
            int(np.linalg.norm(detected_positions - (x_mm, arrival.time_s * layout.speed_mm_s), axis=1).argmin())
        ]
        pulses = {pulse.valve: (pulse.open_s + pulse.close_s) / 2 for pulse in verdict.pulses}
        nominal_command_s = verdict.seed.arrival_s - profile.ejector.response_ms / 1e3
        command_s = pulses.get(layout.wired_to.get(lane, lane), nominal_command_s)
        errors_by_lane[lane].append(
            (verdict.seed.x_mm - x_mm, command_s + layout.get_air_delay_s(lane) - arrival.time_s)
        )
    median_errors = [
        np.median(errors, axis=0)
        for errors in errors_by_lane.values()
        if len(errors) >= _MIN_LANE_FRACTION * len(ejectable)
    ]
    across_mm, timing_error_s = np.abs(median_errors).max(axis=0).tolist()
    along_mm = abs(profile.ejector.distance_mm - layout.distance_mm)
    return LotAccuracy(
        across_error_mm=across_mm,
        along_error_mm=along_mm,
        timing_error_ms=1e3 * timing_error_s,
        marked_seed_count=len(ejectable),
        marked_ejected_fraction=float(np.mean([is_ejected for _, is_ejected in ejectable])),
        good_ejected_fraction=float(np.mean(good_ejections)),
    )


def _sort_lot(profile: BeltProfile, recipe: Recipe) -> tuple[BeltLayout, list[tuple[SeedArrival, bool]], list[Verdict]]:
    """Return the true layout, each seed's arrival with whether it was ejected, and the sorter's verdicts."""
    binned: list[tuple[SeedArrival, bool]] = []
    verdicts: list[Verdict] = []
    with open_belt_machine(profile, recipe, VirtualClock(), lambda _: None) as machine:
        assert machine.devices.simulation
        world = machine.devices.simulation.world
        feed = world.feeder.config
        labels = [seed.label for seed in feed.sprites]
        class_fractions = dict.fromkeys(feed.good_labels, (1 - _LOT_MARKED_FRACTION) / len(feed.good_labels)) | {
            MARKED_LABEL: _LOT_MARKED_FRACTION
        }
        weights = [class_fractions.get(label, 0) / labels.count(label) for label in labels]
        world.feeder.load_hopper(
            replace(feed, weights=weights, duration_s=_LOT_DURATION_S, seeds_per_s=_LOT_SEEDS_PER_S)
        )
        world.on_binned = lambda arrival, is_ejected: binned.append((arrival, is_ejected))
        machine.step_callback = lambda _, step_result: verdicts.extend(step_result.verdicts)
        RequestHandler(machine, lambda _: None).handle_request(MachineRequest(MachineAction.START, None, "rehearsal"))
        while not (machine.camera_monitor.has_ended or machine.supervisor_state.state in AT_REST_STATES):
            machine.run_tick()
    return world.layout, [(arrival, is_ejected) for arrival, is_ejected in binned if not arrival.is_diverted], verdicts
