"""Drawing each seed's verdict on the frames that show it, and writing them as a video or a directory of images."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from seedline.edge.belt.pipeline.geometry import CameraGeometry
from seedline.edge.belt.pipeline.scene import BeltScene
from seedline.edge.belt.pipeline.sorter import StepResult
from seedline.edge.belt.pipeline.verdicts import TrackedSeed, Verdict
from seedline.hardware.cameras.base import Frame
from seedline.models.arrays import ImageArray
from seedline.models.decision import VerdictReason
from seedline.models.errors import InputError
from seedline.models.io.output import create_empty_directory, write_atomically

_PLAYBACK_FPS = 10  # slow enough to follow a seed by eye
_CODECS = {".mp4": "mp4v", ".avi": "MJPG"}
_ACCEPTED_BGR = (120, 220, 90)
_REJECTED_BGR = (70, 70, 255)
_TEXT_BGR = (255, 255, 255)


class VerdictMarker(NamedTuple):
    """A verdict, at the belt position where one frame shows its seed."""

    seed: TrackedSeed
    x_mm: float
    along_mm: float
    reject_label: str | None  # the off-type's class or the verdict reason; None if the seed is accepted

    def compute_box_px(self, geometry: CameraGeometry) -> list[int]:
        """Return the left, top, right and bottom of a box around the seed, in pixels."""
        seed = self.seed
        margin_mm = 3 * geometry.mm_per_px
        corners = [
            geometry.project_to_pixel(self.x_mm + seed.left_mm - margin_mm, self.along_mm + seed.tail_mm - margin_mm),
            geometry.project_to_pixel(self.x_mm + seed.right_mm + margin_mm, self.along_mm + seed.head_mm + margin_mm),
        ]
        return [round(edge) for edge in np.sort(corners, axis=0).flat]


class VerdictLocator:
    """Finds the verdicts of the seeds that a frame shows.

    A verdict is decided when its seed leaves the view, so a frame's verdicts are complete `delay_s` after its exposure.
    """

    def __init__(self, scene: BeltScene) -> None:
        self._scene = scene
        self.delay_s = 1.5 * (scene.geometry.length_mm + 3 * scene.seed_length_mm) / scene.speed_mm_s + 1 / scene.fps
        self._verdicts: list[Verdict] = []

    def add_verdicts(self, result: StepResult) -> None:
        """Store the verdicts of `result`."""
        self._verdicts += result.verdicts

    def locate_verdicts(self, frame: Frame) -> list[VerdictMarker]:
        """Return the markers for `frame`. Pass frames in exposure order, because expired verdicts are discarded."""
        scene = self._scene
        markers = []
        for verdict in self._verdicts:
            seed = verdict.seed
            remaining_s = seed.arrival_s - frame.exposed_s
            along_mm = scene.distance_mm - remaining_s * seed.speed_mm_s
            if -seed.head_mm < along_mm < scene.geometry.length_mm - seed.tail_mm:
                label = verdict.label if verdict.reason is VerdictReason.OFF_TYPE else verdict.reason.value
                x_mm = seed.x_mm - remaining_s * seed.lateral_speed_mm_s
                markers.append(VerdictMarker(seed, x_mm, along_mm, None if verdict.is_accepted else label))
        expired_s = frame.exposed_s - self.delay_s
        self._verdicts = [verdict for verdict in self._verdicts if verdict.seed.arrival_s > expired_s]
        return markers


class FrameAnnotator:
    """Buffers frames until their verdicts are complete, and then passes them, annotated, to `write_image`."""

    def __init__(self, scene: BeltScene, write_image: Callable[[ImageArray], object]) -> None:
        self._geometry = scene.geometry
        self._locator = VerdictLocator(scene)
        self._write_image = write_image
        self._frames: deque[Frame] = deque()

    def add_frame(self, frame: Frame | None, result: StepResult) -> None:
        """Buffer `frame` and write the frames that are complete. If `frame` is None, write all of them."""
        self._locator.add_verdicts(result)
        if frame:
            self._frames.append(frame)
        while self._frames and (frame is None or self._frames[0].exposed_s < frame.exposed_s - self._locator.delay_s):
            self._write_image(self._render_frame(self._frames.popleft()))

    def _render_frame(self, frame: Frame) -> ImageArray:
        geometry = self._geometry
        image = np.array(np.broadcast_to(frame.pixels, (*geometry.shape[:2], 3)), order="C")
        thickness = math.ceil(max(geometry.shape) / 1600)
        for marker in self._locator.locate_verdicts(frame):
            left, top, right, bottom = marker.compute_box_px(geometry)
            if (label := marker.reject_label) is None:
                cv2.rectangle(image, (left, top), (right, bottom), _ACCEPTED_BGR, thickness)
                continue
            cv2.rectangle(image, (left, top), (right, bottom), _REJECTED_BGR, 2 * thickness)
            origin = left, top - 5 * thickness
            font_scale = 0.5 * thickness
            cv2.putText(image, label, origin, cv2.FONT_HERSHEY_SIMPLEX, font_scale, _TEXT_BGR, thickness, cv2.LINE_AA)
        return image


@contextmanager
def open_annotated_output(path: Path | None, scene: BeltScene) -> Iterator[Callable[[Frame | None, StepResult], None]]:
    """Open a video file, or a directory if `path` has no suffix, and yield its `FrameAnnotator.add_frame`.

    If `path` is None, the yielded function does nothing.
    """
    if path is None:
        yield lambda *_: None
    elif path.suffix:
        if path.suffix.lower() not in _CODECS:
            raise InputError(f"{path}: name a .mp4 or .avi file, or a directory without a suffix.")
        codec = cv2.VideoWriter.fourcc(*_CODECS[path.suffix.lower()])
        rows, columns = scene.geometry.shape[:2]
        with ExitStack() as stack:
            temporary_path = stack.enter_context(write_atomically(path))
            video = cv2.VideoWriter(str(temporary_path), codec, _PLAYBACK_FPS, (columns, rows))
            stack.callback(video.release)
            if not video.isOpened():
                raise InputError(f"{path}: this OpenCV build cannot write this video format. Name a directory instead.")
            yield FrameAnnotator(scene, video.write).add_frame
    else:
        create_empty_directory(path)
        paths = (path / f"{index:06}.png" for index in itertools.count())
        annotator = FrameAnnotator(scene, lambda image: next(paths).write_bytes(cv2.imencode(".png", image)[1].data))
        yield annotator.add_frame
