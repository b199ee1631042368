"""The first half of the pipeline: segment a frame, track its seeds, crop each once, and emit them in batches."""

import numpy as np

from seedline.edge.belt.pipeline.frame_segmenter import FrameSegmenter
from seedline.edge.belt.pipeline.geometry import BlobPositions
from seedline.edge.belt.pipeline.kernel_warm_up import compile_kernels
from seedline.edge.belt.pipeline.scene import BeltScene
from seedline.edge.belt.pipeline.state import PipelineState
from seedline.edge.belt.pipeline.tracker import Track
from seedline.edge.belt.pipeline.verdicts import SeedBatch, TrackedSeed
from seedline.hardware.cameras.base import Frame
from seedline.hardware.host.latency import StageTimer
from seedline.models.arrays import Array
from seedline.models.crop_format import CropFormat
from seedline.models.decision import VerdictReason
from seedline.models.segmentation.cropping import extract_crops

_NOMINAL_SPEED_ERROR = 0.032  # the relative standard deviation of the belt speed until it has been measured


class SeedExtractor:
    """Turns frames into batches of seeds with their crops.

    A seed is emitted at least `lead_time_s` before it reaches the valves, if a frame shows it that early.
    """

    def __init__(
        self,
        scene: BeltScene,
        crop_format: CropFormat,
        lead_time_s: float,
        state: PipelineState,
        stage_timer: StageTimer,
    ) -> None:
        self._scene = scene
        self._crop_format = crop_format
        self._lead_time_s = lead_time_s
        self._state = state
        self._stage_timer = stage_timer
        self._segmenter = FrameSegmenter(scene, state.segmentation)
        self._geometry = self._segmenter.geometry
        compile_kernels()

    def extract_seeds(self, frame: Frame) -> SeedBatch:
        """Process `frame`, and return the seeds that no later frame will show or that cannot wait for one."""
        state = self._state
        with self._stage_timer("find"):
            is_consecutive = state.last_frame is not None and state.last_frame[0] == frame.number - 1
            segmentation = self._segmenter.segment_frame(frame, is_consecutive=is_consecutive)
        with self._stage_timer("follow"):
            blobs, detections = self._build_detections(segmentation.blobs, frame.exposed_s)
            new_indices = state.tracker.update_tracks(detections, frame.exposed_s)
        with self._stage_timer("crop"):
            new_blobs = blobs.take(new_indices)
            scales = self._geometry.compute_blob_scales(new_blobs)
            crops = extract_crops(segmentation, new_blobs, self._crop_format, scales)
            for index, crop in zip(new_indices, crops, strict=True):
                detections[index].crop = crop
            travel_mm = state.tracker.speed_mm_s * (frame.exposed_s - state.last_frame[1]) if state.last_frame else 0.0
            for mark_index in self._segmenter.find_recurring_marks(segmentation.image, new_blobs, travel_mm):
                detections[new_indices[mark_index]].crop = None  # it stays tracked, and gets no verdict
            self._segmenter.record_seed_areas([detections[index].area_mm2 for index in new_indices])
            batch = self._emit_ready_seeds(frame.exposed_s + 1 / self._scene.fps)
            batch = batch._replace(uninspected_interval_s=self._find_uninspected_interval_s(frame))
        state.last_frame = frame.number, frame.exposed_s
        return batch

    def flush_seeds(self) -> SeedBatch:
        """Return the seeds that are still in view when the frames end."""
        return self._emit_ready_seeds(np.inf)

    def _build_detections(self, blobs: Array, time_s: float) -> tuple[Array, list[Track]]:
        """Return the blobs that are completely in view or too long ever to be, and a detection for each."""
        geometry = self._geometry
        frame_travel_mm = self._state.tracker.speed_mm_s / self._scene.fps
        positions = geometry.locate_blobs(blobs)
        entering, leaving, at_side = geometry.compute_border_flags(blobs)
        is_overlong = entering & (positions.head_mm + frame_travel_mm > geometry.length_mm)
        positions.tail_mm[is_overlong] -= min(frame_travel_mm, self._scene.seed_length_mm)  # the part not yet in view
        is_selected = ~(entering | leaving) | is_overlong
        blobs = blobs.compress(is_selected)
        x, along, left, right, tail, head = BlobPositions(*(column[is_selected] for column in positions))
        mm_per_px = geometry.compute_blob_scales(blobs)
        # One column for each required field of Track, in order.
        columns = [x, along, np.full(len(x), time_s), blobs["area"] * mm_per_px**2]
        columns += [left - x, right - x, tail - along, head - along]
        columns += [blobs["length"] * mm_per_px, blobs["width"] * mm_per_px, blobs["touching"]]
        detections = list(map(Track, *(column.tolist() for column in columns)))
        for index in np.flatnonzero(at_side[is_selected]):
            detections[index].reject_reason = VerdictReason.EDGE
        for index in np.flatnonzero(blobs["clump"] | is_overlong[is_selected]):
            detections[index].reject_reason = VerdictReason.CLUMP
        return blobs, detections

    def _find_uninspected_interval_s(self, frame: Frame) -> tuple[float, float] | None:
        """Return when the belt that dropped frames would have shown passes the valves, or None if there is none."""
        if self._state.last_frame is None:
            return None
        last_number, last_exposed_s = self._state.last_frame
        if frame.number - last_number == 1:
            return None
        scene = self._scene
        speed_mm_s = self._state.tracker.speed_mm_s
        half_seed_mm = scene.seed_length_mm / 2
        start_s = last_exposed_s + (scene.distance_mm - half_seed_mm) / speed_mm_s
        end_s = frame.exposed_s + (scene.distance_mm - scene.geometry.length_mm + half_seed_mm) / speed_mm_s
        return (start_s, end_s) if start_s < end_s else None

    def _emit_ready_seeds(self, next_frame_s: float) -> SeedBatch:
        """Return the seeds that will be out of view, or too near the valves, at `next_frame_s`."""
        tracker = self._state.tracker
        belt_speed_mm_s = tracker.speed_mm_s
        deadline_mm = self._scene.distance_mm - self._lead_time_s * belt_speed_mm_s
        # While the speed is unknown, a seed waits until its deadline, so that another seed can provide the speed.
        is_speed_known = bool(tracker.speed_sample_count or self._scene.line_scan)
        ready_tracks = []
        crops = []
        for track in tracker.tracks:
            if track.crop is None:
                continue
            next_mm = track.predict_along_mm(next_frame_s, belt_speed_mm_s)
            if (next_mm + track.head_mm < tracker.view_length_mm or not is_speed_known) and next_mm < deadline_mm:
                continue
            ready_tracks.append(track)
            crops.append(track.crop)
            track.crop = None
        speed_error = 0.0 if is_speed_known else _NOMINAL_SPEED_ERROR
        return SeedBatch(self._predict_seeds(ready_tracks, speed_error) if ready_tracks else [], crops)

    def _predict_seeds(self, tracks: list[Track], speed_error: float) -> list[TrackedSeed]:
        """Return each of `tracks` as it will reach the valve bar. `speed_error` is that of the belt speed."""
        tracker = self._state.tracker
        # Two stitched images repeat the same lines, so they do not measure a seed's velocity.
        histories = [track.history[-1:] if self._scene.line_scan else track.history for track in tracks]
        prediction = tracker.motion_model.predict_arrivals(
            histories, tracker.speed_mm_s, speed_error, self._scene.distance_mm
        )
        return [
            TrackedSeed(  # positional, because keyword arguments are slower and this runs for every seed
                x_mm,
                arrival_s,
                speed_mm_s,
                arrival_uncertainty_s,
                track.area_mm2,
                track.left_mm,
                track.right_mm,
                track.tail_mm,
                track.head_mm,
                track.length_mm,
                track.width_mm,
                track.is_touching,
                track.reject_reason,
                lateral_speed_mm_s,
                lateral_uncertainty_mm,
            )
            for (
                track,
                x_mm,
                arrival_s,
                speed_mm_s,
                lateral_speed_mm_s,
                lateral_uncertainty_mm,
                arrival_uncertainty_s,
            ) in zip(tracks, *prediction, strict=True)
        ]
