"""The field conditions of the belt simulator, measured on its frames and at its valve bar."""

import cv2
import numpy as np
import pytest
from belt_harness import make_belt_profile

from seedline.edge.belt.simulation import BeltSimulation
from seedline.hardware.clock import VirtualClock
from seedline.hardware.line_io import LineOutputs

MM_PER_PX = 0.1
PX_PER_FRAME = 120  # 600 mm/s at 50 frames per second
BELT_COLORS = [(215, 215, 210), (20, 20, 20), (150, 80, 30)]


def start_simulation(*, is_feeding=True, **keys):
    profile = make_belt_profile(simulation={"noise": 0, "vignette": 0, "seconds": None} | keys)
    simulation = BeltSimulation(profile, None, profile.camera, VirtualClock())
    simulation.world.outputs = LineOutputs(feeder=is_feeding, belt=True)
    return simulation


def render_frames(frame_count, **keys):
    camera = start_simulation(**keys).open_camera()
    return np.stack([camera.read().pixels for _ in range(frame_count)])


def advance_world(world, duration_s):
    for time_s in np.arange(0, duration_s, 0.02):
        world.advance_time(time_s)


def collect_arrivals(duration_s=8, **keys):
    world = start_simulation(**keys).world
    arrivals = []
    world.on_arrival = arrivals.append
    advance_world(world, duration_s)
    return arrivals


def measure_displacements_mm(**keys):
    """Return each seed's lateral and longitudinal displacement at 100 mm, away from the side guides."""
    world = start_simulation(slip=0, distance_mm=6000, **keys).world
    advance_world(world, 9)
    seeds = [seed for seed in world.seeds_on_belt if 10 < seed.x_mm < 38]
    assert len(seeds) > 400
    return np.array(
        [
            (seed.compute_x_mm(100) - seed.x_mm, seed.compute_along_mm(seed.entry_travel_mm + 100) - 100)
            for seed in seeds
        ]
    )


def test_default_belt_is_uniform_and_constant():
    assert (render_frames(5, is_feeding=False) == (150, 80, 30)).all()


def test_gamma_applies_before_illumination():
    frame = render_frames(1, is_feeding=False, gamma=2.2, brightness=1.5)[0]
    assert frame[9, 9] == pytest.approx(1.5 * 255 * (np.array([150, 80, 30]) / 255) ** 2.2, abs=1.3)


def test_light_drift_is_sinusoidal():
    levels = render_frames(50, is_feeding=False, light_drift=-0.2, light_drift_period_s=1)[:, 9, 9, 0]
    assert levels == pytest.approx(150 * (1 - 0.2 * np.sin(2 * np.pi * np.arange(50) / 50)), abs=0.6)


def test_flicker_scales_whole_frames_independently():
    camera = start_simulation(is_feeding=False, flicker=0.04).open_camera()
    corners = np.array([camera.read().pixels[[0, -1], [0, -1], 0] for _ in range(400)]) / 150
    assert (corners[:, 0] == corners[:, 1]).all()
    assert corners.std() == pytest.approx(0.04, rel=0.15)
    assert abs(np.corrcoef(corners[1:, 0], corners[:-1, 0])[0, 1]) < 0.2


def test_bayer_sensor_changes_edges_and_keeps_colors():
    difference = cv2.absdiff(render_frames(8, bayer=True)[-1], render_frames(8)[-1])
    assert np.median(difference, axis=(0, 1)).tolist() == [0, 0, 0]
    assert difference.max() > 15


def test_shadows_darken_only_the_belt_at_their_offset():
    keys = {"belt_bgr": (200, 200, 200), "seeds_per_s": 150}
    unshaded = render_frames(10, **keys)[-1]
    shaded = render_frames(10, shadow=0.3, shadow_offset_mm=(1.5, 0), **keys)[-1]
    is_seed = (unshaded != 200).any(axis=2)
    is_interior = cv2.erode(is_seed.astype(np.uint8), np.ones((7, 7))) > 0
    assert np.abs(shaded[is_interior].astype(int) - unshaded[is_interior]).max() <= 1
    is_shadow_center = np.roll(is_interior, 15, axis=1) & ~is_seed
    assert np.median(shaded[is_shadow_center]) == pytest.approx(140, abs=3)
    assert np.median(shaded[np.roll(is_interior, -15, axis=1) & ~is_seed]) == 200


