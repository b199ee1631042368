"""A model of the ultrasound echo and the infrared image of maize kernels with graded heat damage.

The parameters are plausible assumptions, not measurements, because no recording of real kernels is public.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

Float64Array = NDArray[np.float64]

DAMAGE_GRADE_COUNT = 3
IMAGE_SIZE_PX = 160
# The default acquisition window, which contains the echoes.
SAMPLE_RATE_HZ = 1e8
SAMPLE_COUNT = 1000
START_S = 4e-6
_MEAN_DAMAGE_BY_GRADE = (0.0, 0.55, 0.75, 1.0)
_DAMAGE_STD = 0.22  # within a grade, so that adjacent grades overlap
_WATER_DELAY_S = 5.4e-6  # the kernel is 8 mm from the probe
_PROBE_CENTRE_HZ = 4e6
_PROBE_BANDWIDTH_HZ = 1.5e6
_NOISE_V = 0.02
_DRIFT_V = 0.015
_JITTER_S = 4e-9
_SCATTERER_COUNT = 12


@dataclass(frozen=True, slots=True)
class SimulatedMaizeKernel:
    """The ground-truth properties of one maize kernel."""

    random_seed: int  # determines the texture, shape and pose
    internal_damage: float
    surface_damage: float  # independent noise on the two damage values is why two sensors outperform one
    thickness_m: float
    absorption: float

    @classmethod
    def from_grade(cls, number: int, grade: int) -> "SimulatedMaizeKernel":
        """Create the kernel with the serial `number` and the damage `grade`, deterministically."""
        rng = np.random.default_rng([number, grade])
        internal_damage, surface_damage = (_MEAN_DAMAGE_BY_GRADE[grade] + _DAMAGE_STD * rng.standard_normal(2)).tolist()
        return cls(
            int(rng.integers(1 << 62)),
            internal_damage,
            surface_damage,
            rng.normal(4.2e-3, 0.25e-3),
            rng.lognormal(0, 0.12),
        )

    @property
    def sound_speed_m_s(self) -> float:
        """The speed of sound in the kernel, which damage reduces."""
        return 2200 * (1 - 0.2 * self.internal_damage)

    @property
    def attenuation_per_m_hz(self) -> float:
        """The attenuation in nepers per metre and hertz, which damage increases."""
        return 4e-5 * float(np.exp(0.9 * self.internal_damage))


def compute_echo(kernel: SimulatedMaizeKernel, times_s: Float64Array) -> Float64Array:
    """Return the noise-free signal at `times_s`: the transmitted pulse, its reverberation, and crack scattering.

    The probe's passband is Gaussian. Attenuation proportional to frequency keeps it Gaussian, with a lower centre
    frequency and amplitude.
    """
    rng = np.random.default_rng(kernel.random_seed)
    paths_m = kernel.thickness_m * np.concatenate([[1, 3], rng.uniform(1.1, 2.8, _SCATTERER_COUNT)])[:, None]
    scatter_std = 0.06 * np.exp(1.1 * kernel.internal_damage)
    amplitudes = np.concatenate([[1, 0.5], rng.normal(0, scatter_std, _SCATTERER_COUNT)])[:, None]
    loss_s = kernel.attenuation_per_m_hz * paths_m
    centre_hz = np.maximum(_PROBE_CENTRE_HZ - loss_s * _PROBE_BANDWIDTH_HZ**2, 0)
    relative_times_s = times_s - _WATER_DELAY_S - paths_m / kernel.sound_speed_m_s
    pulses = np.exp(
        -loss_s * (_PROBE_CENTRE_HZ + centre_hz) / 2 - 2 * (np.pi * _PROBE_BANDWIDTH_HZ * relative_times_s) ** 2
    )
    return np.asarray(
        kernel.absorption * (amplitudes * pulses * np.sin(2 * np.pi * centre_hz * relative_times_s)).sum(axis=0)
    )


def simulate_shot(echo_v: Float64Array, times_s: Float64Array, rng: np.random.Generator) -> Float64Array:
    """Return `echo_v` with one laser pulse's energy and timing jitter, and the amplifier's noise and drift."""
    jittered = np.interp(times_s + rng.normal(0, _JITTER_S), times_s, echo_v)
    drift = _DRIFT_V * np.sin(2 * np.pi * (rng.uniform(2e4, 1e5) * times_s + rng.random()))
    return np.asarray(rng.normal(1, 0.05) * jittered + drift + rng.normal(0, _NOISE_V, len(echo_v)))


def simulate_averaged_trace(kernel: SimulatedMaizeKernel, rng: np.random.Generator) -> Float64Array:
    """Return the mean of ten shots in the default acquisition window."""
    times_s = START_S + np.arange(SAMPLE_COUNT) / SAMPLE_RATE_HZ
    echo_v = compute_echo(kernel, times_s)
    return np.asarray(np.mean([simulate_shot(echo_v, times_s, rng) for _ in range(10)], axis=0))


def render_infrared_image(
    kernels: Sequence[SimulatedMaizeKernel], bits: int, rng: np.random.Generator
) -> NDArray[np.uint16 | np.uint8]:
    """Render a pocket that holds zero, one or two `kernels`, with a depth of `bits`."""
    image = np.full((IMAGE_SIZE_PX, IMAGE_SIZE_PX), 0.12, np.float32)
    for index, kernel in enumerate(kernels):
        alpha, surface = _render_surface(kernel, 62 * (index - (len(kernels) - 1) / 2))
        image += alpha * (surface - image)
    image += 0.004 * rng.standard_normal(image.shape, np.float32)
    return np.asarray(image.clip(0, 1) * (2**bits - 1), np.uint16 if bits > 8 else np.uint8)


def _render_surface(
    kernel: SimulatedMaizeKernel, x_offset_px: float
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the kernel's alpha and brightness images: a smooth dome with wrinkles that grow with surface damage."""
    rng = np.random.default_rng(kernel.random_seed + 1)
    coordinates = np.arange(IMAGE_SIZE_PX, dtype=np.float32) - IMAGE_SIZE_PX / 2
    x = coordinates - (x_offset_px + rng.normal(0, 2))
    y = coordinates[:, None] - rng.normal(0, 2)
    angle = rng.normal(0, 0.2)
    scale = rng.normal(1, 0.04)
    along = (y * float(np.cos(angle)) - x * float(np.sin(angle))) / (48 * scale)
    across = (x * float(np.cos(angle)) + y * float(np.sin(angle))) / (34 * scale * (1 - 0.15 * along.clip(-1, 1)))
    radius = (np.abs(along) ** 2.5 + np.abs(across) ** 2.5) ** 0.4

    def sample_texture(width_px: float, length_px: float) -> NDArray[np.float32]:
        field = cv2.GaussianBlur(rng.standard_normal(radius.shape, np.float32), (0, 0), width_px, sigmaY=length_px)
        return np.asarray(field / field.std())

    wrinkles = 0.012 * float(np.exp(1.5 * kernel.surface_damage)) * (np.abs(sample_texture(2.2, 4.5)) - 0.8)
    surface = (
        rng.normal(0.62, 0.04)
        * (1 - 0.2 * radius**2)
        * (1 + 0.012 * sample_texture(0.8, 0.8) + 0.01 * sample_texture(7, 7) + wrinkles)
    )
    return ((1 - radius) * 30).clip(0, 1), surface
