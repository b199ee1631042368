"""The open devices of a tray station."""

from dataclasses import dataclass

from seedline.edge.tray.sensor_factory import SensorFactory
from seedline.hardware.clock import Clock
from seedline.hardware.sim.tray.world import TrayWorld
from seedline.hardware.tray_io import TrayIO


@dataclass(frozen=True, slots=True)
class TrayDevices:
    """A tray station's clock, I/O module and sensor factory."""

    clock: Clock
    io: TrayIO
    sensor_factory: SensorFactory
    world: TrayWorld | None  # None unless the station is simulated

    def is_hopper_empty(self) -> bool:
        """Return whether a simulated hopper is empty. A real hopper has no level sensor, so it is always False."""
        return self.world is not None and self.world.hopper.is_empty
