"""Grouping of the seeds in a dish into rows, which gives them a reading order."""

from typing import NamedTuple

import numpy as np

from seedline.models.arrays import Array
from seedline.models.germination.time_series.registration import compute_spacing

_CANDIDATE_TILTS = np.radians(sorted(range(-20, 21), key=abs))
_MIN_ROW_GAP = 0.4  # in seed spacings
_MAX_ROW_THICKNESS = 0.8  # in seed spacings
_MAX_PROBE_COUNT = 200


class RowLayout(NamedTuple):
    """The indices of points, row by row from the top, and from left to right within a row."""

    rows: list[Array]
    is_regular: bool  # False for scattered seeds, whose rows are only horizontal bands of the image


def group_into_rows(points: Array) -> RowLayout:
    """Group complex `points` into rows, which may be tilted by up to 20 degrees."""
    if not len(points):
        return RowLayout([], is_regular=True)
    points = points / compute_spacing(points, default=1)
    differences = points[:_MAX_PROBE_COUNT, None] - points

    def score_rotation(rotation: complex) -> float:
        """Return a soft count of the pairs of points that are at the same height after `rotation`."""
        return float(np.exp(-(((differences * rotation).imag / 0.25) ** 2)).sum())

    levelled = points * max(np.exp(1j * _CANDIDATE_TILTS), key=score_rotation)
    top_down = levelled.imag.argsort()
    rows = np.split(top_down, np.flatnonzero(np.diff(levelled.imag[top_down]) > _MIN_ROW_GAP) + 1)
    if all(np.ptp(levelled.imag[row]) < _MAX_ROW_THICKNESS for row in rows):
        return RowLayout([row[levelled.real[row].argsort()] for row in rows], is_regular=True)
    bands = (points.imag - points.imag.min()) // 2
    rows = [np.flatnonzero(bands == band) for band in np.unique(bands)]
    return RowLayout([row[points.real[row].argsort()] for row in rows], is_regular=False)
