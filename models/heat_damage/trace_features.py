"""The eleven features of a trace, in the time domain, the frequency domain and the Hilbert spectrum."""

import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from seedline.models.arrays import Array
from seedline.models.heat_damage.eemd import compute_analytic_signal, decompose_signal, denoise_signal, subtract_mean
from seedline.models.heat_damage.options import (
    EEMD_NOISE_RATIO,
    EEMD_TRIAL_COUNT,
    HIGH_BAND_HZ,
    LOW_BAND_HZ,
    FrequencyBand,
    format_band,
    format_frequency,
)
from seedline.models.heat_damage.trace import Trace


class TraceFeatures(NamedTuple):
    """The features of one trace. The field names are also the columns that `seedline ultrasound` writes."""

    peak_to_peak_v: float
    std_v: float
    crest_factor: float
    impulse_factor: float
    centroid_hz: float
    mean_square_frequency_hz2: float
    inverse_frequency_s: float
    frequency_std_hz: float
    high_band_energy_v2s: float
    low_band_energy_v2s: float
    envelope_mean_v: float


PAPER_FEATURE_NAMES = ("crest_factor", "impulse_factor", "centroid_hz", "high_band_energy_v2s")


class TraceAnalysisConfig(BaseModel):
    """The parameters of feature extraction. A field's alias is its key in the model file."""

    model_config = ConfigDict(extra="forbid", frozen=True, populate_by_name=True)

    low_band_hz: FrequencyBand = LOW_BAND_HZ
    high_band_hz: FrequencyBand = HIGH_BAND_HZ
    trial_count: Annotated[int, Field(alias="trials", ge=1)] = EEMD_TRIAL_COUNT
    noise_ratio: Annotated[float, Field(alias="noise_share", ge=0)] = EEMD_NOISE_RATIO
    seed: int = 0
    denoise: bool = True

    @property
    def bands(self) -> dict[str, FrequencyBand]:
        """The two frequency bands, by the names `low` and `high`."""
        return {"low": self.low_band_hz, "high": self.high_band_hz}

    def find_bands_above_nyquist(self, sample_rate_hz: float) -> list[str]:
        """Return the names of the bands whose upper edge exceeds half of `sample_rate_hz`."""
        return [name for name, band in self.bands.items() if band[1] > sample_rate_hz / 2]

    def describe_nyquist_violation(self, sample_rate_hz: float) -> str:
        """Return a phrase that names the bands above the Nyquist limit, or an empty string if there are none."""
        aliased_bands = [
            f"the {name} band ({format_band(self.bands[name])})"
            for name in self.find_bands_above_nyquist(sample_rate_hz)
        ]
        verb = "go" if len(aliased_bands) > 1 else "goes"
        return (
            f"{' and '.join(aliased_bands)} {verb} above the Nyquist limit of {format_frequency(sample_rate_hz / 2)}"
            if aliased_bands
            else ""
        )


@dataclass(frozen=True, slots=True)
class TraceAnalysis:
    """The modes, denoised signal and features of one trace."""

    modes: Array
    retained_modes: Array  # the part of each mode that denoising retains
    denoised: Array
    features: TraceFeatures  # NaN for a band above the Nyquist limit, and for the ratios of a flat trace


def analyze_trace(volts: Array, sample_rate_hz: float, config: TraceAnalysisConfig) -> TraceAnalysis:
    """Decompose and denoise a trace, and compute its features."""
    modes = decompose_signal(volts, config.trial_count, config.noise_ratio, config.seed)
    echo_cycle_count = min(*config.low_band_hz, *config.high_band_hz) * len(volts) / sample_rate_hz
    retained_modes, denoised = (
        denoise_signal(volts, modes, echo_cycle_count) if config.denoise else (modes, subtract_mean(volts))
    )
    aliased_bands = config.find_bands_above_nyquist(sample_rate_hz)
    high_energy, low_energy = compute_band_energies(
        retained_modes, sample_rate_hz, config.high_band_hz, config.low_band_hz
    )
    with np.errstate(invalid="ignore"):
        values = (
            *compute_time_features(denoised),
            *compute_frequency_features(denoised, sample_rate_hz),
            math.nan if "high" in aliased_bands else high_energy,
            math.nan if "low" in aliased_bands else low_energy,
            np.abs(compute_analytic_signal(denoised)).mean(),
        )
    return TraceAnalysis(modes, retained_modes, denoised, TraceFeatures(*map(float, values)))


def analyze_traces(traces: Sequence[Trace], config: TraceAnalysisConfig) -> Iterator[TraceAnalysis]:
    """Analyze `traces` on all cores, and yield the results in order."""
    core_count = len(os.sched_getaffinity(0))
    with ThreadPoolExecutor(core_count) as executor:
        for start in range(0, len(traces), 4 * core_count):
            batch = traces[start : start + 4 * core_count]
            yield from executor.map(lambda trace: analyze_trace(trace.volts, trace.sample_rate_hz, config), batch)


def compute_time_features(volts: Array) -> tuple[float, float, float, float]:
    """Return the peak-to-peak value, the standard deviation, the crest factor and the impulse factor."""
    peak = np.abs(volts).max()
    return np.ptp(volts), volts.std(), peak / np.sqrt(np.mean(volts**2)), peak / np.abs(volts).mean()


def compute_spectrum(volts: Array, sample_rate_hz: float) -> tuple[Array, Array]:
    """Return the frequencies and their amplitudes, without 0 Hz."""
    return np.fft.rfftfreq(len(volts), 1 / sample_rate_hz)[1:], np.abs(np.fft.rfft(volts))[1:] * 2 / len(volts)


def compute_frequency_features(volts: Array, sample_rate_hz: float) -> tuple[float, float, float, float]:
    """Return the means of f, f squared and 1/f, and the standard deviation of f, all weighted by amplitude."""
    frequencies_hz, amplitudes = compute_spectrum(volts, sample_rate_hz)
    weights = amplitudes / amplitudes.sum()
    centroid_hz = weights @ frequencies_hz
    return (
        centroid_hz,
        weights @ frequencies_hz**2,
        weights @ (1 / frequencies_hz),
        np.sqrt(weights @ (frequencies_hz - centroid_hz) ** 2),
    )


def compute_band_energies(modes: Array, sample_rate_hz: float, *bands: FrequencyBand) -> list[float]:
    """Return, for each band, the energy of the samples at which a mode's instantaneous frequency lies in it.

    EEMD may split one tone between two modes, whose separate energies sum to only half of the tone's. Each mode's
    energy is therefore taken as its product with the full signal, which conserves the total.
    """
    conjugate_sum = compute_analytic_signal(modes.sum(axis=0)).conj()
    energies = np.zeros(len(bands))
    for analytic_mode in map(compute_analytic_signal, modes):  # one at a time: a long trace would need gigabytes
        energy = (analytic_mode * conjugate_sum).real / 2 / sample_rate_hz
        frequencies_hz = np.angle(np.roll(analytic_mode, -1) * analytic_mode.conj()) * sample_rate_hz / (2 * np.pi)
        energies += [energy[(frequencies_hz >= low) & (frequencies_hz < high)].sum() for low, high in bands]
    return [max(total, 0.0) for total in energies.tolist()]
