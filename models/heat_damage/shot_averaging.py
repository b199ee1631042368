"""The ultrasound shots at one kernel, and a check that they are repeatable enough to average."""

from dataclasses import dataclass

import numpy as np

from seedline.models.arrays import Array
from seedline.models.heat_damage.trace import Trace
from seedline.models.heat_damage.trace_features import TraceAnalysisConfig

_MIN_ECHO_TO_NOISE_RATIO = 8.0  # in power. Noise alone gives 1, and 3.3 in the strongest tenth of its spectrum.
_MIN_ECHO_FRACTION = 0.4


@dataclass(frozen=True, slots=True)
class ShotSeries:
    """The traces of repeated laser shots at one kernel."""

    volts: Array  # one row per shot
    sample_rate_hz: float
    start_s: float = 0.0

    @property
    def mean_trace(self) -> Trace:
        """The average of the shots."""
        return Trace(self.volts.mean(axis=0), self.sample_rate_hz, self.start_s)


def find_repeatability_problem(shots: ShotSeries, config: TraceAnalysisConfig | None) -> str | None:
    """Return a message that says why `shots` cannot be averaged, or None if they can.

    An echo repeats from shot to shot, and noise does not. Both are measured within the bands of `config`, or in the
    strongest tenth of the spectrum if it is None.
    """
    shot_count, sample_count = shots.volts.shape
    frequencies_hz = np.fft.rfftfreq(sample_count, 1 / shots.sample_rate_hz)[1:]
    spectra = np.fft.rfft(shots.volts)[:, 1:]
    if config:
        edges = (*config.low_band_hz, *config.high_band_hz)
        spectra = spectra[:, (frequencies_hz >= min(edges)) & (frequencies_hz <= max(edges))]
    else:
        magnitudes = np.abs(spectra.mean(axis=0))
        spectra = spectra[:, magnitudes >= np.quantile(magnitudes, 0.9)]
    echo = spectra.mean(axis=0)
    echo_power = np.vdot(echo, echo).real
    noise_power = spectra.var(axis=0, ddof=1).sum() / shot_count
    if echo_power <= _MIN_ECHO_TO_NOISE_RATIO * noise_power:
        return "No echo stands out from the noise. Check the probe's coupling and cable, and the laser's aim."
    if missing_echo_count := int(((spectra @ echo.conj()).real < _MIN_ECHO_FRACTION * echo_power).sum()):
        return (
            f"{missing_echo_count} of {shot_count} shots lack the echo. "
            "Check the trigger's level and the probe's coupling."
        )
    return None
