"""One run of the belt pipeline at the camera's frame rate, with the priority and idle time of production."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from seedline.edge.belt.pipeline.sorter import Sorter, StepResult
from seedline.hardware.cameras.base import Frame
from seedline.hardware.clock import Clock
from seedline.hardware.host.scheduling import LOOP_PRIORITY, use_real_time_priority
from seedline.models.errors import InferenceError
from seedline.tools.bench.belt.loopback_link import LoopbackLink
from seedline.tools.bench.results import SCHEDULING_LATENCY, VALVE_LATENCY
from seedline.tools.bench.stage_timings import StageHistograms, StageTimings

STAGES = ("wait", "find", "follow", "crop", "classify", "aim", "link")  # part of the JSON format
STEP_DURATION = "work"
_WARM_UP_S = 0.1
_MIN_FRAME_COUNT = 4


@dataclass(slots=True)
class RealtimeRunStatistics:
    """The counts and durations of a real-time run."""

    timings: StageTimings
    fps: float
    frame_count: int = 0
    dropped_frame_count: int = 0
    seed_count: int = 0
    late_seed_count: int = 0  # classified too late to be ejected, whether or not they were rejects
    pulse_count: int = 0
    late_pulse_count: int = 0  # sent in time, but dropped by the driver
    unpulsed_reject_count: int = 0  # because their valves were at the duty limit
    valve_open_s: float = 0.0  # the mean over all valves
    processing_s: float = 0.0
    min_slack_s: float = math.inf

    @property
    def duration_s(self) -> float:
        """The duration of the run, including dropped frames."""
        return (self.frame_count + self.dropped_frame_count) / self.fps

    @property
    def cpu_fraction(self) -> float:
        """The fraction of the frame period that a step takes. At 1 or more, a backlog builds up."""
        return self.processing_s * self.fps / max(self.frame_count, 1)

    @property
    def valve_duty(self) -> float:
        """The fraction of the time that a valve is open, which is about the fraction of good seed ejected."""
        return self.valve_open_s / self.duration_s

    @property
    def missed_deadline_count(self) -> int:
        """The total of late seeds, late pulses and dropped frames."""
        return self.late_seed_count + self.late_pulse_count + self.dropped_frame_count


def run_realtime(
    sorter: Sorter,
    frames: Iterator[Frame],
    link: LoopbackLink,
    clock: Clock,
    duration_s: float,
    *,
    is_trial: bool = False,
) -> RealtimeRunStatistics:
    """Process `frames` for `duration_s` after a warm-up, and return the statistics.

    Each latency is measured from the frame's exposure, even if the frame was processed late or dropped. With
    `is_trial`, the run ends at its first missed deadline and sends no probes.
    """
    assert sorter.valves
    fps = sorter.scene.fps
    run = RealtimeRunStatistics(StageTimings(duration_s), fps)
    warm_up_count = max(round(_WARM_UP_S * fps), _MIN_FRAME_COUNT)
    last_number = warm_up_count - 1
    end_number = warm_up_count + max(round(duration_s * fps), _MIN_FRAME_COUNT)
    for frame in frames:
        started_s = clock.get_time_s()
        if frame.number < warm_up_count:
            sorter.process_frame(frame)
            continue
        stages = run.timings.get_slice(frame.exposed_s)
        sorter.stage_timer.stages = stages
        step_result = sorter.process_frame(frame)
        exposure_times_s = [frame.exposed_s - age / fps for age in range(frame.number - last_number)]
        run.pulse_count += link.send_pulses(
            step_result.pulses,
            None if is_trial else partial(_record_probe, stages, exposure_times_s, clock.get_time_s()),
        )
        done_s = clock.get_time_s()
        run.late_pulse_count += link.poll_dropped_pulses()
        stages["wait"].add_sample(started_s - frame.exposed_s)
        stages[STEP_DURATION].add_sample(done_s - started_s)
        for time_s in exposure_times_s:
            stages[SCHEDULING_LATENCY].add_sample(done_s - time_s)
        run.valve_open_s += sum(pulse.close_s - pulse.open_s for pulse in step_result.pulses) / sorter.valves.valves
        run.dropped_frame_count += frame.number - last_number - 1
        run.frame_count += 1
        run.processing_s += clock.get_time_s() - started_s
        last_number = frame.number
        _count_seeds(run, sorter, frame, step_result, done_s)
        if frame.number >= end_number - 1 or (is_trial and run.missed_deadline_count):
            break
    run.late_pulse_count += link.drain_pulses()
    return run


@contextmanager
def use_production_scheduling() -> Iterator[None]:
    """Use real-time priority and a frozen garbage collector generation in the block, as `seedline run` does."""
    gc.collect()
    gc.freeze()
    try:
        with use_real_time_priority(LOOP_PRIORITY):
            yield
    finally:
        gc.unfreeze()


def _record_probe(stages: StageHistograms, exposure_times_s: list[float], sent_s: float, opened_s: float) -> None:
    stages["link"].add_sample(opened_s - sent_s)
    for time_s in exposure_times_s:
        stages[VALVE_LATENCY].add_sample(opened_s - time_s)


def _count_seeds(
    run: RealtimeRunStatistics, sorter: Sorter, frame: Frame, step_result: StepResult, done_s: float
) -> None:
    assert sorter.valves
    if step_result.inference_error:
        raise InferenceError(step_result.inference_error)
    # When a recording restarts, seeds appear in mid-image. Give them the minimum time that any seed has.
    scene = sorter.scene
    transit_s = scene.transit_time_s - scene.seed_length_mm / 2 / scene.speed_mm_s - 1 / scene.fps
    earliest_s = frame.exposed_s + min(transit_s - sorter.lead_time_s, sorter.timing_budget.reserve_s)
    for verdict in step_result.verdicts:
        slack_s = max(verdict.seed.arrival_s - sorter.lead_time_s, earliest_s) - done_s
        run.seed_count += 1
        if slack_s < 0:
            run.late_seed_count += 1
        run.min_slack_s = min(run.min_slack_s, slack_s)
        if not (verdict.is_accepted or verdict.pulses or sorter.valves.out_of_service):
            run.unpulsed_reject_count += 1
