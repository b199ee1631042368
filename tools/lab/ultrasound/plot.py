"""A plot of a trace, its modes and its spectrum."""

from typing import BinaryIO

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from seedline.models.heat_damage.trace import Trace
from seedline.models.heat_damage.trace_features import TraceAnalysis, TraceAnalysisConfig, compute_spectrum

_RAW_COLOR = "#a8adb3"
_DENOISED_COLOR = "#1f5fa8"
_BAND_COLORS = {"low": "#e8a33d", "high": "#3f9d6b"}
_SPECTRUM_RANGE = 1e-4  # of the spectrum's peak


def plot_trace(
    title: str, trace: Trace, analysis: TraceAnalysis, config: TraceAnalysisConfig, file: BinaryIO, image_format: str
) -> None:
    """Plot the recorded and the denoised signal, modes and spectrum, and save the figure to `file`."""
    figure = Figure((10, 11), 100)
    grid = {"left": 0.09, "right": 0.97, "top": 0.96, "bottom": 0.055, "hspace": 0.2}
    signal_axes, mode_axes, spectrum_axes = figure.subplots(3, height_ratios=(2, 4, 2), gridspec_kw=grid)
    times_s = trace.start_s + np.arange(len(trace.volts)) / trace.sample_rate_hz
    centred = trace.volts - trace.volts.mean()

    signal_axes.plot(times_s, centred, _RAW_COLOR, linewidth=0.7, label="recorded, minus its mean")
    signal_axes.plot(times_s, analysis.denoised, _DENOISED_COLOR, linewidth=0.9, label="as analysed")
    signal_axes.set_title(title.encode(errors="replace").decode(), parse_math=False, size=10)
    signal_axes.margins(y=0.2)  # space for the legend
    signal_axes.legend(loc="upper right", fontsize=8, ncols=2)

    # One scale for all, so that a mode's height shows its weight in the trace.
    rows = np.vstack([analysis.modes, centred - analysis.modes.sum(axis=0)])
    scale = 0.6 / (np.abs(rows).max() or 1)
    offsets = -np.arange(len(rows))
    mode_axes.plot(times_s, scale * rows.T + offsets, _RAW_COLOR, linewidth=0.7)
    for retained_mode, offset in zip(analysis.retained_modes, offsets, strict=False):
        mode_axes.plot(times_s, scale * retained_mode + offset, _DENOISED_COLOR, linewidth=0.9)
    mode_axes.set_yticks(offsets, [*(f"mode {number}" for number in range(1, len(rows))), "trend"])
    for axes in (signal_axes, mode_axes):
        axes.set_xlim(times_s[0], times_s[-1])
        axes.xaxis.set_major_formatter(EngFormatter("s"))

    frequencies_hz, recorded_amplitudes = compute_spectrum(centred, trace.sample_rate_hz)
    peak = recorded_amplitudes.max() or 1
    spectrum_axes.set(
        xscale="log",
        yscale="log",
        xlim=(frequencies_hz[0], frequencies_hz[-1]),
        ylim=(_SPECTRUM_RANGE * peak, 2 * peak),
    )
    spectrum_axes.plot(frequencies_hz, recorded_amplitudes, _RAW_COLOR, linewidth=0.7)
    spectrum_axes.plot(*compute_spectrum(analysis.denoised, trace.sample_rate_hz), _DENOISED_COLOR, linewidth=0.9)
    for name, band in config.bands.items():
        if name not in config.find_bands_above_nyquist(trace.sample_rate_hz):
            spectrum_axes.axvspan(*band, color=_BAND_COLORS[name], alpha=0.2, linewidth=0, label=f"{name} band")
    spectrum_axes.axvline(analysis.features.centroid_hz, color="black", linestyle=":", linewidth=1, label="centroid")
    spectrum_axes.legend(loc="lower left", fontsize=8, ncols=3)
    spectrum_axes.xaxis.set_major_formatter(EngFormatter("Hz"))
    for axes in (signal_axes, spectrum_axes):
        axes.yaxis.set_major_formatter(EngFormatter("V"))
    figure.savefig(file, format=image_format)
