"""The adaptation state in `flight.json`."""

from dataclasses import dataclass

from seedline.edge.belt.flight_schema.arrays import decode_array, encode_array
from seedline.models.adaptation.correction import PhotometricCorrection
from seedline.models.adaptation.lot_adapter import AdaptationState


@dataclass(frozen=True, slots=True)
class AdaptationRecord:
    """The stored form of `AdaptationState`."""

    gains_bgr: tuple[float, float, float]
    gamma: float
    fall_off: tuple[float, ...]
    observations: str
    scores: str
    threshold: float | None
    search_count: int
    settled: bool
    pending_count: int
    exceeded_limit: str | None
    feed_mismatch: str | None


def encode_adaptation(state: AdaptationState) -> AdaptationRecord:
    """Return the stored form of `state`."""
    return AdaptationRecord(
        gains_bgr=state.correction.gains_bgr,
        gamma=state.correction.gamma,
        fall_off=state.correction.fall_off,
        observations=encode_array(state.observations),
        scores=encode_array(state.scores),
        threshold=state.threshold,
        search_count=state.search_count,
        settled=state.is_settled,
        pending_count=state.pending_count,
        exceeded_limit=state.exceeded_limit,
        feed_mismatch=state.feed_mismatch,
    )


def decode_adaptation(record: AdaptationRecord) -> AdaptationState:
    """Return the state that `record` stores."""
    return AdaptationState(
        correction=PhotometricCorrection(record.gains_bgr, record.gamma, record.fall_off),
        observations=decode_array(record.observations),
        scores=decode_array(record.scores),
        threshold=record.threshold,
        search_count=record.search_count,
        is_settled=record.settled,
        pending_count=record.pending_count,
        exceeded_limit=record.exceeded_limit,
        feed_mismatch=record.feed_mismatch,
    )
