"""Ensemble empirical mode decomposition (Wu and Huang 2009), and denoising with its modes."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from seedline.models.arrays import Array
from seedline.models.heat_damage.emd import SiftingWorkspace, accumulate_modes

_NOISE_MARGIN = 5.0  # the power ratio at which the gain is 0.5. Noise reaches it less than 1% of the time.


def subtract_mean(signal: Array) -> Array:
    """Return `signal` minus its mean. A constant signal gives exact zeros, free of rounding error."""
    shifted = np.asarray(signal, np.float64) - signal[0]
    return np.asarray(shifted - shifted.mean())


def generate_ensemble_noise(sample_count: int, trial_count: int, seed: int) -> Iterator[Array]:
    """Yield `trial_count` draws of white noise with a standard deviation of 1.

    Each draw is used with both signs, so that the noise cancels in the ensemble mean.
    """
    rng = np.random.RandomState(seed)  # unlike a Generator's, its stream is the same in every release of NumPy
    for trial in range(0, trial_count, 2):
        noise = rng.standard_normal(sample_count)
        yield noise
        if trial + 1 < trial_count:
            yield -noise


def decompose_signal(signal: Array, trial_count: int, noise_ratio: float, seed: int) -> Array:
    """Return the EEMD modes of `signal`, one per row, from the highest frequency to the lowest.

    `noise_ratio` is the standard deviation of the added noise divided by that of `signal`. The low-frequency modes of a
    long trace are sifted from a decimated residual, so that the run time is linear in its length.
    """
    centred = subtract_mean(signal)
    row_count = int(math.log2(len(signal)))
    workspace = SiftingWorkspace.from_sample_count(len(signal))
    deviation = centred.std()
    sums: dict[int, Array] = {}  # the sums of the modes, by the sample count at which they were sifted
    for noise in generate_ensemble_noise(len(signal), trial_count, seed):
        residual = centred + noise_ratio * deviation * noise
        row = 0
        while True:
            if len(residual) not in sums:
                sums[len(residual)] = np.zeros((row_count, len(residual)))
            if not (row := accumulate_modes(residual, sums[len(residual)], row, workspace)):
                break
            residual = residual[::2].copy()
    for coarse_length, fine_length in itertools.pairwise(sorted(sums)):
        for row, coarse_mode in enumerate(sums.pop(coarse_length)):
            sums[fine_length][row] += _upsample_signal(coarse_mode)[:fine_length]
    modes = sums[len(signal)]
    modes /= trial_count
    return modes[: np.count_nonzero(modes.any(axis=1))]


def _upsample_signal(signal: Array) -> Array:
    """Return `signal` at twice its sample rate, by cubic interpolation through four neighbours."""
    midpoints = np.convolve(
        np.pad(signal, (1, 2), "reflect", reflect_type="odd"), np.array([-1, 9, 9, -1]) / 16, "valid"
    )
    return np.column_stack([signal, midpoints]).ravel()


def compute_analytic_signal(signals: Array) -> Array:
    """Return the analytic signal along the last axis.

    This equals `scipy.signal.hilbert`, which takes longer to import than a directory of traces takes to analyze.
    """
    sample_count = signals.shape[-1]
    one_sided_spectrum = np.fft.rfft(signals)
    one_sided_spectrum[..., 1 : (sample_count + 1) // 2] *= 2
    return np.fft.ifft(one_sided_spectrum, sample_count)


def _attenuate_noise(signal: Array, modes: Array) -> Array:
    """Return `modes`, each attenuated wherever its envelope falls to the level of white noise.

    An echo and noise often share a mode, so the gain varies over time. Sifting halves the power of white noise from one
    mode to the next (Flandrin and others 2004). The median of the spectrum estimates the noise power, because echoes
    occupy few of its bins.
    """
    noise_power = np.median(np.abs(np.fft.rfft(signal)) ** 2) / math.log(2) / len(signal)
    attenuated = np.empty_like(modes)
    for row, mode in enumerate(modes):
        noise_floor = _NOISE_MARGIN * noise_power / 2 ** (row + 1)
        power = np.abs(compute_analytic_signal(mode)) ** 2 / 2
        attenuated[row] = mode / (1 + (noise_floor / (power + 1e-30 * power.max())) ** 3)
    return attenuated


def denoise_signal(signal: Array, modes: Array, echo_cycle_count: float) -> tuple[Array, Array]:
    """Return the retained part of each mode, and the denoised signal.

    Components with fewer than two cycles in the trace are removed as drift if the remainder is an echo, that is, if
    most of its energy lies at `echo_cycle_count` cycles or more. Otherwise they are the signal, as in a step.
    """
    retained_modes = _attenuate_noise(signal, modes)
    centred = subtract_mean(signal)
    non_drift_fractions = np.array([_compute_energy_fraction(2, mode) for mode in modes])
    if _compute_energy_fraction(echo_cycle_count, reconstruction := non_drift_fractions @ retained_modes) > 0.5:
        retained_modes *= non_drift_fractions[:, None]
    else:
        reconstruction = centred - (modes.sum(axis=0) - retained_modes.sum(axis=0))
    spectrum = np.fft.rfft(reconstruction)
    magnitudes = np.minimum(np.abs(spectrum), np.abs(np.fft.rfft(centred)))  # excludes the added noise
    return retained_modes, np.fft.irfft(magnitudes * np.exp(1j * np.angle(spectrum)), len(signal))


def _compute_energy_fraction(min_cycle_count: float, signal: Array) -> float:
    """Return the fraction of the energy of `signal` at `min_cycle_count` or more cycles per trace."""
    power = np.abs(np.fft.rfft(signal)) ** 2
    return float(power[math.ceil(min_cycle_count) :].sum() / max(power.sum(), 1e-300))
