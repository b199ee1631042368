"""A simulated infrared camera above one pocket of the simulated tray."""

import numpy as np

from seedline.hardware.cameras.base import Frame, Image
from seedline.hardware.clock import Clock
from seedline.hardware.errors import DeviceError
from seedline.hardware.sim.tray.maize_model import SimulatedMaizeKernel, render_infrared_image
from seedline.hardware.sim.tray.sensor_window import SensorWindow


def get_visible_kernels(window: SensorWindow) -> list[SimulatedMaizeKernel]:
    """Return the kernel models of the seeds in the first pocket of `window`."""
    return [SimulatedMaizeKernel.from_grade(seed.number, seed.damage) for seed in window.get_pockets()[0]]


class SimulatedInfraredCamera:
    """An infrared camera that renders a frame only when it is read, because no other frame is used."""

    incomplete_count = 0

    def __init__(self, window: SensorWindow, clock: Clock, rng: np.random.Generator, fps: float, bits: int) -> None:
        self._window = window
        self._clock = clock
        self._rng = rng
        self._fps = fps
        self._bits = bits
        self._check_connected()

    def capture_preview(self, count: int) -> list[Image]:
        """Return the images of the next `count` frames."""
        return [self.read().pixels for _ in range(count)]

    def read(self) -> Frame:
        """Wait for the next frame time, and render that frame."""
        number = int(self._clock.get_time_s() * self._fps) + 1
        self._clock.sleep_until(number / self._fps)
        self._check_connected()
        pixels = render_infrared_image(get_visible_kernels(self._window), self._bits, self._rng)
        return Frame(number, number / self._fps, pixels[..., None])

    def close(self) -> None:
        """Do nothing, because the camera holds no resource."""

    def _check_connected(self) -> None:
        if self._window.faults.unplugged:
            raise DeviceError("The simulated infrared camera is unplugged.")
