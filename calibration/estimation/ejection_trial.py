"""An ejection trial: one sample of test seeds, with an individually planned pulse for each seed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from seedline.calibration.estimation.belt_motion import MIN_SEED_AREA_MM2
from seedline.calibration.machine_control import MAX_FEED_SEEDS_PER_S, CalibrationMachine
from seedline.calibration.technician import PromptTopic
from seedline.edge.belt.pipeline.scene import BeltScene
from seedline.edge.belt.pipeline.seed_extractor import SeedExtractor
from seedline.edge.belt.pipeline.sorter import TimingBudget
from seedline.edge.belt.pipeline.state import PipelineState
from seedline.edge.belt.pipeline.tracker import SeedTracker
from seedline.edge.belt.pipeline.verdicts import TrackedSeed
from seedline.edge.belt.scene_builder import build_geometry
from seedline.hardware.cameras.base import Frame
from seedline.hardware.ejectors.ejector import Pulse
from seedline.hardware.ejectors.pulse_schedule import PulseSchedule
from seedline.hardware.host.latency import StageTimer
from seedline.models.crop_format import CropFormat
from seedline.models.segmentation import background

_MAX_SEED_LENGTH_MM = 12.0
_CROP_FORMAT = CropFormat(4, 4, None)  # minimal, since the crops are not used


class TrialPulse(NamedTuple):
    """A pulse across adjacent lanes. The times are command times for a valve with no individual delay."""

    lanes: range
    open_s: float
    close_s: float


@dataclass(slots=True)
class EjectionTrial:
    """The seeds that a trial detected and the pulses that it fired."""

    seeds: list[TrackedSeed] = field(default_factory=list)
    lane_intervals: list[tuple[int, float, float]] = field(default_factory=list)  # (lane, open_s, close_s) as fired
    pulses: list[TrialPulse] = field(default_factory=list)  # those that fired in all of their working lanes
    speed_mm_s: float = 0.0  # the interquartile mean of the seeds' speeds


def build_seed_detector(
    machine: CalibrationMachine, speed_mm_s: float, lead_s: float
) -> Callable[[Frame], list[TrackedSeed]]:
    """Return a function that extracts the new seeds of a frame, using the sorter's own pipeline.

    Each seed is returned at least `lead_s` before it reaches the valves.
    """
    empty_images = machine.get_empty_belt_images()
    profile = machine.profile
    geometry = build_geometry(profile, empty_images[0].shape)
    camera = profile.camera
    belt_background = background.estimate_belt_background(
        empty_images, geometry.travel_axis, line_scan=camera.line_scan
    )
    speed_mm_s = geometry.length_mm * camera.fps if camera.line_scan else speed_mm_s
    seed_mm = _MAX_SEED_LENGTH_MM if camera.line_scan else min(_MAX_SEED_LENGTH_MM, geometry.length_mm / 4)
    distance_mm = profile.ejector.distance_mm
    scene = BeltScene(
        geometry,
        belt_background,
        camera.fps,
        camera.line_scan,
        speed_mm_s,
        distance_mm,
        seed_mm,
        None,
        MIN_SEED_AREA_MM2,
    )
    lead_s += machine.devices.ejector.timing.lead_time_s + TimingBudget().reserve_s + camera.delivery_delay_s
    state = PipelineState(SeedTracker(geometry.length_mm + scene.overlap_mm, speed_mm_s), PulseSchedule())
    extractor = SeedExtractor(scene, _CROP_FORMAT, lead_s, state, StageTimer())
    return lambda frame: extractor.extract_seeds(frame).seeds


def run_ejection_trial(
    machine: CalibrationMachine,
    seed_count: int,
    speed_mm_s: float,
    lead_s: float,
    plan_pulse: Callable[[TrackedSeed], TrialPulse | None],
    *,
    on_frame: Callable[[], None] = lambda: None,
    seeds_per_s: float = MAX_FEED_SEEDS_PER_S,
) -> EjectionTrial:
    """Feed about `seed_count` seeds, and fire the pulse that `plan_pulse` returns for each.

    A pulse is skipped if it would exceed a valve's duty limit or minimum gap.
    """
    detect_seeds = build_seed_detector(machine, speed_mm_s, lead_s)
    valves = machine.profile.ejector
    nozzles = valves.nozzles
    trial = EjectionTrial()
    available_at_s: dict[int, float] = {}
    fired: list[tuple[TrialPulse, dict[int, Pulse]]] = []

    def process_frame(frame: Frame) -> int:
        on_frame()
        trial.seeds += (new_seeds := detect_seeds(frame))
        for seed in new_seeds:
            trial_pulse = None if seed.reject_reason else plan_pulse(seed)
            if trial_pulse and all(
                available_at_s.get(lane, trial_pulse.open_s) <= trial_pulse.open_s for lane in trial_pulse.lanes
            ):
                pulses = {
                    lane: Pulse(
                        nozzle.output, trial_pulse.open_s - nozzle.delay_s, trial_pulse.close_s - nozzle.delay_s
                    )
                    for lane in trial_pulse.lanes
                    if (nozzle := nozzles.get(lane))
                }
                machine.schedule_pulses(list(pulses.values()))
                fired.append((trial_pulse, pulses))
                next_available_s = (
                    trial_pulse.open_s
                    + (trial_pulse.close_s - trial_pulse.open_s) / valves.max_duty
                    + valves.min_gap_ms / 1e3
                )
                available_at_s.update(dict.fromkeys(pulses, next_available_s))
        return len(new_seeds)

    machine.feed_sample(
        PromptTopic.FEED_MARKED, seed_count, f"about {seed_count} test seeds", process_frame, seeds_per_s
    )
    for trial_pulse, pulses in fired:
        trial.lane_intervals += [
            (lane, trial_pulse.open_s, trial_pulse.close_s)
            for lane, pulse in pulses.items()
            if pulse not in machine.missed_pulses
        ]
        if pulses and machine.missed_pulses.isdisjoint(pulses.values()):
            trial.pulses.append(trial_pulse)
    speeds = sorted(seed.speed_mm_s for seed in trial.seeds)
    interquartile_speeds = speeds[len(speeds) // 4 : len(speeds) - len(speeds) // 4]
    trial.speed_mm_s = sum(interquartile_speeds) / len(interquartile_speeds)
    return trial
