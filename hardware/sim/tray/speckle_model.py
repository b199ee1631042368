"""A physical model of laser speckle, and an assumed model of viable and dead seeds.

The optics are a random field that passes a circular pupil and is integrated over an exposure on a noisy sensor. Each
spatial frequency in the pupil is a complex Gaussian whose autocorrelation is exp(-t / tau). Theory then gives:

- an intensity autocovariance with a full width at half maximum of 1.029 / D, for a pupil of D cycles per pixel;
- a temporal intensity correlation of exp(-2 t / tau);
- a squared contrast of (exp(-2 x) - 1 + 2 x) / (2 x^2), for an exposure of x tau.

A seed's coat scatters a static field and its tissue a dynamic one. Light from deep inside decorrelates too fast to form
speckle, so it is diffuse. Living tissue has a shorter tau and a larger dynamic fraction at the embryo. Its distribution
overlaps that of dead tissue, in which water still moves. The decorrelation rate varies over time, so a short
measurement is less reliable.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from seedline.hardware.cameras.base import Image
from seedline.hardware.sim.tray.sensor_window import SimulatedTraySeed

_AIRY_WIDTH = 1.029
# The number of integration steps within one exposure.
_STEPS_PER_TAU = 4
_MAX_STEPS = 64
_LEVELS_PER_ELECTRON = 0.03
_READ_NOISE = 0.4  # grey levels

DEFAULT_EXPOSURE_S = 0.01
# Mean grey levels at the default exposure.
TRAY_LEVEL = 12.0
SEED_LEVEL = 75.0
_VIABLE_TAU_S = 0.15  # median
_DEAD_TAU_S = 0.5  # median
_LOG_TAU_STD = 0.38  # between seeds
# The mean additional fraction of dynamic light at the embryo.
_VIABLE_EMBRYO_FRACTION = 0.2
_DEAD_EMBRYO_FRACTION = 0.1
_DIFFUSE_FRACTION = 0.35
# The variation over time of the logarithm of one seed's decorrelation rate.
_LOG_RATE_STD = 0.45
_RATE_CORRELATION_TIME_S = 1.5


class SpeckleFields:
    """Independent speckle patches, each with a mean intensity of 1."""

    def __init__(self, count: int, shape: tuple[int, int], speckle_px: float, rng: np.random.Generator) -> None:
        frequency = np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.fftfreq(shape[1]))
        self._pupil = np.flatnonzero(frequency <= _AIRY_WIDTH / speckle_px / 2)
        self._spectra = np.zeros((count, *shape), np.complex64)
        self._rng = rng
        self._modes = self._sample_modes()

    def advance_time(self, elapsed_taus: Image) -> None:
        """Decorrelate each patch by its entry in `elapsed_taus`, which is in units of the correlation time."""
        correlation = np.exp(-elapsed_taus, dtype=np.float32)[:, None]
        self._modes = correlation * self._modes + np.sqrt(1 - correlation**2) * self._sample_modes()

    def compute_amplitudes(self) -> Image:
        """Return the complex amplitude at each pixel of each patch."""
        self._spectra.reshape(len(self._modes), -1)[:, self._pupil] = self._modes
        patches = np.empty_like(self._spectra)
        for spectrum, patch in zip(self._spectra, patches, strict=True):
            cv2.dft(_view_as_float_pairs(spectrum), _view_as_float_pairs(patch), cv2.DFT_INVERSE)
        return patches

    def integrate_intensity(
        self, elapsed_taus: Image, dynamic_amplitude: Image | float = 1.0, static_field: Image | float = 0.0
    ) -> Image:
        """Return the mean intensity of `dynamic_amplitude * field + static_field` over `elapsed_taus`."""
        step_count = min(max(math.ceil(_STEPS_PER_TAU * elapsed_taus.max()), 2), _MAX_STEPS)
        total = np.zeros(self._spectra.shape, np.float32)
        for step in range(step_count):
            self.advance_time(elapsed_taus / step_count * (1 if step else 0.5))
            field = self.compute_amplitudes()
            field *= dynamic_amplitude
            field += static_field
            total += field.real**2 + field.imag**2
        self.advance_time(elapsed_taus / step_count / 2)
        return total / step_count

    def _sample_modes(self) -> Image:
        components = self._rng.standard_normal((len(self._spectra), 2 * len(self._pupil)), np.float32)
        return components.view(np.complex64) / np.float32(math.sqrt(2 * len(self._pupil)))


class NoisyImageSensor:
    """An image sensor with shot noise, read noise, 8-bit quantization and saturation."""

    def __init__(self, shape: tuple[int, int], rng: np.random.Generator) -> None:
        self._noise = _generate_noise_slices(rng.standard_normal(2 * shape[0] * shape[1], np.float32), rng)

    def read(self, intensity: Image) -> Image:
        """Return the 8-bit image of `intensity`, which is in grey levels."""
        noise_std = cv2.sqrt(intensity * _LEVELS_PER_ELECTRON + _READ_NOISE**2)
        return cv2.add(intensity, noise_std * next(self._noise).reshape(intensity.shape), dtype=cv2.CV_8U)


def _generate_noise_slices(pool: Image, rng: np.random.Generator) -> Iterator[Image]:
    """Yield randomly offset slices of `pool`, because new noise per frame would cost more than the optics.

    The offset always changes, so no pixel gets the same sample in two consecutive frames.
    """
    start = 0
    size = len(pool) // 2
    while True:
        start = (start + int(rng.integers(1, size))) % size
        yield pool[start : start + size]


def _view_as_float_pairs(plane: Image) -> Image:
    return plane.view(np.float32).reshape(*plane.shape, 2)


@dataclass(frozen=True, slots=True)
class SpeckleOptics:
    """The image size, exposure and magnification of a simulated speckle camera."""

    shape: tuple[int, int]
    exposure_s: float = DEFAULT_EXPOSURE_S
    speckle_px: float = 2.5
    seed_px: float = 40.0  # the typical seed diameter


class SpeckleRenderer:
    """Renders frames of laser-illuminated seeds on a static tray."""

    def __init__(self, optics: SpeckleOptics, rng: np.random.Generator) -> None:
        self._optics = optics
        self._rng = rng
        self._sensor = NoisyImageSensor(optics.shape, rng)
        self._patch_px = cv2.getOptimalDFTSize(math.ceil(1.2 * optics.seed_px))
        background = (
            TRAY_LEVEL * np.abs(SpeckleFields(1, optics.shape, optics.speckle_px, rng).compute_amplitudes()[0]) ** 2
        )
        self._background = np.pad(background, self._patch_px)  # padded for seeds that cross the image border
        self.set_seeds([])

    def set_seeds(self, seeds: Sequence[tuple[SimulatedTraySeed, float, float]]) -> None:
        """Replace the seeds in view with `seeds`, each given as (seed, x, y)."""
        side = self._patch_px
        count = len(seeds)
        self.corners = np.array([(x, y) for _, x, y in seeds]).reshape(-1, 2).round().astype(int) + side // 2
        self._fields = SpeckleFields(count, (side, side), self._optics.speckle_px, self._rng)
        self._rate_deviations = self._rng.standard_normal(count)
        if seeds:
            self._tau_s, alpha, level, dynamic_fraction = map(
                np.array, zip(*(self._sample_seed_properties(seed) for seed, _, _ in seeds), strict=True)
            )
            coat = SpeckleFields(count, (side, side), self._optics.speckle_px, self._rng).compute_amplitudes()
            speckled_intensity = (1 - _DIFFUSE_FRACTION) * level * alpha
            self._dynamic_amplitude = np.sqrt(speckled_intensity * dynamic_fraction)
            self._static_field = np.sqrt(speckled_intensity * (1 - dynamic_fraction)) * coat
            self._diffuse_intensity = _DIFFUSE_FRACTION * level * alpha
            self._transparency = 1 - alpha

    def render_frame(self, interval_s: float, power: float = 1.0, shift_px: float = 0.0) -> Image:
        """Render the frame whose exposure starts `interval_s` after that of the previous frame."""
        intensity = self._background.copy()
        side = self._patch_px
        if len(self.corners):
            for (x, y), patch, transparency in zip(
                self.corners, self._render_seed_patches(interval_s), self._transparency, strict=True
            ):
                target = intensity[y : y + side, x : x + side]
                target *= transparency
                target += patch
        intensity = intensity[side:-side, side:-side] * np.float32(power * self._optics.exposure_s / DEFAULT_EXPOSURE_S)
        if shift_px:
            shift = np.array([[1, 0, shift_px], [0, 1, shift_px / 2]])
            intensity = cv2.warpAffine(intensity, shift, intensity.shape[::-1], borderMode=cv2.BORDER_REFLECT)
        return self._sensor.read(intensity)

    def _render_seed_patches(self, interval_s: float) -> Image:
        correlation = math.exp(-interval_s / _RATE_CORRELATION_TIME_S)
        exposure_s = self._optics.exposure_s
        self._rate_deviations = correlation * self._rate_deviations + math.sqrt(
            1 - correlation**2
        ) * self._rng.standard_normal(len(self._rate_deviations))
        rates = np.exp(_LOG_RATE_STD * self._rate_deviations) / self._tau_s
        self._fields.advance_time(rates * max(interval_s - exposure_s, 0))
        return np.asarray(
            self._fields.integrate_intensity(rates * exposure_s, self._dynamic_amplitude, self._static_field)
            + self._diffuse_intensity
        )

    def _sample_seed_properties(self, seed: SimulatedTraySeed) -> tuple[float, Image, Image, Image]:
        """Return the seed's correlation time, and its alpha, brightness and dynamic fraction images."""
        rng = np.random.default_rng([seed.number, 7])
        radius = self._optics.seed_px / 2 * (1 + np.clip(rng.normal(0, 0.04), -0.08, 0.08))
        coordinates = np.arange(self._patch_px) - (self._patch_px - 1) / 2
        position = (coordinates + 1j * coordinates[:, None]) * np.exp(2j * np.pi * rng.random()) / radius
        stretch = rng.uniform(1, 1.08)
        normalized_radius = np.hypot(position.real / stretch, position.imag * stretch)
        alpha = np.clip((1 - normalized_radius) * radius + 0.5, 0, 1)
        level = SEED_LEVEL * np.exp(rng.normal(0, 0.07)) * (1 - 0.25 * np.minimum(normalized_radius, 1) ** 2)
        mean_embryo_fraction = _VIABLE_EMBRYO_FRACTION if seed.viable else _DEAD_EMBRYO_FRACTION
        embryo = np.exp(-(np.abs(position - 0.55) ** 2) / 0.18) * rng.normal(mean_embryo_fraction, 0.1)
        dynamic_fraction = np.clip(rng.normal(0.55, 0.05) + embryo, 0.05, 1)
        tau_s = (_VIABLE_TAU_S if seed.viable else _DEAD_TAU_S) * math.exp(rng.normal(0, _LOG_TAU_STD))
        return tau_s, alpha.astype(np.float32), level.astype(np.float32), dynamic_fraction.astype(np.float32)
