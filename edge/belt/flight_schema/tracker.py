"""The tracker in `flight.json`."""

from dataclasses import dataclass, field

from seedline.edge.belt.flight_schema.arrays import decode_array, encode_array
from seedline.edge.belt.pipeline.association import VelocityVariance
from seedline.edge.belt.pipeline.motion_model import MotionModel, Observation
from seedline.edge.belt.pipeline.tracker import SeedTracker, Track
from seedline.models.decision import VerdictReason


@dataclass(frozen=True, slots=True)
class _TrackRecord:
    x_mm: float
    along_mm: float
    seen_s: float
    area_mm2: float
    left_mm: float
    right_mm: float
    tail_mm: float
    head_mm: float
    length_mm: float
    width_mm: float
    touching: bool
    flaw: VerdictReason | None = None
    crop: str | None = None
    lay_still: bool = False
    first_along_mm: float = 0.0  # this and `first_seen_s` are read only from flights that have no `history`
    first_seen_s: float = 0.0
    lateral_speed_mm_s: float = 0.0
    history: list[Observation] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _MotionModelRecord:
    posterior_sums: str
    lateral_uncertainty_mm: float
    arrival_uncertainty_s: float
    prediction_count: int


@dataclass(frozen=True, slots=True)
class TrackerRecord:
    """The stored form of `SeedTracker`."""

    view_mm: float
    speed_mm_s: float
    tracks: list[_TrackRecord] = field(default_factory=list)
    in_view: int = 0
    still: int = 0
    dirt: int = 0
    measured_seeds: int = 0
    lost_frames: int = 0
    lost_seeds: int = 0
    updated_s: float = 0.0
    velocity_variance: tuple[float, float] = VelocityVariance()  # lateral, along
    motion_model: _MotionModelRecord | None = None


def _encode_track(track: Track) -> _TrackRecord:
    return _TrackRecord(
        x_mm=track.x_mm,
        along_mm=track.along_mm,
        seen_s=track.last_seen_s,
        area_mm2=track.area_mm2,
        left_mm=track.left_mm,
        right_mm=track.right_mm,
        tail_mm=track.tail_mm,
        head_mm=track.head_mm,
        length_mm=track.length_mm,
        width_mm=track.width_mm,
        touching=track.is_touching,
        flaw=track.reject_reason,
        crop=None if track.crop is None else encode_array(track.crop),
        lay_still=track.was_stationary,
        lateral_speed_mm_s=track.lateral_speed_mm_s,
        history=track.history,
    )


def _decode_history(record: _TrackRecord) -> list[Observation]:
    """Return the stored history, or else the first and the last observation."""
    if record.history:
        return record.history
    first = (record.first_seen_s, record.x_mm, record.first_along_mm, 0.0)
    last = (record.seen_s, record.x_mm, record.along_mm, 0.0)
    return [first, last] if record.first_seen_s < record.seen_s else [last]


def _decode_track(record: _TrackRecord) -> Track:
    return Track(
        x_mm=record.x_mm,
        along_mm=record.along_mm,
        last_seen_s=record.seen_s,
        area_mm2=record.area_mm2,
        left_mm=record.left_mm,
        right_mm=record.right_mm,
        tail_mm=record.tail_mm,
        head_mm=record.head_mm,
        length_mm=record.length_mm,
        width_mm=record.width_mm,
        is_touching=record.touching,
        reject_reason=record.flaw,
        crop=None if record.crop is None else decode_array(record.crop),
        was_stationary=record.lay_still,
        lateral_speed_mm_s=record.lateral_speed_mm_s,
        history=_decode_history(record),
    )


def _encode_motion_model(model: MotionModel) -> _MotionModelRecord:
    return _MotionModelRecord(
        posterior_sums=encode_array(model.posterior_sums),
        lateral_uncertainty_mm=model.lateral_uncertainty_mm,
        arrival_uncertainty_s=model.arrival_uncertainty_s,
        prediction_count=model.prediction_count,
    )


def _decode_motion_model(record: _MotionModelRecord) -> MotionModel:
    return MotionModel(
        posterior_sums=decode_array(record.posterior_sums),
        lateral_uncertainty_mm=record.lateral_uncertainty_mm,
        arrival_uncertainty_s=record.arrival_uncertainty_s,
        prediction_count=record.prediction_count,
    )


def encode_tracker(tracker: SeedTracker) -> TrackerRecord:
    """Return the stored form of `tracker`."""
    return TrackerRecord(
        view_mm=tracker.view_length_mm,
        speed_mm_s=tracker.speed_mm_s,
        tracks=[_encode_track(track) for track in tracker.tracks],
        in_view=tracker.detection_count,
        still=tracker.stationary_count,
        dirt=tracker.dirt_count,
        measured_seeds=tracker.speed_sample_count,
        lost_frames=tracker.lost_frame_count,
        lost_seeds=tracker.lost_seed_count,
        updated_s=tracker.updated_s,
        velocity_variance=(tracker.velocity_variance.lateral, tracker.velocity_variance.along),
        motion_model=_encode_motion_model(tracker.motion_model),
    )


def decode_tracker(record: TrackerRecord) -> SeedTracker:
    """Return the tracker that `record` stores."""
    return SeedTracker(
        view_length_mm=record.view_mm,
        speed_mm_s=record.speed_mm_s,
        tracks=[_decode_track(track) for track in record.tracks],
        detection_count=record.in_view,
        stationary_count=record.still,
        dirt_count=record.dirt,
        speed_sample_count=record.measured_seeds,
        lost_frame_count=record.lost_frames,
        lost_seed_count=record.lost_seeds,
        updated_s=record.updated_s,
        velocity_variance=VelocityVariance(*record.velocity_variance),
        motion_model=_decode_motion_model(record.motion_model) if record.motion_model else MotionModel(),
    )
