"""The WGD map of 512 frames against plain NumPy, each on one core, for one seed and for a full frame."""

from functools import partial

import numpy as np

from benchmarks.comparison import SpeedComparison, compare_speed, make_timer
from seedline.edge.settings.tray_sensors import SpeckleSettings
from seedline.edge.tray.sensors.device_factory import create_simulated_speckle_camera
from seedline.hardware.clock import VirtualClock
from seedline.hardware.sim.tray.sensor_window import SensorFaultInjection, SimulatedTraySeed, StaticSensorWindow
from seedline.models.arrays import Array
from seedline.models.speckle.activity_maps import compute_frame_weights, compute_full_frame_map, compute_series_map
from seedline.models.speckle.map_types import DEFAULT_FRAME_COUNT, MapKind

_CAMERA = {"driver": "simulated", "fps": 30, "width_px": 1280, "height_px": 960, "seed_px": 100}
_SETTINGS = SpeckleSettings.model_validate({"at": 1, "rows": 5, "columns": 10, "camera": _CAMERA})
_RENDERED_FRAME_COUNT = 16  # repeated to fill the stack


def run_comparisons(round_count: int) -> list[SpeedComparison]:
    """Compare the time per map, after checking that both implementations agree."""
    pockets = [(SimulatedTraySeed(index, index % 2 == 1, 0),) for index in range(_SETTINGS.pocket_count)]
    window = StaticSensorWindow(pockets, SensorFaultInjection())
    camera = create_simulated_speckle_camera(_SETTINGS, window, VirtualClock(), np.random.default_rng(0))
    frames = np.stack(camera.capture_preview(_RENDERED_FRAME_COUNT))
    comparisons = []
    for region, compute_map, call_count in (
        (frames[:, 46:146, 14:114], _compute_seed_map, 9),
        (frames, _compute_frame_map, 1),
    ):
        stack = region[..., 0].take(np.arange(DEFAULT_FRAME_COUNT), axis=0, mode="wrap")
        np.testing.assert_allclose(compute_map(stack[:32]).ravel(), _compute_numpy_map(stack[:32]).ravel(), rtol=1e-3)
        time_seedline = make_timer(partial(compute_map, stack), call_count)
        time_peer = make_timer(partial(_compute_numpy_map, stack), call_count)
        task = f"WGD of {stack.shape[2]}x{stack.shape[1]}"
        comparisons.append(compare_speed(task, "NumPy", time_seedline, time_peer, round_count))
    return comparisons


def _compute_numpy_map(stack: Array) -> Array:
    """Return the WGD map. It works frame by frame, which is faster than on the whole stack and fits in memory."""

    def compute_difference(frame_index: int) -> Array:
        return np.asarray(np.abs(stack[frame_index + 1].astype(float) - stack[frame_index]))

    weights = compute_frame_weights(np.array([compute_difference(index).mean() for index in range(len(stack) - 1)]))
    return np.asarray(sum(weight * compute_difference(index) for index, weight in enumerate(weights)))


def _compute_seed_map(stack: Array) -> Array:
    return compute_series_map(stack.reshape(len(stack), -1), MapKind.WGD, 0, stack[0].size)


def _compute_frame_map(stack: Array) -> Array:
    series = stack.reshape(len(stack), -1)
    return compute_full_frame_map(stack, MapKind.WGD, lambda start, stop: series[:, start:stop])
