"""The counts that a station collects over about one second, before they are written to the records."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from seedline.models.arrays import Array

Disposition = Literal["accepted", "ejected", "missed"]
DISPOSITIONS: tuple[Disposition, ...] = get_args(Disposition)
DIVERTED = "diverted"  # the reason for good seed that the diverter sent to the reject side
SIZE_STEP_MM = 0.1


class CropSample(NamedTuple):
    """A seed's image, which is a candidate for the lot report's gallery."""

    kind: str  # accepted, rejected or unsure
    label: str
    crop: Array


class GateEvent(NamedTuple):
    """One seed at a tray station's gate."""

    accepted: bool
    reason: str
    label: str
    p_accept: float | None
    simulated: bool
    speckle_map: Array | None


@dataclass(slots=True)
class IntervalCounts:
    """The counts and samples of one interval. Each seed is counted as accepted, ejected or missed."""

    counts: Counter[tuple[str, str, Disposition]] = field(default_factory=Counter)  # by label, reason and disposition
    lanes: Counter[tuple[int, bool]] = field(default_factory=Counter)  # by valve, and whether rejected
    # The counts of accepted seed, by measure and bin of SIZE_STEP_MM.
    sizes: Counter[tuple[str, int]] = field(default_factory=Counter)
    samples: list[CropSample] = field(default_factory=list)
    gate_events: list[GateEvent] = field(default_factory=list)  # in order
    touching_count: int = 0
    feeding_s: float = 0.0

    def count_seeds(self, *, reason: str | None = None, disposition: str | None = None) -> int:
        """Return the number of seeds with this `reason` and `disposition`. None matches any value."""
        return sum(
            count
            for (_, seed_reason, seed_disposition), count in self.counts.items()
            if reason in (None, seed_reason) and disposition in (None, seed_disposition)
        )
