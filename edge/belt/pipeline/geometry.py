"""The conversion between image pixels and belt coordinates.

On the belt, `x` runs across from the edge of valve 0, and `along` runs downstream from the upstream edge of the image.
Both are in millimeters. If the lens distorts that edge or the camera is rotated, the edge is defined to lie half the
image's length upstream of the image's center, at the center's scale.
"""

import cmath
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from seedline.edge.settings.belt import Direction
from seedline.models.arrays import Array, ImageArray

_NEWTON_ITERATIONS = 3


class BlobPositions(NamedTuple):
    """Each blob's centroid and bounding box in belt coordinates. The tail is upstream, and the head downstream."""

    x_mm: Array
    along_mm: Array
    left_mm: Array
    right_mm: Array
    tail_mm: Array
    head_mm: Array


class BorderFlags(NamedTuple):
    """Masks of the blobs at the upstream edge, the downstream edge and either side of the region of interest."""

    entering: Array
    leaving: Array
    at_side: Array


@dataclass(frozen=True, slots=True)
class CameraGeometry:
    """The size, scale, orientation and lens distortion of the camera's view of the belt."""

    shape: tuple[int, ...]  # of a frame
    direction: Direction
    mm_per_px: float  # at the center
    distortion: float = 0.0  # a point r half-diagonals from the center is imaged at r (1 + distortion r²)
    skew_deg: float = 0.0  # the clockwise angle from `direction` to the belt's travel in the image
    offset_mm: float = 0.0  # from the side of the image to the edge of valve 0
    region_px: tuple[int, int] | None = None  # the region of interest across the belt; None for the whole image

    @property
    def region_bounds_px(self) -> tuple[int, int]:
        """The start and the exclusive end of the region of interest, in pixels across the belt."""
        return self.region_px or (0, self.shape[1 - self.travel_axis])

    @property
    def travel_axis(self) -> int:
        """The image axis along which the belt moves: 0 for rows, 1 for columns."""
        return 1 if self.direction in ("left", "right") else 0

    @property
    def runs_backward(self) -> bool:
        """Whether the belt moves toward lower pixel indices."""
        return self.direction in ("up", "left")

    @property
    def length_mm(self) -> float:
        """The size of the view along the belt."""
        return self.shape[self.travel_axis] * self.mm_per_px

    @property
    def width_mm(self) -> float:
        """The size of the view across the belt."""
        return self.shape[1 - self.travel_axis] * self.mm_per_px

    @property
    def _center(self) -> complex:
        return complex(self.shape[1], self.shape[0]) / 2

    def orient_downward(self, image: ImageArray) -> ImageArray:
        """Return a view of `image`, without copying, in which the belt runs down."""
        transposed = image.swapaxes(0, self.travel_axis)
        return transposed[::-1] if self.runs_backward else transposed

    def compute_border_flags(self, blobs: Array) -> BorderFlags:
        """Return which of `blobs` touch which borders of the image."""
        row_borders = blobs["top"] == 0, blobs["bottom"] == self.shape[0]
        column_borders = blobs["left"] == 0, blobs["right"] == self.shape[1]
        entering, leaving = column_borders if self.travel_axis else row_borders
        start_px, end_px = self.region_bounds_px
        start_key, end_key = ("top", "bottom") if self.travel_axis else ("left", "right")
        if self.runs_backward:
            entering, leaving = leaving, entering
        return BorderFlags(entering, leaving, (blobs[start_key] <= start_px) | (blobs[end_key] >= end_px))

    def locate_blobs(self, blobs: Array) -> BlobPositions:
        """Convert the centroids and bounding boxes of `blobs` to belt coordinates."""
        columns = [blobs[name] for name in ("x", "left", "right")]
        rows = [blobs[name] for name in ("y", "top", "bottom")]
        if self.distortion or self.skew_deg:
            # A bounding box is small, so it moves with its centroid and changes only in scale.
            centroids = self.undistort_points(blobs["x"] + 1j * blobs["y"])
            zoom = self.compute_blob_scales(blobs) / self.mm_per_px
            columns = [centroids.real + (column - blobs["x"]) * zoom for column in columns]
            rows = [centroids.imag + (row - blobs["y"]) * zoom for row in rows]
        x, left, right, along, tail, head = (
            pixels * self.mm_per_px for pixels in (rows + columns if self.travel_axis else columns + rows)
        )
        if self.runs_backward:
            along = self.length_mm - along
            tail, head = self.length_mm - head, self.length_mm - tail  # mirroring swaps the two ends
        if self.offset_mm:
            x = x - self.offset_mm
            left = left - self.offset_mm
            right = right - self.offset_mm
        return BlobPositions(x, along, left, right, tail, head)

    def compute_blob_scales(self, blobs: Array) -> Array | float:
        """Return the mm per pixel at each blob: the geometric mean of the radial and the tangential scale."""
        if not self.distortion:
            return self.mm_per_px
        radial_term = self._compute_radial_term(blobs["x"] + 1j * blobs["y"])
        return np.asarray(self.mm_per_px / np.sqrt((1 + radial_term) * (1 + 3 * radial_term)))

    def undistort_points(self, points: Array) -> Array:
        """Return where a camera without distortion or skew would image `points`. Each is column + row * 1j."""
        rotation = cmath.rect(1, -math.radians(self.skew_deg))
        return np.asarray(self._center + (points - self._center) * rotation / (1 + self._compute_radial_term(points)))

    def project_to_pixel(self, x_mm: float, along_mm: float) -> tuple[float, float]:
        """Return the column and the row at which a belt position is imaged."""
        along_mm = self.length_mm - along_mm if self.runs_backward else along_mm
        across_px = (x_mm + self.offset_mm) / self.mm_per_px
        along_px = along_mm / self.mm_per_px
        offset = (complex(along_px, across_px) if self.travel_axis else complex(across_px, along_px)) - self._center
        offset *= cmath.rect(1 + self.distortion * abs(offset / self._center) ** 2, math.radians(self.skew_deg))
        point = self._center + offset
        return point.real, point.imag

    def _compute_radial_term(self, points: Array) -> Array:
        """Return `distortion` r² for the undistorted radius r of each of `points`, by Newton's method."""
        distorted_radius = np.abs((points - self._center) / self._center)
        radius = distorted_radius
        for _ in range(_NEWTON_ITERATIONS):
            term = self.distortion * radius**2
            radius = radius - (radius * (1 + term) - distorted_radius) / (1 + 3 * term)
        return np.asarray(self.distortion * radius**2)
