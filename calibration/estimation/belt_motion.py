"""Estimation of the belt's velocity from test seeds, without a prior for its speed or direction."""

import itertools
from typing import NamedTuple

import numpy as np

from seedline.calibration.machine_control import CalibrationMachine
from seedline.calibration.technician import PromptTopic, StepError
from seedline.edge.belt.pipeline.geometry import CameraGeometry
from seedline.hardware.cameras.base import Frame
from seedline.models.arrays import Array, ImageArray
from seedline.models.segmentation import background
from seedline.models.segmentation.segmenter import Segmenter

MIN_SEED_AREA_MM2 = 2.0  # smaller blobs are dust
_SEED_COUNT = 50
_MIN_DISPLACEMENT_COUNT = 15
_MAX_CANDIDATE_COUNT = 1500  # the consensus search is quadratic in this


class BeltMotion(NamedTuple):
    """The measured motion of the belt. Points and velocities are `column + row * 1j` in the undistorted image."""

    velocity_mm_s: complex
    relative_speed_std: float  # the standard deviation of the seeds' speeds, divided by the belt speed
    encoder_mm_s: float | None
    image: ImageArray
    displacements: list[tuple[complex, complex]]


def measure_belt_motion(machine: CalibrationMachine) -> BeltMotion:
    """Feed a sample of seeds, and return the velocity that most of their frame-to-frame displacements agree on."""
    empty_images = machine.get_empty_belt_images()
    belt = machine.profile.belt
    geometry = CameraGeometry(empty_images[0].shape, belt.direction, belt.mm_per_px, belt.distortion)
    belt_background = background.estimate_belt_background(empty_images, geometry.travel_axis)
    segmenter = Segmenter(*geometry.shape[:2])
    detections: list[tuple[float, Array, Array]] = []
    encoder_readings_mm_s: list[float] = []
    busiest_image = empty_images[0]
    min_area_px = MIN_SEED_AREA_MM2 / belt.mm_per_px**2
    # Triggers JIT compilation before the belt runs.
    segmenter.segment_image(busiest_image, belt_background, min_area_px)
    max_blob_count = 0

    def process_frame(frame: Frame) -> int:
        nonlocal busiest_image, max_blob_count
        blobs = segmenter.segment_image(frame.pixels, belt_background, min_area_px).blobs
        blobs = blobs[~np.any(geometry.compute_border_flags(blobs), axis=0)]
        if len(blobs) > max_blob_count:
            busiest_image = frame.pixels
            max_blob_count = len(blobs)
        if len(blobs) and machine.devices.io and (reading := machine.devices.io.inputs.belt_mm_s):
            encoder_readings_mm_s.append(reading)
        previous_count = len(detections[-1][1]) if detections else 0
        points = geometry.undistort_points(blobs["x"] + 1j * blobs["y"])
        detections.append((frame.exposed_s, points, blobs["area"] * geometry.compute_blob_scales(blobs) ** 2))
        # This undercounts if one seed enters as another leaves; that only extends the run.
        return max(len(blobs) - previous_count, 0)

    machine.feed_sample(PromptTopic.FEED_MARKED, _SEED_COUNT, f"about {_SEED_COUNT} test seeds", process_frame)
    starts, ends, velocities = _find_candidate_displacements(detections)
    inliers = _find_consensus_inliers(velocities)
    if np.count_nonzero(inliers) < _MIN_DISPLACEMENT_COUNT:
        raise StepError(
            "Seeds seen twice",
            str(np.count_nonzero(inliers)),
            f"at least {_MIN_DISPLACEMENT_COUNT}",
            "The belt is stopped, or seeds cross the image between two frames. Increase camera.fps, or slow the belt.",
        )
    velocity = complex(velocities[inliers].mean())
    relative_speed_std = float(np.abs(velocities[inliers]).std() / abs(velocity))
    displacements = list(zip(starts[inliers].tolist(), ends[inliers].tolist(), strict=True))
    encoder_mm_s = float(np.median(encoder_readings_mm_s)) if encoder_readings_mm_s else None
    return BeltMotion(velocity * belt.mm_per_px, relative_speed_std, encoder_mm_s, busiest_image, displacements)


def _find_candidate_displacements(detections: list[tuple[float, Array, Array]]) -> tuple[Array, Array, Array]:
    """Return the start, end and velocity of every pair of blobs of similar area in consecutive frames."""
    displacements = []
    for (previous_s, previous_points, previous_areas), (current_s, current_points, current_areas) in itertools.pairwise(
        detections
    ):
        is_similar = np.abs(np.log(previous_areas[:, None] / current_areas)) < 0.15
        # Excludes stationary dirt.
        previous_indices, current_indices = np.nonzero(
            is_similar & (np.abs(previous_points[:, None] - current_points) > 0.5)
        )
        displacements.append(
            [
                previous_points[previous_indices],
                current_points[current_indices],
                (current_points[current_indices] - previous_points[previous_indices]) / (current_s - previous_s),
            ]
        )
    starts, ends, velocities = np.concatenate(displacements, axis=1)[:, :_MAX_CANDIDATE_COUNT]
    return starts, ends, velocities


def _find_consensus_inliers(velocities: Array) -> Array:
    """Return a mask of the largest group of similar velocities. Wrong pairs have widely scattered velocities."""
    is_similar = np.abs(velocities[:, None] / velocities - 1) < 0.08
    return np.asarray(is_similar[np.argmax(is_similar.sum(axis=1))] if len(velocities) else np.zeros(0, bool))
