"""Stitching line-scan frames, which adjoin without overlap, so that a seed on a seam is seen completely."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from seedline.edge.belt.pipeline.geometry import CameraGeometry
from seedline.edge.settings.belt import Direction
from seedline.models.arrays import ImageArray
from seedline.models.segmentation.background import BackgroundModel

_OPPOSITE_DIRECTIONS: dict[Direction, Direction] = {"down": "up", "up": "down", "left": "right", "right": "left"}


class FrameStitcher:
    """Extends each frame by `overlap_mm` of the belt that preceded it.

    The result is what an area camera with a longer view would see. A seed on a seam is complete in one stitched image,
    and the tracker counts a seed that two of them show only once.
    """

    def __init__(self, frame_geometry: CameraGeometry, background: BackgroundModel, overlap_mm: float) -> None:
        self._line_count = frame_geometry.shape[frame_geometry.travel_axis]
        shape = list(frame_geometry.shape)
        shape[frame_geometry.travel_axis] += round(overlap_mm / frame_geometry.mm_per_px)
        self.geometry = replace(frame_geometry, shape=tuple(shape))
        added_columns = shape[1] - background.bands.shape[2]
        bands = np.pad(background.bands, ((0, 0), (0, 0), (0, added_columns)), "edge")
        flat_field = np.pad(background.flat_field, ((0, 0), (0, added_columns)), "edge")
        self.background = background._replace(bands=bands, flat_field=flat_field)
        self._image = np.empty(shape, np.uint8)
        self._image[:] = bands.swapaxes(1, 2)[..., : shape[2]]
        self._empty_overlap = self.geometry.orient_downward(self._image)[self._line_count :].copy()

    def stitch_frame(self, pixels: ImageArray, overlap_lines: ImageArray | None) -> tuple[ImageArray, ImageArray]:
        """Return the stitched image, and the `overlap_lines` for the next frame. None stands for empty belt.

        The stitched image is a buffer that the next call overwrites.
        """
        stitched = self.geometry.orient_downward(self._image)
        stitched[: self._line_count] = self.geometry.orient_downward(pixels)
        stitched[self._line_count :] = self._empty_overlap if overlap_lines is None else overlap_lines
        return self._image, stitched[: -self._line_count].copy()


def detect_direction_from_seams(images: Sequence[ImageArray], geometry: CameraGeometry) -> Direction:
    """Return `geometry.direction`, or its opposite if consecutive `images` clearly join that way."""
    end_lines = [geometry.orient_downward(image)[[0, -1]].astype(np.float32) for image in images]
    configured_error = sum(np.square(old[0] - new[1]).mean() for old, new in itertools.pairwise(end_lines))
    opposite_error = sum(np.square(old[1] - new[0]).mean() for old, new in itertools.pairwise(end_lines))
    is_reversed = len(end_lines) > 3 and opposite_error < configured_error / 3
    return _OPPOSITE_DIRECTIONS[geometry.direction] if is_reversed else geometry.direction
