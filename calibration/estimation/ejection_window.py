"""Estimation of each edge of the ejection window from a single count of ejected seeds.

A pulse ejects a seed if it starts early enough and ends late enough, both in time and across the belt. In a sweep, each
seed gets a pulse with a different start (or end), evenly distributed over a range, while the other end extends well
beyond the window. The number of ejected seeds then locates the edge in that range. The camera gives each seed's
position, so the estimate accounts for seeds that were hit by another seed's pulse or were in a dead lane.

Edges are measured from the ends of a seed's middle half, which the air is assumed to have to hit. If a machine needs
more or less than that, both edges move by the same amount and the window's midpoint is unaffected.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

import numpy as np

from seedline.calibration.estimation.ejection_trial import EjectionTrial, TrialPulse, run_ejection_trial
from seedline.calibration.machine_control import MAX_FEED_SEEDS_PER_S, CalibrationMachine
from seedline.calibration.plots import CalibrationPlot
from seedline.calibration.technician import EncodedFigure, StepError
from seedline.edge.belt.pipeline.verdicts import TrackedSeed
from seedline.edge.belt.scene_builder import build_geometry
from seedline.models.arrays import Array

EDGE_STD_MM = 0.15  # the seed-to-seed standard deviation of a window edge
_SEARCH_RANGE_FACTOR = 1.2  # the edge is searched for in this multiple of the swept range
_PULSE_COVERAGE_FACTOR = 1.6  # the fixed end of a pulse extends to this multiple of the swept range
_COUNT_ERROR_FRACTION = 0.015  # the standard deviation of a count, relative to the number of pulses
_MAX_ATTEMPTS = 3
_MAX_CROSSTALK_FRACTION = 0.12  # of the seeds, which may be hit by another seed's pulse


class WindowAxis(Enum):
    """An axis of the ejection window. The value is its display unit and the factor that converts to that unit."""

    TIME = "ms", 1e3  # its values are in seconds
    ACROSS = "mm", 1.0


class WindowEdge(Enum):
    """An edge of the ejection window. The value is the direction from that edge into the window."""

    START = 1
    END = -1


@dataclass(frozen=True, slots=True)
class EjectionWindow:
    """The latest start and earliest end that still eject a seed on one axis, relative to where the profile aims."""

    start: float
    end: float
    uncertainty: float  # the largest plausible error of either edge

    @property
    def midpoint(self) -> float:
        """The centre of the window, which is the best aim."""
        return (self.start + self.end) / 2

    def get_edge(self, side: WindowEdge) -> float:
        """Return the position of the edge on `side`."""
        return self.start if side is WindowEdge.START else self.end

    def shift_by(self, offset: float) -> "EjectionWindow":
        """Return the window with both edges moved by `offset`."""
        return replace(self, start=self.start + offset, end=self.end + offset)


class EdgeEstimate(NamedTuple):
    """The result of one sweep."""

    edge: float
    standard_error: float  # one standard deviation
    figure: EncodedFigure


class WindowNotFoundError(StepError):
    """The pulses miss the seeds throughout the searched range."""


def generate_low_discrepancy_sequence() -> Iterator[float]:
    """Return the golden-ratio sequence in [0, 1).

    Every prefix is evenly distributed, which matters because the number of seeds is not known in advance.
    """
    return (count * (math.sqrt(5) - 1) / 2 % 1 for count in itertools.count(1))


def compute_hit_half_widths(seed: TrackedSeed) -> dict[WindowAxis, float]:
    """Return the half-width of the seed's middle half on each axis."""
    return {
        WindowAxis.TIME: (seed.head_mm - seed.tail_mm) / 4 / seed.speed_mm_s,
        WindowAxis.ACROSS: (seed.right_mm - seed.left_mm) / 4,
    }


