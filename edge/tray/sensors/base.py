"""The interface of a tray sensor. The station controls the carrier and the laser, and runs the model."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from seedline.models.arrays import Array, ImageArray

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
_SEEDS_PER_YIELD = 50  # conversions per tick of the machine loop


class MeasurementFailure(str, Enum):
    """The reason why a pocket produced no reading."""

    EMPTY = "empty"
    DOUBLE = "double"
    UNMEASURED = "unmeasured"


class InvalidMeasurementError(Exception):
    """A measurement failed a quality check. It is retried, and then its pockets are rejected."""


@dataclass(frozen=True, slots=True)
class SensorReading:
    """The measurement of one seed."""

    model_input: Array  # one input of the model, without the batch axis
    thumbnail: ImageArray  # a BGR image for the console and the report
    stored_record: Array | None = None  # stored with the lot, in the format that training reads


MeasurementGenerator = Generator[bool, None, Sequence[T | MeasurementFailure]]
"""Yields the requested laser state, and is resumed once the laser is in it. Returns an entry per pocket in view.

It must wait for its devices on the machine clock, and yield at least ten times per second. It is closed early if the
interlock opens or the machine stops.
"""


class SensorProbe(Protocol[T_co]):
    """Measures the seeds in view. Its constructor must not access a device."""

    def open(self) -> None:
        """Connect to the devices and compile any JIT code. Raise `DeviceError` on failure."""

    def measure_pockets(self, pocket_mask: Sequence[bool]) -> MeasurementGenerator[T_co]:
        """Measure the pockets in view, in the order of arrival at the gate.

        An entry is ignored where `pocket_mask` is False. The generator may raise `InvalidMeasurementError`, or
        `DeviceError`, after which the probe is closed and reopened.
        """

    def close(self) -> None:
        """Close the devices. It is safe to call in any state."""


TraySensor = SensorProbe[SensorReading]
"""A probe whose readings are the inputs of a model."""

MeasurementWriter = Callable[[Path], None]
"""Writes one seed's measurement for training. Its argument is the output path without a suffix."""


class MappedProbe(Generic[T, T_co]):
    """A probe that applies `convert` to each seed's measurement. `convert` may raise `InvalidMeasurementError`."""

    def __init__(self, probe: SensorProbe[T], convert: Callable[[T], T_co]) -> None:
        self._probe = probe
        self._convert = convert

    def open(self) -> None:
        """Open the wrapped probe."""
        self._probe.open()

    def measure_pockets(self, pocket_mask: Sequence[bool]) -> MeasurementGenerator[T_co]:
        """Measure with the wrapped probe, and convert each entry that is not a failure."""
        converted: list[T_co | MeasurementFailure] = []
        for entry in (yield from self._probe.measure_pockets(pocket_mask)):
            converted.append(entry if isinstance(entry, MeasurementFailure) else self._convert(entry))
            if len(converted) % _SEEDS_PER_YIELD == 0:
                yield False
        return converted

    def close(self) -> None:
        """Close the wrapped probe."""
        self._probe.close()
