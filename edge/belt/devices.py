"""Opening a belt's devices, real or simulated."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from seedline.edge.belt.sorter_builder import LiveLink
from seedline.edge.devices.camera_factory import open_camera
from seedline.edge.devices.link_factory import open_links
from seedline.edge.settings.belt import BeltProfile
from seedline.edge.settings.cameras import SimulatedCameraSettings
from seedline.edge.settings.recipe import Recipe
from seedline.hardware.cameras.base import Camera
from seedline.hardware.clock import Clock, VirtualClock
from seedline.hardware.ejectors.ejector import Ejector
from seedline.hardware.line_io import LineIO

if TYPE_CHECKING:
    from seedline.edge.belt.simulation import BeltSimulation


@dataclass(frozen=True, slots=True)
class BeltDevices:
    """The open ejector and line I/O of a belt, and a function that opens its camera."""

    clock: Clock
    open_camera: Callable[[], Camera]
    ejector: Ejector
    io: LineIO | None
    simulation: "BeltSimulation | None"

    @property
    def live_link(self) -> LiveLink | None:
        """The link to the valves, or None in virtual time, where this computer's speed does not matter."""
        if isinstance(self.clock, VirtualClock):
            return None
        return LiveLink(self.ejector.timing, is_real=not self.simulation)


@contextmanager
def open_belt_devices(profile: BeltProfile, recipe: Recipe | None, clock: Clock) -> Iterator[BeltDevices]:
    """Open the devices of `profile`. Every output is turned off on entry, and again on any exit."""
    with ExitStack() as stack:
        camera = profile.camera
        if isinstance(camera, SimulatedCameraSettings):
            from seedline.edge.belt.simulation import BeltSimulation  # on demand, so that a real machine starts sooner

            simulation = BeltSimulation(profile, recipe, camera, clock)
            yield BeltDevices(
                clock, simulation.open_camera, simulation.open_ejector(stack), simulation.open_io(stack), simulation
            )
        else:
            ejector, io = stack.enter_context(open_links(profile, clock))
            yield BeltDevices(clock, lambda: open_camera(camera, clock), ejector, io, None)