class WindowEstimator:
    """Holds the current estimate of the ejection window on both axes, and runs the sweeps that refine it."""

    def __init__(
        self, machine: CalibrationMachine, speed_mm_s: float, time_window: EjectionWindow, across_window: EjectionWindow
    ) -> None:
        self.machine = machine
        self.speed_mm_s = speed_mm_s
        self.windows = {WindowAxis.TIME: time_window, WindowAxis.ACROSS: across_window}
        valves = machine.profile.ejector
        self._jitter_s = machine.devices.ejector.timing.jitter_s
        self._pitch_mm = valves.pitch_mm
        self._response_s = valves.response_ms / 1e3
        self.pulse_s = max(valves.pulse_ms, valves.min_pulse_ms) / 1e3 + self._jitter_s
        self._working_lanes = valves.nozzles.keys()
        self._width_mm = build_geometry(machine.profile, machine.get_empty_belt_images()[0].shape).width_mm

    @property
    def edge_std_s(self) -> float:
        """The seed-to-seed standard deviation of an edge in time, including the link's jitter."""
        return EDGE_STD_MM / self.speed_mm_s + self._jitter_s / 3

    @property
    def lead_s(self) -> float:
        """How long before a seed's arrival the earliest pulse of a sweep can start."""
        time_window = self.windows[WindowAxis.TIME]
        return self._response_s - time_window.midpoint + _PULSE_COVERAGE_FACTOR * time_window.uncertainty + self.pulse_s

    def compute_command_time_s(self, seed: TrackedSeed) -> float:
        """Return the midpoint of the pulse that the current profile would command for `seed`."""
        return seed.arrival_s - self._response_s

    def get_candidate_lanes(self, seed: TrackedSeed) -> range:
        """Return the lanes that `seed` may be in, given the uncertainty across the belt."""
        across_window = self.windows[WindowAxis.ACROSS]
        first, last = (
            int((seed.x_mm + across_window.midpoint + side * across_window.uncertainty) // self._pitch_mm)
            for side in (-1, 1)
        )
        return range(first, last + 1)

    def are_lanes_in_service(self, lanes: range) -> bool:
        """Return whether all of `lanes` exist and are in service."""
        return all(lane in self._working_lanes for lane in lanes)

    def locate_edge(
        self, axis: WindowAxis, side: WindowEdge, seed_count: int, final_uncertainty: float
    ) -> EdgeEstimate:
        """Sweep over the window's uncertainty, and shift the whole window to the estimated edge."""
        estimate = self._search_edge(axis, side, seed_count)
        window = self.windows[axis]
        self.windows[axis] = replace(
            window.shift_by(estimate.edge - window.get_edge(side)),
            uncertainty=max(final_uncertainty, 4 * estimate.standard_error),
        )
        return estimate

    def refine_start_edge(self, axis: WindowAxis, seed_count: int, target_uncertainty: float) -> None:
        """Locate the window's start repeatedly, until its uncertainty is near `target_uncertainty`."""
        for _ in range(_MAX_ATTEMPTS):
            self.locate_edge(axis, WindowEdge.START, seed_count, target_uncertainty)
            if self.windows[axis].uncertainty < 1.5 * target_uncertainty:
                return

    def measure_edges(
        self, axis: WindowAxis, seed_count: int, end_uncertainty: float, final_uncertainty: float
    ) -> tuple[EdgeEstimate, EdgeEstimate]:
        """Sweep both edges of a window whose start has been located, and return their estimates."""
        start = self.locate_edge(axis, WindowEdge.START, seed_count, end_uncertainty)
        end = self._search_edge(axis, WindowEdge.END, seed_count)
        self.windows[axis] = EjectionWindow(start.edge, end.edge, final_uncertainty)
        return start, end

    def _search_edge(self, axis: WindowAxis, side: WindowEdge, seed_count: int) -> EdgeEstimate:
        """Sweep for an edge. An estimate near the end of the range may lie beyond it, so re-centre and repeat."""
        for _ in range(_MAX_ATTEMPTS):
            window = self.windows[axis]
            if axis is WindowAxis.TIME:
                window = replace(window, uncertainty=min(window.uncertainty, self.machine.max_pulse_s / 3))
            estimate = self._run_sweep(axis, side, window, seed_count)
            if abs(estimate.edge - window.get_edge(side)) < 0.8 * self._compute_half_range(axis, window):
                return estimate
            self.windows[axis] = replace(
                window.shift_by(estimate.edge - window.get_edge(side)), uncertainty=1.5 * window.uncertainty
            )
        raise WindowNotFoundError(
            "Edge of the window",
            f"not found in {_MAX_ATTEMPTS} sweeps",
            "found",
            "The counts are inconsistent. Check the air pressure, empty the reject bin before each sample, "
            "and use seeds that lie still on the belt.",
        )

    def _compute_half_range(self, axis: WindowAxis, window: EjectionWindow) -> float:
        """Return half of a sweep's range. Across the belt, a pulse can start only at a lane boundary."""
        return max(window.uncertainty, self._pitch_mm / 2) if axis is WindowAxis.ACROSS else window.uncertainty

    def _run_sweep(self, axis: WindowAxis, side: WindowEdge, window: EjectionWindow, seed_count: int) -> EdgeEstimate:
        """Run one trial, and return the likelihood-weighted mean of the edge positions given the ejected count."""
        fractions = generate_low_discrepancy_sequence()
        half_range = self._compute_half_range(axis, window)
        is_coarse = self.windows[WindowAxis.ACROSS].uncertainty > 2 * self._pitch_mm
        spread = half_range - self._pitch_mm / 2 if axis is WindowAxis.ACROSS else half_range
        opposite_edge = window.end if side is WindowEdge.START else window.start

        def plan_pulse(seed: TrackedSeed) -> TrialPulse | None:
            half_width = compute_hit_half_widths(seed)[axis]
            sign = side.value
            swept_edge = window.get_edge(side) + spread * (2 * next(fractions) - 1) + sign * half_width
            far_edge = opposite_edge + sign * (_PULSE_COVERAGE_FACTOR * half_range - half_width)
            pulse = (
                self._plan_time_pulse(seed, swept_edge, far_edge, sign)
                if axis is WindowAxis.TIME
                else self._plan_across_pulse(seed, swept_edge, far_edge, sign)
            )
            return pulse if is_coarse or self.are_lanes_in_service(pulse.lanes) else None

        trial = run_ejection_trial(
            self.machine, seed_count, self.speed_mm_s, self.lead_s, plan_pulse, seeds_per_s=self._compute_feed_rate()
        )
        if len(trial.pulses) < seed_count / 6:
            raise StepError(
                "Seeds aimed at",
                f"{len(trial.pulses)} of {len(trial.seeds)}",
                f"at least {math.ceil(seed_count / 6)}",
                "Feed more slowly. If pulses come too late, move the valve bar downstream or slow the belt.",
            )
        ejected_count = self.machine.count_rejects(2 * len(trial.seeds))
        if is_coarse and axis is WindowAxis.TIME and ejected_count <= self._estimate_max_random_hits(trial, half_range):
            remedy = "Check the air supply, and that seeds pass in front of the nozzles."
            raise WindowNotFoundError("Seeds ejected", f"{ejected_count} of {len(trial.seeds)}", "some", remedy)
        self.speed_mm_s = trial.speed_mm_s
        shifts = np.linspace(-_SEARCH_RANGE_FACTOR * half_range, _SEARCH_RANGE_FACTOR * half_range, 300)
        probabilities = self._compute_hit_probabilities(trial, axis, shifts)
        expected = probabilities.sum(axis=0)
        variance = (
            (probabilities * (1 - probabilities)).sum(axis=0) + 0.3 + (_COUNT_ERROR_FRACTION * len(trial.pulses)) ** 2
        )
        negative_log_likelihood = (expected - ejected_count) ** 2 / (2 * variance)
        edges = window.get_edge(side) + shifts
        weights = np.exp(negative_log_likelihood.min() - negative_log_likelihood)
        edge = float(np.average(edges, weights=weights))
        standard_error = math.sqrt(np.average((edges - edge) ** 2, weights=weights))

        unit, factor = axis.value
        edge_name = {WindowEdge.START: "Latest start", WindowEdge.END: "Earliest end"}[
            side
        ] + f" at {self.speed_mm_s:.0f} mm/s"
        if axis is WindowAxis.ACROSS:
            edge_name = {WindowEdge.START: "Near side", WindowEdge.END: "Far side"}[side] + " of the air"
        title = f"{edge_name}: {edge * factor:+.2f} {unit}"
        plot = CalibrationPlot(
            title,
            f"Edge, relative to the profile ({unit})",
            "Seeds ejected",
            edges * factor,
            np.append(expected, (0, ejected_count)),
        )
        figure = plot.add_line(edges * factor, expected).mark_estimate(edge * factor, ejected_count).render_figure()
        self.machine.technician.show_message(f"{ejected_count} of {len(trial.seeds)} ejected. {title}.", figure)
        return EdgeEstimate(edge, standard_error, figure)

    def _compute_feed_rate(self) -> float:
        """Return the highest feed rate, in seeds per second, at which few seeds are hit by another seed's pulse."""
        air_s = _PULSE_COVERAGE_FACTOR * self.windows[WindowAxis.TIME].uncertainty + self.pulse_s
        air_mm = 2 * self.windows[WindowAxis.ACROSS].uncertainty + self._pitch_mm
        return min(_MAX_CROSSTALK_FRACTION / air_s / min(air_mm / self._width_mm, 1), MAX_FEED_SEEDS_PER_S)

    def _estimate_max_random_hits(self, trial: EjectionTrial, half_range_s: float) -> float:
        """Return an upper bound on the number of seeds that completely mistimed pulses would eject."""
        expected_count = float(
            self._compute_hit_probabilities(trial, WindowAxis.TIME, half_range_s * np.linspace(4, 12, 300))
            .sum(axis=0)
            .mean()
        )
        return expected_count + 2 * math.sqrt(expected_count) + 1

    def _plan_time_pulse(self, seed: TrackedSeed, swept_edge: float, far_edge: float, sign: int) -> TrialPulse:
        far_edge = swept_edge + sign * max(sign * (far_edge - swept_edge), self.pulse_s)
        return TrialPulse(
            self.get_candidate_lanes(seed),
            self.compute_command_time_s(seed) + min(swept_edge, far_edge),
            self.compute_command_time_s(seed) + max(swept_edge, far_edge),
        )

    def _plan_across_pulse(self, seed: TrackedSeed, swept_edge: float, far_edge: float, sign: int) -> TrialPulse:
        lane_boundary = round((seed.x_mm + swept_edge) / self._pitch_mm)
        lane_count = max(math.ceil(sign * ((seed.x_mm + far_edge) / self._pitch_mm - lane_boundary)), 1)
        time_window = self.windows[WindowAxis.TIME]
        midpoint_s = self.compute_command_time_s(seed) + time_window.midpoint
        half_duration_s = time_window.uncertainty + self.pulse_s / 2
        first = min(lane_boundary, lane_boundary + sign * lane_count)
        return TrialPulse(range(first, first + lane_count), midpoint_s - half_duration_s, midpoint_s + half_duration_s)

    def _compute_hit_probabilities(self, trial: EjectionTrial, axis: WindowAxis, shifts: Array) -> Array:
        """Return the probability of ejection for each seed (row) and each shift of the window (column)."""
        lane, open_s, close_s = np.array(trial.lane_intervals).T
        intervals = {
            WindowAxis.TIME: (open_s, close_s),
            WindowAxis.ACROSS: (lane * self._pitch_mm, (lane + 1) * self._pitch_mm),
        }
        edge_std = max(self.edge_std_s if axis is WindowAxis.TIME else EDGE_STD_MM, shifts[1] - shifts[0])
        probabilities = np.zeros((len(trial.seeds), len(shifts)))
        for row, seed in enumerate(trial.seeds):
            position = {WindowAxis.TIME: self.compute_command_time_s(seed), WindowAxis.ACROSS: seed.x_mm}
            half_width = compute_hit_half_widths(seed)
            # A lane interval hits the seed if the window's shift is between these two bounds.
            bounds = {
                window_axis: (
                    start - position[window_axis] - half_width[window_axis] - window.start,
                    end - position[window_axis] + half_width[window_axis] - window.end,
                )
                for window_axis, window in self.windows.items()
                for start, end in [intervals[window_axis]]
            }
            min_shift, max_shift = bounds.pop(axis)
            other_min_shift, other_max_shift = bounds.popitem()[1]
            is_relevant = (
                (other_min_shift < 0)
                & (other_max_shift > 0)
                & (min_shift < shifts[-1] + 5 * edge_std)
                & (max_shift > shifts[0] - 5 * edge_std)
            )
            depth = np.minimum(shifts - min_shift[is_relevant, None], max_shift[is_relevant, None] - shifts).max(
                axis=0, initial=-np.inf
            )
            probabilities[row] = compute_hit_probability(depth / edge_std)
        return probabilities


def compute_hit_probability(depth: Array) -> Array:
    """Return the probability of a hit at `depth` standard deviations inside the window."""
    return np.asarray(0.5 + 0.5 * np.tanh(0.85 * depth))
