"""Segmentation of a belt's frames, with a background model that follows the light."""

import itertools
from dataclasses import dataclass, field

import numpy as np

from seedline.edge.belt.pipeline.light_meter import LightMeter
from seedline.edge.belt.pipeline.line_scan import FrameStitcher
from seedline.edge.belt.pipeline.mark_memory import MarkMemory, build_observations, find_mark_colors
from seedline.edge.belt.pipeline.scene import BeltScene
from seedline.hardware.cameras.base import Frame
from seedline.models.arrays import Array, ImageArray
from seedline.models.segmentation.segmenter import SegmentationResult, Segmenter, compute_typical_area

_RECENT_AREA_COUNT = 256
_MIN_LIGHT_LEVEL = 0.5
_MAX_LIGHT_LEVEL = 1.6


@dataclass(slots=True)
class SegmentationState:
    """What segmentation keeps between frames."""

    light_level: float = 1.0  # of the last frame, relative to the background model
    recent_areas_mm2: list[float] = field(default_factory=list)  # kept only if the scene has no seed area
    overlap_lines: Array | None = None  # to be stitched to the next line-scan frame
    mark_memory: MarkMemory = field(default_factory=MarkMemory)


class FrameSegmenter:
    """Finds the blobs in each frame. `geometry` describes the segmented image, which includes any stitched lines."""

    def __init__(self, scene: BeltScene, state: SegmentationState) -> None:
        self._scene = scene
        self._state = state
        self._stitcher = FrameStitcher(scene.geometry, scene.background, scene.overlap_mm) if scene.line_scan else None
        self.geometry = self._stitcher.geometry if self._stitcher else scene.geometry
        self._segmenter = Segmenter(*self.geometry.shape[:2])
        self._light_meter = LightMeter(scene.geometry, scene.background)
        self._reference_background = self._stitcher.background if self._stitcher else scene.background
        self._belt_color = np.median(scene.background.bands[:, :3], axis=(0, 2))

    def segment_frame(self, frame: Frame, *, is_consecutive: bool) -> SegmentationResult:
        """Return the blobs of `frame`. `is_consecutive` is True if it directly follows the previous call's frame."""
        state = self._state
        image = frame.pixels
        light_level = min(max(self._light_meter.measure_light_level(image), _MIN_LIGHT_LEVEL), _MAX_LIGHT_LEVEL)
        state.light_level = light_level
        background = self._reference_background.scale_illumination(light_level)
        if self._stitcher:
            overlap_lines = state.overlap_lines if is_consecutive else None
            image, state.overlap_lines = self._stitcher.stitch_frame(image, overlap_lines)
        typical_area_mm2 = self._scene.seed_area_mm2
        if len(state.recent_areas_mm2) > 10:
            typical_area_mm2 = compute_typical_area(np.array(state.recent_areas_mm2))
        pixel_area_mm2 = self.geometry.mm_per_px**2
        dust_area_px = self._scene.dust_area_mm2 / pixel_area_mm2
        typical_area_px = None if typical_area_mm2 is None else typical_area_mm2 / pixel_area_mm2
        return self._segmenter.segment_image(image, background, dust_area_px, typical_area_px)

    def find_recurring_marks(self, image: ImageArray, new_blobs: Array, frame_travel_mm: float) -> list[int]:
        """Return the indices of the `new_blobs` that are marks on the belt. Call this once for each frame.

        `image` is the segmented image, and `frame_travel_mm` is the belt's travel since the previous call.
        """
        memory = self._state.mark_memory
        memory.travel_mm += frame_travel_mm
        if self._scene.are_seeds_repeated or not len(new_blobs):
            return []
        width, channel_count = image.shape[1:]
        centers = new_blobs["y"].astype(int) * width + new_blobs["x"].astype(int)
        samples = centers + np.array([0, -1, 1, -width, width])[:, None]
        colors = image.reshape(-1, channel_count).take(samples, axis=0, mode="clip").mean(axis=0)
        indices = np.flatnonzero(find_mark_colors(colors, self._belt_color))
        if not len(indices):
            return []
        blobs = new_blobs.take(indices)
        positions = self.geometry.locate_blobs(blobs)
        colors = colors[indices] * self._get_gains(blobs)[:, None]
        observations = build_observations(blobs, colors, positions.x_mm, memory.travel_mm - positions.along_mm)
        return list(itertools.compress(indices.tolist(), memory.find_marks(observations)))

    def _get_gains(self, blobs: Array) -> Array:
        """Return the factor that corrects the illumination at each of `blobs`."""
        background = self._reference_background
        gains = background.flat_field[blobs["y"].astype(int) >> background.band_shift, blobs["x"].astype(int)]
        return np.asarray(gains / self._state.light_level)

    def record_seed_areas(self, areas_mm2: list[float]) -> None:
        """Update the typical seed size with the areas of new seeds. A scene with a known seed area ignores them."""
        if self._scene.seed_area_mm2 is None:
            self._state.recent_areas_mm2 = (self._state.recent_areas_mm2 + areas_mm2)[-_RECENT_AREA_COUNT:]
