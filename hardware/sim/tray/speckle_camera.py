"""A simulated speckle camera above the simulated tray, with fault injection."""

import math
from collections.abc import Sequence

import numpy as np

from seedline.hardware.cameras.base import Frame, FramePacer, Image
from seedline.hardware.clock import Clock
from seedline.hardware.errors import DeviceError
from seedline.hardware.sim.tray.sensor_window import PocketContents, SensorWindow, SimulatedTraySeed
from seedline.hardware.sim.tray.speckle_model import SpeckleOptics, SpeckleRenderer

# The damped oscillation of the bench after an impact.
_VIBRATION_AMPLITUDE_PX = 3.0
_VIBRATION_HZ = 23.0
_VIBRATION_DECAY_S = 0.08
# Offsets from the pocket's centre along each axis, in seed diameters.
_MAX_SEED_OFFSET = 0.04  # of a single seed
_DOUBLE_SEED_OFFSET = 0.24  # of each of two seeds


class SimulatedSpeckleCamera:
    """Renders the speckle of the pockets in a `SensorWindow`."""

    incomplete_count = 0

    def __init__(
        self,
        window: SensorWindow,
        clock: Clock,
        rng: np.random.Generator,
        optics: SpeckleOptics,
        fps: float,
        centres: Sequence[tuple[float, float]],
    ) -> None:
        """Create the camera. `centres` has the (x, y) of each of the window's pockets, in pixels."""
        self._window = window
        self._clock = clock
        self._rng = rng
        self._centres = centres
        self._check_connected()
        self.renderer = SpeckleRenderer(optics, rng)
        self._seed_px = optics.seed_px
        self._pacer = FramePacer(clock, fps)
        self._last_exposure_s = -math.inf
        self._pockets: tuple[PocketContents, ...] = ()

    def capture_preview(self, count: int) -> list[Image]:
        """Return the images of the next `count` frames."""
        return [self.read().pixels for _ in range(count)]

    def read(self) -> Frame:
        """Wait for the next exposure that is not dropped, and render its frame."""
        number, exposed_s = self._pacer.schedule_next_exposure()
        if self._rng.random() < self._window.faults.frame_loss_fraction:
            self._clock.sleep_until(exposed_s)
            number, exposed_s = self._pacer.schedule_next_exposure()
        self._clock.sleep_until(exposed_s)
        self._check_connected()
        if (pockets := tuple(self._window.get_pockets())) != self._pockets:
            self._pockets = pockets
            self.renderer.set_seeds(
                [
                    positioned
                    for pair in zip(pockets, self._centres, strict=True)
                    for positioned in self._position_seeds(*pair)
                ]
            )
        power = self._window.faults.laser_power if self._window.is_laser_on(exposed_s) else 0.0
        interval_s = exposed_s - self._last_exposure_s
        self._last_exposure_s = exposed_s
        return Frame(
            number,
            exposed_s,
            self.renderer.render_frame(interval_s, power, self._compute_vibration_px(exposed_s))[..., None],
        )

    def close(self) -> None:
        """Do nothing, because the camera holds no resource."""

    def _position_seeds(
        self, pocket: PocketContents, centre: tuple[float, float]
    ) -> list[tuple[SimulatedTraySeed, float, float]]:
        offsets = (
            self._rng.uniform(-_MAX_SEED_OFFSET, _MAX_SEED_OFFSET, (1, 2))
            if len(pocket) == 1
            else np.outer((-1, 1), (_DOUBLE_SEED_OFFSET, _DOUBLE_SEED_OFFSET))
        )
        return [(seed, x, y) for seed, (x, y) in zip(pocket, centre + self._seed_px * offsets, strict=False)]

    def _compute_vibration_px(self, time_s: float) -> float:
        impact_s = self._window.faults.impact_time_s
        if impact_s is None or not 0 <= (elapsed_s := time_s - impact_s) < 8 * _VIBRATION_DECAY_S:
            return 0.0
        return (
            _VIBRATION_AMPLITUDE_PX
            * math.exp(-elapsed_s / _VIBRATION_DECAY_S)
            * math.cos(2 * math.pi * _VIBRATION_HZ * elapsed_s)
        )

    def _check_connected(self) -> None:
        if self._window.faults.unplugged:
            raise DeviceError("Simulated speckle camera: no response. Check its cable and power.")
