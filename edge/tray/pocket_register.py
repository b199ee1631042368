"""A shift register of the state of each pocket between the feeder and the gate. It uses no clock or device.

A pocket is accepted only with a valid pass from every sensor. A pocket without results, as after a restart, is
therefore rejected without any persistent state.
"""

import math
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from seedline.edge.records.interval_counts import DIVERTED
from seedline.edge.tray.sensors.base import MeasurementFailure, SensorReading
from seedline.models.decision import VerdictReason


@dataclass(frozen=True, slots=True)
class SensorResult:
    """One sensor's verdict on one pocket."""

    reason: VerdictReason | MeasurementFailure
    label: str = ""
    p_accept: float | None = None
    reading: SensorReading | None = None


@dataclass(slots=True)
class PocketState:
    """The sensor results of one pocket."""

    fed: bool = False  # whether this run fed it
    results: dict[str, SensorResult] = field(default_factory=dict)  # by sensor name, in measurement order
    valid_sensors: set[str] = field(default_factory=set)  # the sensors whose results have not been invalidated

    @property
    def failure(self) -> SensorResult | None:
        """The first result that is not a pass, or None."""
        return next((result for result in self.results.values() if result.reason is not VerdictReason.GOOD), None)

    @property
    def seed_count(self) -> int:
        """The number of seeds in the pocket. A fed pocket that has not been measured counts as one seed."""
        reason = self.failure and self.failure.reason
        if reason is MeasurementFailure.EMPTY or not self.fed:
            return 0
        return 2 if reason is MeasurementFailure.DOUBLE else 1

    @property
    def label(self) -> str:
        """The class that the seed was rejected as, or else its most probable class at the first sensor."""
        failure = self.failure
        if failure and failure.reason is not VerdictReason.LOW_CONFIDENCE:
            return failure.label
        return next((result.label for result in self.results.values()), "")

    @property
    def p_accept(self) -> float | None:
        """The product of the sensors' accept probabilities, or None if no sensor classified the seed."""
        probabilities = [result.p_accept for result in self.results.values() if result.p_accept is not None]
        return math.prod(probabilities) if probabilities else None

    @property
    def readings(self) -> list[SensorReading]:
        """The sensor readings, newest first. If a sensor rejected the seed, its reading is the newest."""
        return [result.reading for result in reversed(self.results.values()) if result.reading]

    def record_result(self, sensor_name: str, result: SensorResult) -> None:
        """Store a valid `result` from the sensor `sensor_name`."""
        self.results[sensor_name] = result
        self.valid_sensors.add(sensor_name)

    def needs_measurement(self, sensor_name: str) -> bool:
        """Return whether the pocket was fed, has not failed, and has no valid result from `sensor_name`."""
        return self.fed and sensor_name not in self.valid_sensors and not self.failure

    def is_acceptable(self, sensor_names: Collection[str]) -> bool:
        """Return whether the pocket has a valid pass from each of `sensor_names`."""
        return not self.failure and self.valid_sensors.issuperset(sensor_names)

    def get_reject_reason(self, sensor_names: Collection[str]) -> str:
        """Return the reason to record for a pocket that was not accepted."""
        if self.failure:
            return str(self.failure.reason.value)
        return DIVERTED if self.results.keys() >= set(sensor_names) else MeasurementFailure.UNMEASURED.value


class PocketRegister:
    """The pockets on the carrier. A pocket's position is the number of steps since it left the feeder."""

    def __init__(self, gate_at: int) -> None:
        self._pockets = deque(PocketState() for _ in range(1, gate_at))

    def __iter__(self) -> Iterator[PocketState]:
        """Iterate over the pockets, starting at position 1."""
        return iter(self._pockets)

    def __len__(self) -> int:
        return len(self._pockets)

    @property
    def next_at_gate(self) -> PocketState:
        """The pocket that the next step discharges."""
        return self._pockets[-1]

    @property
    def has_seeds(self) -> bool:
        """Whether any pocket is counted as holding a seed."""
        return any(pocket.seed_count for pocket in self._pockets)

    def get_pockets_in_view(self, first_position: int, pocket_count: int) -> list[PocketState]:
        """Return the `pocket_count` pockets from `first_position` on, in the order of arrival at the gate."""
        return [
            self._pockets[position - 1] for position in reversed(range(first_position, first_position + pocket_count))
        ]

    def shift_pockets(self, *, fed: bool) -> PocketState:
        """Advance by one step, and return the discharged pocket."""
        self._pockets.appendleft(PocketState(fed))
        return self._pockets.pop()

    def invalidate_results(self) -> None:
        """Invalidate all passes, because seeds may have moved.

        Pockets that are still in a sensor's view are measured again, and those beyond it are rejected.
        """
        for pocket in self._pockets:
            pocket.valid_sensors.clear()
