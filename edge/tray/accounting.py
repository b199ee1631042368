"""Recording of each pocket that passes the gate, and the product alarms computed from the recent ones."""

from collections import Counter, deque
from collections.abc import Collection
from typing import NamedTuple

import cv2

from seedline.edge.records.interval_counts import CropSample, Disposition, GateEvent, IntervalCounts
from seedline.edge.supervision.alarms import ActiveAlarms, Alarm
from seedline.edge.tray.pocket_register import PocketState
from seedline.models.decision import VerdictReason, get_sample_kind

_WINDOW_POCKET_COUNT = 200
_MIN_FILLED_POCKETS = 50
MAX_CONSECUTIVE_EMPTY_POCKETS = 20
_MAX_DOUBLE_FRACTION = 0.15


class _DischargedPocket(NamedTuple):
    time_s: float
    seed_count: int
    accepted: bool


class TrayAccounting:
    """Counts the seeds that pass the gate, and keeps a sliding window of pockets for rates and alarms."""

    def __init__(self, *, simulated: bool) -> None:
        self._simulated = simulated
        self.interval_counts = IntervalCounts()
        self.reason_counts = Counter[str]()  # since construction
        self.empty_pocket_count = 0
        self._recent: deque[_DischargedPocket] = deque(maxlen=_WINDOW_POCKET_COUNT)

    def record_pocket(
        self, pocket: PocketState, disposition: Disposition, sensor_names: Collection[str], now_s: float
    ) -> None:
        """Add a discharged `pocket` to the counts. A pocket that this run did not feed is ignored."""
        if not pocket.fed:
            return
        accepted = disposition == "accepted"
        counts = self.interval_counts
        self._recent.append(_DischargedPocket(now_s, pocket.seed_count, accepted))
        if not pocket.seed_count:
            self.empty_pocket_count += 1
            return
        reason = VerdictReason.GOOD.value if accepted else pocket.get_reject_reason(sensor_names)
        stored_record = next(
            (reading.stored_record for reading in pocket.readings if reading.stored_record is not None), None
        )
        self.reason_counts[reason] += pocket.seed_count
        counts.counts[pocket.label, reason, disposition] += pocket.seed_count
        passage = GateEvent(accepted, reason, pocket.label, pocket.p_accept, self._simulated, stored_record)
        counts.gate_events += [passage] * pocket.seed_count
        if pocket.label and (accepted or pocket.failure):
            kind = get_sample_kind(reason, is_accepted=accepted)
            # The first sensor's image for an accepted seed, and the rejecting sensor's image otherwise.
            thumbnail = pocket.readings[-1 if accepted else 0].thumbnail
            counts.samples.append(CropSample(kind, pocket.label, cv2.cvtColor(thumbnail, cv2.COLOR_BGR2BGRA)))

    def pop_interval_counts(self) -> IntervalCounts:
        """Return the counts since the previous call, and start a new interval."""
        counts = self.interval_counts
        self.interval_counts = IntervalCounts()
        return counts

    def clear_recent_pockets(self) -> None:
        """Empty the sliding window."""
        self._recent.clear()

    def compute_seeds_per_s(self, now_s: float) -> float:
        """Return the throughput over the sliding window, or 0 until it spans more than a second."""
        elapsed_s = now_s - self._recent[0].time_s if self._recent else 0.0
        return sum(pocket.seed_count for pocket in self._recent) / elapsed_s if elapsed_s > 1 else 0.0

    @property
    def reject_fraction(self) -> float:
        """The fraction of the seeds in the sliding window that were not accepted."""
        seed_count = sum(pocket.seed_count for pocket in self._recent)
        accepted_count = sum(1 for pocket in self._recent if pocket.accepted)
        return 1 - accepted_count / seed_count if seed_count else 0.0

    def compute_alarms(self, max_reject: float) -> ActiveAlarms:
        """Return the active product alarms. `max_reject` is the maximum fraction of rejected seeds."""
        alarms: ActiveAlarms = {}
        seed_counts = [pocket.seed_count for pocket in self._recent]
        if len(seed_counts) >= MAX_CONSECUTIVE_EMPTY_POCKETS and not any(seed_counts[-MAX_CONSECUTIVE_EMPTY_POCKETS:]):
            alarms[Alarm.NO_PRODUCT] = ""
        if (filled_count := len(seed_counts) - seed_counts.count(0)) >= _MIN_FILLED_POCKETS:
            if self.reject_fraction > max_reject:
                alarms[Alarm.REJECT_RATE_HIGH] = f"{self.reject_fraction:.0%} of the seed is rejected."
            if (double_fraction := seed_counts.count(2) / filled_count) > _MAX_DOUBLE_FRACTION:
                alarms[Alarm.OVERFEEDING] = f"{double_fraction:.0%} of the pockets hold two seeds."
        return alarms
