"""The constant description of a line: its camera, its belt and its seeds."""

from dataclasses import dataclass

from seedline.edge.belt.pipeline.geometry import CameraGeometry
from seedline.edge.belt.pipeline.tracker import SeedTracker
from seedline.models.segmentation.background import BackgroundModel


@dataclass(frozen=True, slots=True)
class BeltScene:
    """What the pipeline knows about the camera, the belt and the seeds before sorting starts."""

    geometry: CameraGeometry
    background: BackgroundModel
    fps: float
    line_scan: bool
    speed_mm_s: float  # nominal; the tracker measures the true speed
    distance_mm: float  # from the image's upstream edge to the valve bar, or to its downstream edge without valves
    seed_length_mm: float  # of a long seed
    seed_area_mm2: float | None  # of a typical seed; None if the model has no scale
    dust_area_mm2: float  # smaller objects are ignored
    are_seeds_repeated: bool = False  # as in a looped recording, where recurrence does not identify a belt mark

    @property
    def overlap_mm(self) -> float:
        """The length of earlier belt that is stitched to each line-scan frame. It is 0 for an area camera."""
        return 3 * self.seed_length_mm if self.line_scan else 0.0

    @property
    def transit_time_s(self) -> float:
        """The nominal time from entering the image to reaching the valves."""
        return self.distance_mm / self.speed_mm_s

    @property
    def lead_time_without_valves_s(self) -> float:
        """The lead time for emitting seeds if there are no valves. It is negative, so no seed is emitted early."""
        return -2 * self.transit_time_s

    def create_tracker(self) -> SeedTracker:
        """Return a tracker without tracks, at the nominal speed."""
        return SeedTracker(self.geometry.length_mm + self.overlap_mm, self.speed_mm_s)
