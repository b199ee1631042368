"""The belt pipeline set up for benchmarking, with synthetic or recorded frames and a loopback link to the valves."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from seedline.edge.belt.offline import OfflineLine, run_offline
from seedline.edge.belt.pipeline.sorter import Sorter
from seedline.edge.belt.run_statistics import RunStatistics
from seedline.edge.belt.scene_builder import PREVIEW_FRAME_COUNT, build_geometry
from seedline.edge.belt.sorter_builder import (
    build_sorter,
    build_timing_budget,
    measure_frame_time_at_priority_s,
    read_belt_model,
)
from seedline.edge.devices.camera_factory import open_camera
from seedline.edge.settings.belt import BeltProfile
from seedline.edge.settings.cameras import FileCameraSettings, SimulatedCameraSettings
from seedline.edge.settings.recipe import Recipe
from seedline.hardware.cameras.base import Camera, Frame
from seedline.hardware.cameras.file import FileCamera
from seedline.hardware.clock import Clock, MonotonicClock, VirtualClock
from seedline.hardware.errors import DeviceError
from seedline.models.arrays import ImageArray
from seedline.models.decision import compute_accept_log_odds
from seedline.models.segmentation import background
from seedline.tools.bench.belt.loopback_link import open_loopback_link
from seedline.tools.bench.belt.realtime_run import RealtimeRunStatistics, run_realtime, use_production_scheduling
from seedline.tools.bench.belt.synthetic_frames import FrameRenderer, SyntheticFrames, build_seed_sprites
from seedline.tools.bench.config import BenchmarkConfig
from seedline.tools.config_files import override_settings


class BenchmarkHarness:
    """Creates sorters for the profile's model and camera, and runs them. `stack` owns the opened resources.

    Where `frames` is None, the profile's recording is played. A live camera gives its size and timing to synthetic
    frames.
    """

    def __init__(self, profile: BeltProfile, recipe: Recipe, config: BenchmarkConfig, stack: ExitStack) -> None:
        self._profile = profile
        self._live_camera = None
        camera = profile.camera
        self.preview = list[ImageArray]()
        if isinstance(camera, SimulatedCameraSettings):
            size_px = camera.along_px, camera.across_px
            shape = (
                *(size_px[::-1] if profile.belt.direction in ("left", "right") else size_px),
                1 if camera.mono else 3,
            )
        elif isinstance(camera, FileCameraSettings):
            with closing(open_camera(camera, VirtualClock())) as recording:
                self.preview = recording.capture_preview(PREVIEW_FRAME_COUNT)
            shape = self.preview[0].shape
        else:
            try:
                self._live_camera = stack.enter_context(closing(open_camera(camera, MonotonicClock())))
            except DeviceError as error:
                raise DeviceError(f"{error} To benchmark without it, use `camera.driver: simulated`.") from None
            shape = self._live_camera.capture_preview(1)[0].shape
        geometry = replace(build_geometry(profile, shape), distortion=0.0, skew_deg=0.0)
        empty_images = SyntheticFrames.from_empty_belt(
            geometry, geometry.length_mm * camera.fps, camera.fps
        ).render_first_frames(PREVIEW_FRAME_COUNT)
        if not self.preview:
            profile = override_settings(profile, "belt", empty_image=None, white_image=None, dark_image=None)
        scratch_sorter = build_sorter(profile, recipe, self.preview or empty_images, None, config.warn)
        loaded_recipe = scratch_sorter.loaded_recipe
        model = read_belt_model(recipe)
        stack.enter_context(closing(loaded_recipe.runtime))
        self._sprites = build_seed_sprites(
            model,
            compute_accept_log_odds(
                loaded_recipe.runtime.compute_logits(model.samples), loaded_recipe.thresholds.accepted_mask
            )
            > 0,
            geometry,
        )
        synthetic_background = background.estimate_belt_background(
            empty_images, geometry.travel_axis, line_scan=camera.line_scan
        )
        self._synthetic_scene = replace(
            scratch_sorter.scene, geometry=geometry, background=synthetic_background, are_seeds_repeated=True
        )
        self.link = stack.enter_context(open_loopback_link(profile.ejector, config.link_ms / 1e3))
        timing_budget = build_timing_budget(
            profile,
            measure_frame_time_at_priority_s(scratch_sorter, self.preview or empty_images),
            self.link.ejector.timing,
        )
        self._sorter = Sorter(scratch_sorter.scene, loaded_recipe, profile.ejector, timing_budget)

    def create_renderer(self, speed_mm_s: float) -> FrameRenderer:
        """Return a frame renderer for `speed_mm_s`. A line-scan camera's frame rate scales with that speed."""
        scene = self._synthetic_scene
        fps = speed_mm_s / scene.geometry.length_mm if scene.line_scan else scene.fps
        return FrameRenderer(scene.geometry, speed_mm_s, fps, self._sprites)

    def create_sorter(self, frames: SyntheticFrames | None, distance_mm: float | None = None) -> Sorter:
        """Return a new sorter for `frames`, optionally with the valves at another `distance_mm`."""
        scene = (
            replace(self._synthetic_scene, speed_mm_s=frames.speed_mm_s, fps=frames.fps)
            if frames
            else self._sorter.scene
        )
        scene = replace(scene, distance_mm=distance_mm or scene.distance_mm)
        return Sorter(scene, self._sorter.loaded_recipe, self._sorter.valves, self._sorter.timing_budget)

    def run_offline(self, frames: SyntheticFrames | None, duration_s: float) -> RunStatistics:
        """Process frames for about `duration_s` without waiting for the camera."""
        statistics = RunStatistics()
        clock = VirtualClock()
        with closing(self._open_camera(frames, clock)) as camera:
            for _ in run_offline(OfflineLine(self._profile, clock, camera, self.create_sorter(frames)), statistics):
                if statistics.elapsed_s > duration_s and statistics.frame_count > PREVIEW_FRAME_COUNT:
                    break
        return statistics

    def run_realtime(
        self,
        frames: SyntheticFrames | None,
        duration_s: float,
        distance_mm: float | None = None,
        *,
        is_trial: bool = False,
    ) -> RealtimeRunStatistics:
        """Process frames at the camera's frame rate for `duration_s`, with production scheduling."""
        sorter = self.create_sorter(frames, distance_mm)
        with self._open_frame_stream(frames) as frame_stream, use_production_scheduling():
            return run_realtime(sorter, frame_stream, self.link, MonotonicClock(), duration_s, is_trial=is_trial)

    def _open_camera(self, frames: SyntheticFrames | None, clock: Clock) -> Camera:
        settings = self._profile.camera
        if frames:
            return FileCamera(frames, clock, frames.fps, settings.delivery_delay_s, loop=False)
        assert isinstance(settings, FileCameraSettings)
        return open_camera(settings.model_copy(update={"loop": True}), clock)

    @contextmanager
    def _open_frame_stream(self, frames: SyntheticFrames | None) -> Iterator[Iterator[Frame]]:
        live_camera = self._live_camera if frames and math.isclose(frames.fps, self._profile.camera.fps) else None
        with closing(self._open_camera(frames, VirtualClock() if live_camera else MonotonicClock())) as camera:
            playback = iter(camera.read, None)
            yield _substitute_pixels(live_camera, playback) if live_camera else playback


def _substitute_pixels(live_camera: Camera, playback: Iterator[Frame]) -> Iterator[Frame]:
    """Yield the live camera's frames, with the pixels of the `playback` frame that has the same number."""
    live_camera.capture_preview(1)  # restarts the camera's frame numbering
    synthetic_frame = next(playback)
    while frame := live_camera.read():
        while synthetic_frame.number < frame.number:
            synthetic_frame = next(playback)
        yield replace(frame, pixels=synthetic_frame.pixels)
        synthetic_frame = next(playback)
