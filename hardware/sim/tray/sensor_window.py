"""The part of the simulated tray that a simulated sensor observes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol


class SimulatedTraySeed(NamedTuple):
    """The ground truth of one simulated seed."""

    number: int  # unique; it seeds the appearance, so that repeated measurements see the same seed
    viable: bool
    damage: int  # the heat damage grade, from 0 (none) to 3


PocketContents = tuple[SimulatedTraySeed, ...]
"""The zero, one or two seeds in a pocket."""


@dataclass(slots=True)
class SensorFaultInjection:
    """The faults to simulate for one sensor."""

    unplugged: bool = False  # its devices raise DeviceError, including when they are opened
    laser_power: float = 1.0  # relative to the nominal power
    frame_loss_fraction: float = 0.0  # of frames, or of oscilloscope triggers
    impact_time_s: float | None = None  # the time of the last impact on the bench
    coupling: float = 1.0  # the ultrasound probe's acoustic coupling, relative to nominal


class SensorWindow(Protocol):
    """The section of the carrier under one sensor."""

    @property
    def faults(self) -> SensorFaultInjection:
        """The faults that are injected into this sensor."""

    def get_pockets(self) -> Sequence[PocketContents]:
        """Return the pockets in view, in the order of arrival at the gate."""

    def is_laser_on(self, time_s: float) -> bool:
        """Return whether the sensor's laser was enabled at the recent `time_s`.

        A pulsed laser then fires at its own rate.
        """


@dataclass(slots=True)
class StaticSensorWindow:
    """A fixed set of pockets without a carrier."""

    contents: Sequence[PocketContents]
    faults: SensorFaultInjection
    laser_on: bool = True

    def get_pockets(self) -> Sequence[PocketContents]:
        """Return `contents`."""
        return self.contents

    def is_laser_on(self, time_s: float) -> bool:  # noqa: ARG002
        """Return `laser_on`, regardless of `time_s`."""
        return self.laser_on
