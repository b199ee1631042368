"""The seeds that the pipeline emits, and the verdict on each. A seed that was not classified is never accepted."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from seedline.hardware.ejectors.ejector import Pulse
from seedline.models.arrays import Array
from seedline.models.decision import AcceptanceThresholds, VerdictReason, classify_scores


@dataclass(slots=True)
class TrackedSeed:
    """An object on its way to the valves. The bounding box is relative to the centroid, downstream positive."""

    x_mm: float  # where the centroid crosses the valve bar
    arrival_s: float  # when the centroid reaches the valve bar
    speed_mm_s: float
    arrival_uncertainty_s: float  # the standard deviation of `arrival_s`
    area_mm2: float
    left_mm: float
    right_mm: float
    tail_mm: float
    head_mm: float
    length_mm: float
    width_mm: float
    is_touching: bool  # it was split from a neighbor
    reject_reason: VerdictReason | None  # CLUMP or EDGE, which overrides the classification
    lateral_speed_mm_s: float = 0.0
    lateral_uncertainty_mm: float = 0.0  # the standard deviation of `x_mm`


@dataclass(slots=True)
class Verdict:
    """The decision on one seed, and the pulses that were planned for it."""

    seed: TrackedSeed
    label: str  # the most probable class; empty if the seed was not classified
    p_accept: float
    reason: VerdictReason
    crop: Array = field(compare=False, repr=False)
    pulses: Sequence[Pulse] = ()  # also empty for a reject, if its valves' limits allowed no pulse

    @property
    def is_accepted(self) -> bool:
        """Whether the seed goes to the accept bin."""
        return self.reason is VerdictReason.GOOD


class SeedBatch(NamedTuple):
    """The seeds that are emitted after one frame, with their crops."""

    seeds: list[TrackedSeed]
    crops: list[Array]
    uninspected_interval_s: tuple[float, float] | None = None  # when belt that no frame showed will pass the valves


def decide_verdicts(
    batch: SeedBatch, logits: Array | None, classes: Sequence[str], thresholds: AcceptanceThresholds
) -> list[Verdict]:
    """Return a verdict for each seed of `batch`. If `logits` is None, all are rejected as unclassified."""
    seeds = batch.seeds
    if logits is None:
        return [
            Verdict(seed, "", 0.0, VerdictReason.UNCLASSIFIED, crop)
            for seed, crop in zip(seeds, batch.crops, strict=True)
        ]
    size_flags = thresholds.is_within_size_limits(np.array([seed.area_mm2 for seed in seeds])).tolist()
    classifications = classify_scores(logits, classes, thresholds)
    verdicts = []
    for seed, crop, is_size_valid, classification in zip(seeds, batch.crops, size_flags, classifications, strict=True):
        reason, label, p_accept = classification
        if seed.reject_reason:
            reason = seed.reject_reason
        elif not is_size_valid and reason is VerdictReason.GOOD:
            reason = VerdictReason.SIZE
        verdicts.append(Verdict(seed, label, p_accept, reason, crop))
    return verdicts
