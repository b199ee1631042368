"""An offline line, which has no valves, and the loop that sorts its frames as fast as they can be read.

The simulator and the flight format are imported on demand, so that sorting a recording starts sooner.
"""

import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from seedline.edge.belt.pipeline.sorter import Sorter, StepResult
from seedline.edge.belt.pipeline.tracker import SPEED_SEARCH_FRACTION
from seedline.edge.belt.pipeline.verdicts import SeedBatch
from seedline.edge.belt.run_statistics import RunStatistics
from seedline.edge.belt.scene_builder import PREVIEW_FRAME_COUNT
from seedline.edge.belt.sorter_builder import (
    build_sorter,
    load_belt_recipe,
    read_belt_model,
)
from seedline.edge.devices.camera_factory import open_camera
from seedline.edge.settings.belt import BeltInspectionProfile
from seedline.edge.settings.cameras import SimulatedCameraSettings
from seedline.edge.settings.recipe import Recipe
from seedline.hardware.cameras.base import Camera, Frame
from seedline.hardware.clock import Clock
from seedline.hardware.host.prefetch import prefetch_items
from seedline.hardware.line_io import LineOutputs
from seedline.models.errors import WarningCallback

if TYPE_CHECKING:
    from seedline.edge.belt.flight_schema.document import FrameMetadata


@dataclass(frozen=True, slots=True)
class OfflineLine:
    """A camera and a sorter without valves, which need not keep up with real time."""

    profile: BeltInspectionProfile
    clock: Clock
    camera: Camera
    sorter: Sorter
    replayed_frames: Sequence["FrameMetadata"] = ()  # the saved frame numbers and times, if a flight is replayed


@contextmanager
def open_offline_line(
    profile: BeltInspectionProfile, recipe: Recipe, clock: Clock, warn: WarningCallback
) -> Iterator[OfflineLine]:
    """Open the camera and build the sorter. With `profile.replay`, the sorter starts in the flight's saved state."""
    with ExitStack() as stack:
        if isinstance(profile.camera, SimulatedCameraSettings):
            from seedline.edge.belt.simulation import BeltSimulation

            simulation = BeltSimulation(profile, recipe, profile.camera, clock)
            simulation.world.outputs = LineOutputs(feeder=True, belt=True)
            camera: Camera = simulation.open_camera()
        else:
            camera = open_camera(profile.camera, clock)
        stack.enter_context(closing(camera))
        replayed_frames: list[FrameMetadata] = []
        if profile.replay:
            from seedline.edge.belt.flight_recorder import read_flight

            valves = profile.require_ejector("A replay repeats the recorded valve timing.").ejector
            flight = read_flight(profile.replay)
            model = read_belt_model(recipe)
            loaded_recipe = load_belt_recipe(profile, recipe, model, flight.scene.geometry.shape, warn)
            sorter = Sorter(flight.scene, loaded_recipe, valves, flight.timing_budget, flight.state)
            replayed_frames = flight.exposures
        else:
            sorter = build_sorter(profile, recipe, camera.capture_preview(PREVIEW_FRAME_COUNT), None, warn)
        with closing(sorter.loaded_recipe.runtime):
            yield OfflineLine(profile, clock, camera, sorter, replayed_frames)


class _ExtractedFrame(NamedTuple):
    frame: Frame | None
    batch: SeedBatch
    should_classify: bool = True


def run_offline(line: OfflineLine, statistics: RunStatistics) -> Iterator[tuple[Frame | None, StepResult]]:
    """Yield each frame with its result, and finally None with the result for the seeds that are still in view.

    The results equal those of `Sorter.process_frame`, but seed extraction runs ahead in a second thread.
    """
    sorter = line.sorter
    started_s = time.perf_counter()
    extracted_frames = _extract_replayed_frames(line) if line.replayed_frames else _extract_frames(line)
    gc.freeze()  # later collections then traverse only the few objects of this run
    try:
        with closing(prefetch_items(extracted_frames, "seed-extractor")) as prefetched:
            for frame, batch, should_classify in prefetched:
                result = sorter.decide_batch(batch, sorter.classify_batch(batch) if should_classify else None)
                statistics.record_step(frame, result)
                statistics.elapsed_s = time.perf_counter() - started_s
                yield frame, result
    finally:
        gc.unfreeze()


def _extract_frames(line: OfflineLine) -> Iterator[_ExtractedFrame]:
    sorter = line.sorter
    belt = line.profile.belt
    for frame in iter(line.camera.read, None):
        yield _ExtractedFrame(frame, sorter.extract_seeds(frame))
        if sorter.is_tracking_lost:
            raise line.profile.make_error(
                "belt",
                f"the seeds are not moving {belt.direction} within {SPEED_SEARCH_FRACTION:.0%} of "
                f"{belt.speed_mm_s:g} mm/s. Check belt.direction, belt.speed_mm_s, belt.mm_per_px and camera.fps.",
            )
    yield _ExtractedFrame(None, sorter.extract_seeds(None))


def _extract_replayed_frames(line: OfflineLine) -> Iterator[_ExtractedFrame]:
    for metadata, saved_frame in zip(line.replayed_frames, iter(line.camera.read, None), strict=False):
        frame = Frame(metadata.number, metadata.exposed_s, saved_frame.pixels)
        yield _ExtractedFrame(frame, line.sorter.extract_seeds(frame), metadata.was_classified)
    yield _ExtractedFrame(None, SeedBatch([], []))  # the recorded run had not yet classified the seeds in view
