"""Latency histograms of a run's stages, kept per time slice so that drift and noise are visible."""

from collections import defaultdict

from seedline.hardware.host.latency import LatencyHistogram
from seedline.tools.bench.results import PERCENTILES, LatencyPlotData, LatencySummary

StageHistograms = defaultdict[str, LatencyHistogram]

_ROUND_COUNT = 5
_SLICE_COUNT = 50
_PLOTTED_PERCENTS = (1, 10, 25, 50, 75, 90, 95, 98, 99, 99.5, 99.8, 99.9, 99.99, 100)


class StageTimings:
    """The durations of each stage during a run of about `duration_s`."""

    def __init__(self, duration_s: float) -> None:
        self._slice_s = duration_s / _SLICE_COUNT
        self._start_s: float | None = None
        self._slices: defaultdict[int, StageHistograms] = defaultdict(lambda: defaultdict(LatencyHistogram))

    def get_slice(self, time_s: float) -> StageHistograms:
        """Return the histograms for samples taken at `time_s`. The first call defines the start of the run."""
        if self._start_s is None:
            self._start_s = time_s
        return self._slices[int((time_s - self._start_s) / self._slice_s)]

    def merge_slices(self, stage: str) -> LatencyHistogram:
        """Return the histogram of `stage` over the whole run."""
        return LatencyHistogram.from_histograms(self._get_histograms(stage).values())

    def summarize_stage(self, stage: str) -> LatencySummary:
        """Return the percentiles of `stage`, over the whole run and in up to five consecutive rounds."""
        merged = self.merge_slices(stage)
        slices = list(self._get_histograms(stage).values())
        round_count = min(_ROUND_COUNT, len(slices))
        rounds = [
            LatencyHistogram.from_histograms(
                slices[index * len(slices) // round_count : (index + 1) * len(slices) // round_count]
            )
            for index in range(round_count)
        ]
        return LatencySummary(
            p50=_compute_percentile_ms(merged, 50),
            p99=_compute_percentile_ms(merged, 99),
            p99_9=_compute_percentile_ms(merged, 99.9),
            worst=_compute_percentile_ms(merged, 100),
            sample_count=merged.count,
            rounds={
                name: [_compute_percentile_ms(histogram, PERCENTILES[name]) for histogram in rounds]
                for name in ("p50", "p99")
            },
        )

    def summarize_stages(self, *stages: str) -> dict[str, LatencySummary]:
        """Return the summary of each of `stages` that has samples."""
        return {stage: self.summarize_stage(stage) for stage in stages if self._get_histograms(stage)}

    def build_plot_data(self, *stages: str) -> dict[str, LatencyPlotData]:
        """Return the chart data of each of `stages` that has samples."""
        return {stage: self._build_stage_plot_data(stage) for stage in stages if self._get_histograms(stage)}

    def _build_stage_plot_data(self, stage: str) -> LatencyPlotData:
        merged = self.merge_slices(stage)
        return LatencyPlotData(
            slice_s=self._slice_s,
            slices_ms=[
                (index, _compute_percentile_ms(histogram, 50), _compute_percentile_ms(histogram, 100))
                for index, histogram in self._get_histograms(stage).items()
            ],
            percentiles_ms=[
                (percent, _compute_percentile_ms(merged, percent))
                for percent in _PLOTTED_PERCENTS
                if _is_resolved(merged, percent)
            ],
        )

    def _get_histograms(self, stage: str) -> dict[int, LatencyHistogram]:
        """Return the histograms of `stage` by slice index, in time order."""
        return {index: stages[stage] for index, stages in sorted(self._slices.items()) if stage in stages}


def _compute_percentile_ms(histogram: LatencyHistogram, percent: float) -> float:
    return round(1e3 * histogram.compute_percentile_s(percent), 3)


def _is_resolved(histogram: LatencyHistogram, percent: float) -> bool:
    """Return whether at least one sample exceeds the percentile. The median and the maximum always qualify."""
    return percent in (50, 100) or round(histogram.count * (100 - percent)) >= 100
