"""Empirical mode decomposition (Huang and others 1998), compiled with Numba.

Maxima and minima alternate, also after some are mirrored past the ends. One list of knots therefore holds both
envelopes: one at its even indices and the other at its odd indices.
"""

from typing import NamedTuple

import numpy as np

from seedline.models.arrays import Array
from seedline.models.jit import jit, jit_inline

_MIRRORED_KNOT_COUNT = 4  # knots at each end, two for each envelope
_CONVERGENCE_ENERGY_FRACTION = 0.2  # of a mode's energy, which its last sifting may remove
# A long trace never converges everywhere at once, so a few riding waves are tolerated to bound the sifting count.
_LONG_TRACE_SAMPLE_COUNT = 2200
_EXTREMA_PER_RIDING_WAVE = 100
_MAX_SIFTING_COUNT = 50
# Columns of the spline table that hold intermediate values. The quadratic coefficient is half the second derivative.
_QUADRATIC = 3
_WIDTH = 5
_SLOPE = 6
_UPPER = 7
_MAX_DECIMATION_LOSS = 1e-6  # the fraction of the last mode's energy that decimating the residual may lose


class SiftingWorkspace(NamedTuple):
    """Buffers that all trials of an ensemble reuse. For a long trace, new buffers would be paged in every trial."""

    mode: Array
    mean: Array
    extrema: Array
    piece_starts: Array
    knot_positions: Array
    knot_values: Array
    spline_pieces: Array

    @classmethod
    def from_sample_count(cls, sample_count: int) -> "SiftingWorkspace":
        """Allocate the buffers for a trace of `sample_count` samples."""
        knot_count = sample_count + 2 * _MIRRORED_KNOT_COUNT
        indices = (
            np.empty(sample_count, np.int64),
            np.empty(sample_count + 1, np.uint32),
            np.empty(knot_count, np.int64),
        )
        return cls(
            np.empty(sample_count),
            np.empty(sample_count),
            *indices,
            np.empty(knot_count),
            np.empty((sample_count // 2 + 2 * _MIRRORED_KNOT_COUNT, 8)),
        )


@jit
def accumulate_modes(residual: Array, modes: Array, first_row: int, workspace: SiftingWorkspace) -> int:
    """Subtract modes from `residual` and add them to the rows of `modes`, until only the trend remains.

    For a long trace this stops as soon as `residual` can be decimated by two, and returns the next row's index.
    Otherwise it returns 0.
    """
    sample_count = len(residual)
    _, _, extrema, _, positions, values, spline_pieces = workspace
    mode = workspace.mode[:sample_count]
    mean = workspace.mean[:sample_count]
    piece_starts = workspace.piece_starts[: sample_count + 1]
    for row in range(first_row, len(modes)):
        for i in range(sample_count):
            mode[i] = residual[i]
        extremum_count = _find_extrema(mode, extrema)
        for _ in range(_MAX_SIFTING_COUNT):
            if extremum_count < 3:
                break
            knot_count = _build_knots(mode, extrema, extremum_count, positions, values)
            for i in range(sample_count):
                mean[i] = 0.0
            for parity in range(2):
                _fit_spline(positions[parity:knot_count:2], values[parity:knot_count:2], spline_pieces)
                _add_half_spline(positions[parity:knot_count:2], spline_pieces, piece_starts, mean)
            mode_energy = 0.0
            removed_energy = 0.0
            for i in range(sample_count):
                mode_energy += mode[i] * mode[i]
                removed_energy += mean[i] * mean[i]
                mode[i] -= mean[i]
            extremum_count = _find_extrema(mode, extrema)
            tolerated_count = (
                2 * (extremum_count // _EXTREMA_PER_RIDING_WAVE) if sample_count > _LONG_TRACE_SAMPLE_COUNT else 0
            )
            has_converged = (
                removed_energy < _CONVERGENCE_ENERGY_FRACTION * mode_energy
                and knot_count - 1 - _count_zero_crossings(values[:knot_count]) <= tolerated_count
            )
            if has_converged and abs(extremum_count - _count_zero_crossings(mode)) <= 1 + tolerated_count:
                break
        if extremum_count < 3:
            break
        for i in range(sample_count):
            modes[row, i] += mode[i]
            residual[i] -= mode[i]
        if sample_count > 2 * _LONG_TRACE_SAMPLE_COUNT and _can_decimate(residual, mode):
            return row + 1
    return 0


@jit_inline
def _can_decimate(residual: Array, mode: Array) -> bool:
    """Return whether cubic interpolation of the even samples of `residual` reproduces the odd samples."""
    lost_energy = 0.0
    energy = 0.0
    for i in range(3, len(residual) - 3, 2):
        lost_energy += (
            residual[i] - (9 * (residual[i - 1] + residual[i + 1]) - residual[i - 3] - residual[i + 3]) / 16
        ) ** 2
        energy += mode[i] * mode[i]
    return lost_energy < _MAX_DECIMATION_LOSS * energy


@jit_inline
def _find_extrema(signal: Array, extrema: Array) -> int:
    """Write the indices of the extrema to `extrema`, and return their count. A plateau keeps the previous direction."""
    extremum_count = 0
    is_rising = signal[1] > signal[0]
    for i in range(1, len(signal) - 1):
        current = signal[np.uintp(i)]
        following = signal[np.uintp(i + 1)]
        is_extremum = ((following > current) != is_rising) & (following != current)
        # Branch-free: the extrema of noise are random, so a branch would be mispredicted.
        extrema[np.uintp(extremum_count)] = i
        extremum_count += is_extremum
        is_rising ^= is_extremum
    return extremum_count


@jit_inline
def _count_zero_crossings(signal: Array) -> int:
    crossing_count = 0
    for i in range(len(signal) - 1):
        # The boolean is added to keep the loop branch-free.
        crossing_count += signal[np.uintp(i)] * signal[np.uintp(i + 1)] < 0
    return crossing_count


@jit_inline
def _build_knots(signal: Array, extrema: Array, extremum_count: int, positions: Array, values: Array) -> int:
    """Write the extrema and their mirror images to `positions` and `values`, and return the knot count."""
    axis, first_index, mirrored_count = _select_mirror_axis(signal, extrema[:extremum_count], 0)
    for k in range(mirrored_count):
        source = extrema[k + first_index] if k + first_index >= 0 else 0
        positions[mirrored_count - 1 - k] = 2 * axis - source
        values[mirrored_count - 1 - k] = signal[source]
    for k in range(extremum_count):
        positions[mirrored_count + k] = extrema[k]
        values[mirrored_count + k] = signal[extrema[k]]
    knot_count = mirrored_count + extremum_count
    end = len(signal) - 1
    axis, first_index, mirrored_count = _select_mirror_axis(signal, extrema[:extremum_count][::-1], end)
    for k in range(mirrored_count):
        source = extrema[extremum_count - 1 - k - first_index] if k + first_index >= 0 else end
        positions[knot_count + k] = 2 * axis - source
        values[knot_count + k] = signal[source]
    return knot_count + mirrored_count


@jit_inline
def _select_mirror_axis(signal: Array, extrema_from_end: Array, end: int) -> tuple[int, int, int]:
    """Apply Rilling's boundary rule at the sample `end`.

    Return the mirror axis, the index of the first extremum to mirror (-1 is the end sample), and how many to mirror.
    """
    nearest = extrema_from_end[0]
    second = extrema_from_end[1]
    if (signal[end] - signal[second]) * (signal[nearest] - signal[second]) <= 0:
        return end, -1, _MIRRORED_KNOT_COUNT  # the end sample is as extreme as an extremum
    mirrored_count = min(len(extrema_from_end) - 1, _MIRRORED_KNOT_COUNT)
    if abs(extrema_from_end[mirrored_count - 1] - nearest) >= abs(nearest - end):
        return nearest, 1, mirrored_count
    # If the extrema were mirrored about the nearest one, they would not reach the end.
    return (
        end,
        0,
        min(len(extrema_from_end), _MIRRORED_KNOT_COUNT),
    )


@jit_inline
def _fit_spline(positions: Array, values: Array, pieces: Array) -> None:
    """Fit a not-a-knot cubic spline, or a natural one if there are three knots.

    Row k of `pieces` receives the position of knot k and the four coefficients. Its other columns are scratch space.
    """
    last = len(positions) - 1
    for k in range(last):
        pieces[k, 0] = positions[k]
        pieces[k, 1] = values[k]
        pieces[k, _WIDTH] = positions[k + 1] - positions[k]
        pieces[k, _SLOPE] = (values[k + 1] - values[k]) / pieces[k, _WIDTH]
    carried_upper = 0.0
    carried_quadratic = 0.0
    for k in range(1, last):  # Thomas's algorithm, with the two outer knots eliminated
        left = pieces[k - 1, _WIDTH]
        right = pieces[k, _WIDTH]
        subdiagonal = left
        diagonal = 2 * (left + right)
        superdiagonal = right
        if last > 2 and k == 1:
            diagonal = diagonal + left * (left + right) / right
            superdiagonal = right - left * left / right
        if last > 2 and k == last - 1:
            diagonal = diagonal + right * (left + right) / left
            subdiagonal = left - right * right / left
        inverse = 1 / (diagonal - subdiagonal * carried_upper)
        carried_quadratic = (
            3 * (pieces[k, _SLOPE] - pieces[k - 1, _SLOPE]) - subdiagonal * carried_quadratic
        ) * inverse
        carried_upper = superdiagonal * inverse
        pieces[k, _UPPER] = carried_upper
        pieces[k, _QUADRATIC] = carried_quadratic
    for k in range(last - 2, 0, -1):
        carried_quadratic = pieces[k, _QUADRATIC] - pieces[k, _UPPER] * carried_quadratic
        pieces[k, _QUADRATIC] = carried_quadratic
    pieces[0, _QUADRATIC] = 0.0
    pieces[last, _QUADRATIC] = 0.0
    if last > 2:
        near = pieces[1, _QUADRATIC]
        far = pieces[2, _QUADRATIC]
        pieces[0, _QUADRATIC] = near + (near - far) * pieces[0, _WIDTH] / pieces[1, _WIDTH]
        near = pieces[last - 1, _QUADRATIC]
        far = pieces[last - 2, _QUADRATIC]
        pieces[last, _QUADRATIC] = near + (near - far) * pieces[last - 1, _WIDTH] / pieces[last - 2, _WIDTH]
    for k in range(last):
        current = pieces[k, _QUADRATIC]
        following = pieces[k + 1, _QUADRATIC]
        pieces[k, 2] = pieces[k, _SLOPE] - pieces[k, _WIDTH] * (2 * current + following) / 3
        pieces[k, 4] = (following - current) / (3 * pieces[k, _WIDTH])


@jit_inline
def _add_half_spline(positions: Array, pieces: Array, starts: Array, mean: Array) -> None:
    """Evaluate the spline at every sample, and add half of it to `mean`."""
    for i in range(len(starts)):
        starts[i] = 0
    for k in range(1, len(positions) - 1):
        starts[min(max(positions[k], 0), len(mean))] += 1
    piece = np.uintp(0)
    for i in range(len(mean)):
        piece += starts[i]
        x = i - pieces[piece, 0]
        mean[i] += 0.5 * (pieces[piece, 1] + x * (pieces[piece, 2] + x * (pieces[piece, 3] + x * pieces[piece, 4])))
