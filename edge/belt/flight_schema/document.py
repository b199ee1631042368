"""The top level of `flight.json`."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pydantic import TypeAdapter

from seedline.edge.belt.flight_schema.adaptation import AdaptationRecord, decode_adaptation, encode_adaptation
from seedline.edge.belt.flight_schema.scene import (
    SceneRecord,
    SegmentationStateRecord,
    decode_scene,
    decode_segmentation_state,
    encode_scene,
    encode_segmentation_state,
)
from seedline.edge.belt.flight_schema.tracker import TrackerRecord, decode_tracker, encode_tracker
from seedline.edge.belt.pipeline.scene import BeltScene
from seedline.edge.belt.pipeline.sorter import TimingBudget
from seedline.edge.belt.pipeline.state import PipelineState
from seedline.hardware.ejectors.ejector import LinkTiming, Pulse
from seedline.hardware.ejectors.pulse_schedule import PulseSchedule
from seedline.models.adaptation.lot_adapter import AdaptationState


class FrameMetadata(NamedTuple):
    """The number and exposure time of a saved frame, and whether its seeds were classified."""

    number: int
    exposed_s: float
    was_classified: bool


@dataclass(frozen=True, slots=True)
class FlightRecording:
    """Everything but the pixels that a replay needs. `state` is the pipeline's state before the first frame."""

    scene: BeltScene
    timing_budget: TimingBudget
    state: PipelineState
    exposures: list[FrameMetadata]


@dataclass(frozen=True, slots=True)
class _LinkTimingRecord:
    notice_s: float = 0.0
    jitter_s: float = 0.0


@dataclass(frozen=True, slots=True)
class _TimingBudgetRecord:
    link: _LinkTimingRecord = field(default_factory=_LinkTimingRecord)
    reserve_s: float = 0.025


@dataclass(frozen=True, slots=True)
class _ScheduleRecord:
    shortest_gap_s: float = 0.0
    pulses: dict[int, list[tuple[int, float, float]]] = field(default_factory=dict)  # valve, open_s, close_s


@dataclass(frozen=True, kw_only=True)
class _StateRecord(SegmentationStateRecord):
    tracker: TrackerRecord
    timetable: _ScheduleRecord
    last_frame: tuple[int, float] | None = None
    adaptation: AdaptationRecord | None = None


@dataclass(frozen=True, slots=True)
class _FlightRecord:
    version: Literal[1, 2]
    scene: SceneRecord
    pace: _TimingBudgetRecord
    memory: _StateRecord
    exposures: list[tuple[int, float, bool]]  # number, exposed_s, was_classified


# Built at import, because building it holds the GIL for longer than a frame period.
_FLIGHT_ADAPTER = TypeAdapter(_FlightRecord)


def serialize_flight(flight: FlightRecording) -> bytes:
    """Return the contents of `flight.json` for `flight`."""
    budget = flight.timing_budget
    link = _LinkTimingRecord(notice_s=budget.link.lead_time_s, jitter_s=budget.link.jitter_s)
    record = _FlightRecord(
        version=2,
        scene=encode_scene(flight.scene),
        pace=_TimingBudgetRecord(link=link, reserve_s=budget.reserve_s),
        memory=_encode_state(flight.state),
        exposures=[(frame.number, frame.exposed_s, frame.was_classified) for frame in flight.exposures],
    )
    return _FLIGHT_ADAPTER.dump_json(record)


def parse_flight(content: bytes) -> FlightRecording:
    """Parse the contents of `flight.json`. Raise ValueError or EOFError if they are damaged."""
    record = _FLIGHT_ADAPTER.validate_json(content)
    link = LinkTiming(lead_time_s=record.pace.link.notice_s, jitter_s=record.pace.link.jitter_s)
    return FlightRecording(
        scene=decode_scene(record.scene),
        timing_budget=TimingBudget(link=link, reserve_s=record.pace.reserve_s),
        state=_decode_state(record.memory),
        exposures=[FrameMetadata(*exposure) for exposure in record.exposures],
    )


def _encode_state(state: PipelineState) -> _StateRecord:
    schedule = state.pulse_schedule
    return _StateRecord(
        tracker=encode_tracker(state.tracker),
        timetable=_ScheduleRecord(
            shortest_gap_s=schedule.min_gap_s,
            pulses={
                valve: [(pulse.valve, pulse.open_s, pulse.close_s) for pulse in pulses]
                for valve, pulses in schedule.pulses.items()
            },
        ),
        last_frame=state.last_frame,
        adaptation=encode_adaptation(state.adaptation),
        **vars(encode_segmentation_state(state.segmentation)),
    )


def _decode_state(record: _StateRecord) -> PipelineState:
    schedule = record.timetable
    return PipelineState(
        tracker=decode_tracker(record.tracker),
        pulse_schedule=PulseSchedule(
            min_gap_s=schedule.shortest_gap_s,
            pulses={valve: [Pulse(*pulse) for pulse in pulses] for valve, pulses in schedule.pulses.items()},
        ),
        segmentation=decode_segmentation_state(record),
        last_frame=record.last_frame,
        adaptation=decode_adaptation(record.adaptation) if record.adaptation else AdaptationState(),
    )
