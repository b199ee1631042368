"""The light level, the region of interest and the belt's recurring marks, through the first half of the pipeline."""

from dataclasses import replace

import numpy as np
import pytest
from belt_harness import draw_ellipses, make_background, make_belt_profile
from pydantic import TypeAdapter, ValidationError

from seedline.edge.belt.feasibility import check_geometry
from seedline.edge.belt.flight_schema import scene as scene_schema
from seedline.edge.belt.pipeline.frame_segmenter import FrameSegmenter, SegmentationState
from seedline.edge.belt.pipeline.mark_memory import MAX_OBSERVATION_COUNT, OBSERVATION_DTYPE, MarkMemory
from seedline.edge.belt.pipeline.seed_extractor import SeedExtractor
from seedline.edge.belt.pipeline.state import PipelineState
from seedline.edge.belt.scene_builder import build_scene
from seedline.hardware.cameras.base import Frame
from seedline.hardware.ejectors.pulse_schedule import PulseSchedule
from seedline.hardware.host.latency import StageTimer
from seedline.models.crop_format import CropFormat
from seedline.models.decision import VerdictReason
from seedline.models.errors import InputError
from seedline.models.segmentation.cropping import extract_crops

BELT_BGR = (180, 190, 190)
SEED_BGR = (70, 140, 180)
SHAPE = (420, 480)
CROP_FORMAT = CropFormat(80, 40, 0.1)
PX_PER_FRAME = 124  # the profile's nominal speed
FRAMES_PER_LOOP = 10


def build_test_scene(empty_image, **belt):
    return build_scene(make_belt_profile(belt=belt), [empty_image], None, (), print)


def extract_all_seeds(scene, images, state=None, first_number=0):
    state = state or PipelineState(scene.create_tracker(), PulseSchedule(0))
    extractor = SeedExtractor(scene, CROP_FORMAT, 0.0, state, StageTimer())
    frames = (Frame(number, number / scene.fps, image) for number, image in enumerate(images, first_number))
    return [seed for frame in frames for seed in extractor.extract_seeds(frame).seeds] + extractor.flush_seeds().seeds


def render_loop():
    """Return one revolution of a belt with three sharp gray marks, and a colored seed in the lane of x = 40 mm."""
    belt = make_background(BELT_BGR, (FRAMES_PER_LOOP * PX_PER_FRAME, SHAPE[1]))
    marks = [(80, 200, 50, 30, 0), (190, 450, 60, 24, 50), (300, 700, 40, 40, 0)]
    belt = draw_ellipses(draw_ellipses(belt, marks, (110, 116, 116)), [(400, 500, 70, 26, 0)], SEED_BGR)
    rows = np.arange(SHAPE[0]) - SHAPE[0]
    return [belt.take(rows - number * PX_PER_FRAME, axis=0, mode="wrap") for number in range(FRAMES_PER_LOOP)]


@pytest.mark.parametrize("light_level", [0.7, 0.988, 1.009, 1.2])
def test_crop_is_compensated_for_light_level(light_level):
    empty_image = make_background(BELT_BGR, SHAPE, seed=1)
    image = draw_ellipses(make_background(BELT_BGR, SHAPE, noise=0), [(200, 200, 70, 26, 0)], SEED_BGR) * light_level
    image = (image + np.random.default_rng(0).normal(0, 1.5, image.shape)).round().astype(np.uint8)
    segmenter = FrameSegmenter(build_test_scene(empty_image), SegmentationState())
    segmentation = segmenter.segment_frame(Frame(0, 0.0, image), is_consecutive=False)
    (crop,) = extract_crops(segmentation, segmentation.blobs, CROP_FORMAT, 0.1)
    assert crop[14:26, 20:60, :3].mean(axis=(0, 1)) == pytest.approx(SEED_BGR, abs=0.8)


