"""The belt's accounting: the disposition of each seed, and uninspected time."""

from collections import Counter, OrderedDict, deque
from typing import NamedTuple

from seedline.edge.belt.conveyor import Conveyor
from seedline.edge.belt.pipeline.verdicts import Verdict
from seedline.edge.records.interval_counts import DIVERTED, SIZE_STEP_MM, CropSample, Disposition, IntervalCounts
from seedline.edge.records.lot_recorder import LotRecorder
from seedline.edge.supervision.state_machine import DRAINING_STATES, SPIN_UP_STATES, PackMlState, SupervisorState
from seedline.hardware.ejectors.ejector import Pulse
from seedline.hardware.line_io import LineOutputs
from seedline.models.decision import get_sample_kind

_MAX_SAMPLES_PER_INTERVAL = 6  # of each kind
_MISSED_PULSE_RETENTION_S = 10.0  # longer than any seed waits to be finalized
_MAX_CONDITION_HISTORY = 64


class EjectionConditions(NamedTuple):
    """The conditions that apply to seeds which reach the valve bar at or after `since_s`."""

    since_s: float
    is_diverted: bool  # the diverter sends everything to the reject bin
    no_air: bool  # a pulse ejects nothing


class DispositionTracker:
    """Counts each seed as accepted, ejected or missed, once it has passed the valves and its pulses are resolved."""

    def __init__(self, pitch_mm: float, lane_count: int) -> None:
        self._pitch_mm = pitch_mm
        self._lane_count = lane_count
        self._pending: deque[tuple[float, list[Verdict]]] = deque()  # each batch with its last arrival time
        # Oldest first, so that expiring entries stays cheap when a line that is behind misses thousands.
        self._missed_pulses = OrderedDict[Pulse, None]()
        self._conditions = deque(
            [EjectionConditions(0.0, is_diverted=False, no_air=False)], maxlen=_MAX_CONDITION_HISTORY
        )
        self._interval = IntervalCounts()
        self._sample_counts = Counter[str]()

    @property
    def interval_counts(self) -> IntervalCounts:
        """The counts of the current interval."""
        return self._interval

    def add_verdicts(self, verdicts: list[Verdict]) -> None:
        """Hold `verdicts` until their seeds have passed the valves."""
        if verdicts:
            self._pending.append((max(verdict.seed.arrival_s for verdict in verdicts), verdicts))

    def record_conditions(self, conditions: EjectionConditions, missed_pulses: list[Pulse]) -> None:
        """Record the current `conditions`, and the pulses that the ejector has reported as missed."""
        latest = self._conditions[-1]
        if conditions.is_diverted != latest.is_diverted or conditions.no_air != latest.no_air:
            self._conditions.append(conditions)
        self._missed_pulses.update(dict.fromkeys(missed_pulses))

    def finalize_seeds(self, until_s: float) -> None:
        """Count the batches whose seeds all reached the valves before `until_s`."""
        while self._pending and self._pending[0][0] < until_s:
            for verdict in self._pending.popleft()[1]:
                self._count_seed(verdict)
        while self._missed_pulses and next(iter(self._missed_pulses)).close_s <= until_s - _MISSED_PULSE_RETENTION_S:
            self._missed_pulses.popitem(last=False)

    def close_interval(self) -> IntervalCounts:
        """Return the counts of the current interval, and start a new one."""
        interval = self._interval
        self._interval = IntervalCounts()
        self._sample_counts = Counter()
        return interval

    def _count_seed(self, verdict: Verdict) -> None:
        seed = verdict.seed
        interval = self._interval
        reason = verdict.reason.value
        is_accepted = verdict.is_accepted
        conditions = self._conditions[-1]
        if seed.arrival_s < conditions.since_s:
            earlier = (entry for entry in reversed(self._conditions) if entry.since_s <= seed.arrival_s)
            conditions = next(earlier, conditions)
        disposition: Disposition
        if conditions.is_diverted:
            disposition = "ejected"
            if is_accepted:
                reason = DIVERTED
        elif is_accepted:
            disposition = "accepted"
            interval.sizes["length", round(seed.length_mm / SIZE_STEP_MM)] += 1
            interval.sizes["width", round(seed.width_mm / SIZE_STEP_MM)] += 1
        else:
            has_fired = verdict.pulses and self._missed_pulses.keys().isdisjoint(verdict.pulses)
            disposition = "ejected" if has_fired and not conditions.no_air else "missed"
        interval.counts[verdict.label, reason, disposition] += 1
        lane = min(max(int(seed.x_mm // self._pitch_mm), 0), self._lane_count - 1)  # a seed can drift past the bar
        interval.lanes[lane, not is_accepted] += 1
        if seed.is_touching:
            interval.touching_count += 1
        kind = get_sample_kind(verdict.reason, is_accepted=is_accepted)
        if self._sample_counts[kind] < _MAX_SAMPLES_PER_INTERVAL and verdict.label:
            self._sample_counts[kind] += 1
            interval.samples.append(CropSample(kind, verdict.label, verdict.crop.copy()))


class UninspectedTimeRecorder:
    """Records the time during which seed may reach the accept bin without having been classified or ejected."""

    def __init__(self, lot_recorder: LotRecorder, conveyor: Conveyor, transit_time_s: float, drain_s: float) -> None:
        self._lot_recorder = lot_recorder
        self._conveyor = conveyor
        self._transit_time_s = transit_time_s
        self._drain_s = drain_s

    def record_outage(self, cause: str, duration_s: float, state: SupervisorState, outputs: LineOutputs) -> None:
        """Add `duration_s` to the lot's uninspected time if `state` and `outputs` route seed to the accept bin."""
        if duration_s and self._conveyor.reaches_accept_bin(state, outputs):
            self._lot_recorder.add_uninspected_time(cause, duration_s)

    def record_state_change(self, previous: SupervisorState, current: SupervisorState, outputs: LineOutputs) -> None:
        """Record the uninspected time that a state change causes, and persist whether the belt holds seed.

        `outputs` are still those of the `previous` state.
        """
        recorder = self._lot_recorder
        conveyor = self._conveyor
        state = current.state
        if not conveyor.has_diverter:
            if state in SPIN_UP_STATES and conveyor.has_belt and recorder.persistent_state.belt_loaded:
                recorder.add_uninspected_time("Seed left on a stopped belt", self._transit_time_s)
            if state is PackMlState.STARTING and not conveyor.has_feeder and recorder.lot_totals.total():
                recorder.add_uninspected_time("Stopped, with no way to stop the product", self._transit_time_s)
            if state is PackMlState.ABORTING and not (conveyor.has_belt or previous.is_belt_empty):
                recorder.add_uninspected_time("Aborted, with no way to stop the belt", self._drain_s)
        has_drained = (
            previous.state in DRAINING_STATES
            and outputs.belt
            and current.is_belt_empty
            and state is not PackMlState.ABORTING
        )
        if state is PackMlState.EXECUTE or has_drained:
            recorder.persist_state(belt_loaded=not has_drained)