@pytest.mark.parametrize("belt_bgr", BELT_COLORS)
def test_wear_moves_with_the_belt_and_recurs(belt_bgr):
    frames = render_frames(22, is_feeding=False, belt_bgr=belt_bgr, wear=0.2, loop_length_mm=240).astype(np.int16)
    contrast = np.abs(frames - np.int16(belt_bgr)).max(axis=3)
    assert 0.01 < (contrast > 4).mean() < 0.3
    assert 25 < contrast.max() < 100
    assert np.abs(frames[1:, PX_PER_FRAME:] - frames[:-1, :-PX_PER_FRAME]).max() <= 2
    assert np.abs(frames[20:] - frames[:2]).max() <= 2
    assert np.abs(frames[10] - frames[0]).max() > 10


def test_glare_is_confined_to_the_joint():
    frames = render_frames(20, is_feeding=False, glare=1, loop_length_mm=240)
    loop_image = np.concatenate(frames[::-1, :PX_PER_FRAME])
    assert loop_image[..., 2].max() > 245
    assert 20 < (loop_image[..., 2] > 40).any(axis=1).sum() < 60


@pytest.mark.parametrize(
    ("keys", "expected_mm"),
    [
        ({"lateral_speed": 0.02}, (2, 0)),
        ({"lateral_walk_mm": 1.5}, (1.5, 0)),
        ({"longitudinal_walk_mm": 1.5}, (0, 1.5)),
    ],
)
def test_motion_has_the_configured_standard_deviation(keys, expected_mm):
    assert measure_displacements_mm(**keys).std(axis=0) == pytest.approx(expected_mm, rel=0.15, abs=1e-6)


def test_side_guides_keep_seeds_on_the_belt():
    arrivals = collect_arrivals(3, lateral_speed=0.2, touching=0.4)
    assert len(arrivals) > 150
    assert all(0 < arrival.seed.x_mm < 48 for arrival in arrivals)


def test_frames_and_arrivals_follow_the_same_trajectory():
    simulation = start_simulation(
        is_feeding=False, distance_mm=36, lateral_speed=0.1, lateral_walk_mm=5, longitudinal_walk_mm=5
    )
    world = simulation.world
    camera = simulation.open_camera()
    arrivals = []
    world.on_arrival = arrivals.append
    start_s = camera.read().exposed_s
    seed = world.feeder.place_seed(0, ())
    world.seeds_on_belt.append(seed)
    frame = [camera.read() for _ in range(4)][-1]
    rows, columns = np.nonzero(np.abs(frame.pixels[..., 2].astype(int) - 30) > 25)
    along_mm = seed.compute_along_mm(world.travel_mm)
    assert (rows.mean() + 0.5) * MM_PER_PX == pytest.approx(along_mm, abs=0.2)
    assert (columns.mean() + 0.5) * MM_PER_PX == pytest.approx(seed.compute_x_mm(along_mm), abs=0.2)
    assert abs(seed.compute_x_mm(along_mm) - seed.x_mm) > 0.5
    world.advance_time(frame.exposed_s + 0.1)
    (arrival,) = arrivals
    assert arrival.seed.x_mm == seed.compute_x_mm(36)
    assert seed.compute_along_mm(600 * (arrival.time_s - start_s)) == pytest.approx(36, abs=1e-3)


def test_bins_follow_the_position_at_the_valve_bar():
    world = start_simulation(lateral_speed=0.05, stuck=list(range(6))).world
    binned = []
    world.on_binned = lambda arrival, is_rejected: binned.append((arrival.seed.x_mm, is_rejected))
    advance_world(world, 3)
    assert {is_rejected for x_mm, is_rejected in binned if x_mm < 24} == {True}
    assert {is_rejected for x_mm, is_rejected in binned if x_mm > 27} == {False}