@pytest.mark.parametrize("direction", ["down", "up", "left", "right"])
def test_region_excludes_sides_and_flags_cut_seeds(direction):
    empty_image = make_background(BELT_BGR, SHAPE)
    empty_image[:, :90] = 10  # a side guide
    seeds = [(40, 200, 70, 26, 0), (110, 100, 70, 26, 0), (250, 200, 70, 26, 0), (400, 300, 70, 26, 0)]
    images = [empty_image, draw_ellipses(empty_image, seeds, SEED_BGR)]
    if direction in ("left", "right"):
        images = [image.swapaxes(0, 1).copy() for image in images]
    scene = build_test_scene(images[0], direction=direction, region_px=(100, 400))
    scene = scene_schema.decode_scene(scene_schema.encode_scene(scene))
    found = sorted(extract_all_seeds(scene, images[1:]), key=lambda seed: seed.x_mm)
    assert [seed.reject_reason for seed in found] == [VerdictReason.EDGE, None, VerdictReason.EDGE]
    assert found[1].x_mm == pytest.approx(25, abs=0.05)


def test_valves_need_to_cover_only_the_region():
    ejector = {"valves": 8, "offset_mm": 8}
    preview = [make_background(BELT_BGR, SHAPE)]
    profile = make_belt_profile(belt={"region_px": (80, 400)}, ejector=ejector)
    check_geometry(profile, build_scene(profile, preview, None, (), print))
    profile = make_belt_profile(belt={"region_px": (80, 470)}, ejector=ejector)
    with pytest.raises(InputError, match="8 to 47 mm"):
        check_geometry(profile, build_scene(profile, preview, None, (), print))


def test_invalid_region_is_refused():
    with pytest.raises(ValidationError, match="exceed the start"):
        make_belt_profile(belt={"region_px": (300, 100)})
    with pytest.raises(InputError, match="only 480 pixels"):
        build_test_scene(make_background(BELT_BGR, SHAPE), region_px=(0, 481))


def test_recurring_marks_are_ignored_from_third_revolution_and_survive_a_flight():
    scene = build_test_scene(make_background(BELT_BGR, SHAPE))
    images = render_loop()
    state = PipelineState(scene.create_tracker(), PulseSchedule(0))
    adapter = TypeAdapter(scene_schema.SegmentationStateRecord)
    lanes_mm = []
    for revolution in range(4):
        seeds = extract_all_seeds(scene, images, state, revolution * FRAMES_PER_LOOP)
        lanes_mm.append(sorted(round(seed.x_mm) for seed in seeds))
        content = adapter.dump_json(scene_schema.encode_segmentation_state(state.segmentation))
        state.segmentation = scene_schema.decode_segmentation_state(adapter.validate_json(content))
    assert lanes_mm[:2] == [[8, 19, 30, 40]] * 2
    assert len(lanes_mm[2]) == 3  # the first two recurrences only vote for the loop length
    assert lanes_mm[3] == [40]


def test_looped_recording_keeps_its_gray_seeds():
    scene = replace(build_test_scene(make_background(BELT_BGR, SHAPE)), are_seeds_repeated=True)
    assert len(extract_all_seeds(scene, render_loop() * 4)) == 16


def test_similar_gray_seeds_are_not_taken_for_marks():
    rng = np.random.default_rng(0)
    memory = MarkMemory()
    mark_count = 0
    for frame_number in range(600):
        observations = np.zeros(10, OBSERVATION_DTYPE)
        observations["position_mm"] = 20 * (frame_number + rng.random(10))
        observations["x_mm"] = rng.uniform(0, 130, 10)
        observations["log_area"] = rng.normal(0, 0.08, 10)
        observations["log_level"] = rng.normal(0, 0.05, 10)
        observations["elongation"] = 0.65 * np.exp(1j * rng.uniform(0, 2 * np.pi, 10))
        mark_count += sum(memory.find_marks(observations))
    assert mark_count == 0
    assert len(memory.observations) == MAX_OBSERVATION_COUNT
