"""The pipeline applies the corrections that calibration writes to the profile."""

import cv2
import numpy as np
import pytest
from belt_harness import RECIPE, make_belt_profile, open_belt_harness, read_csv, run_simulated_lot

from seedline.edge.settings.belt import BeltProfile
from seedline.edge.settings.recipe import Recipe
from seedline.edge.settings.yaml_loader import load_document
from seedline.models.segmentation.background import WHITE_LEVEL
from seedline.tools.runners.offline import sort_recording

LENS = {"distortion": -0.08, "skew_deg": 3}
VALVE_BAR = {"offset_mm": -5, "wired_to": {3: 7, 7: 3}, "delays_ms": [3.0 * (lane % 2) for lane in range(15)]}


@pytest.mark.parametrize("direction", ["down", "right"])
def test_misaligned_machine_sorts_only_with_corrections(direction):
    belt = {"direction": direction}
    simulation = LENS | VALVE_BAR | {"seconds": 1.5}
    corrected = run_simulated_lot(
        make_belt_profile(belt=belt | LENS, ejector=VALVE_BAR | {"valves": 15}, simulation=simulation)
    )
    uncorrected = run_simulated_lot(make_belt_profile(belt=belt, ejector={"valves": 15}, simulation=simulation))
    corrected.ground_truth[:, 0] -= VALVE_BAR["offset_mm"]
    assert len(corrected.verdicts) == len(corrected.ground_truth)
    assert np.percentile(corrected.compute_position_errors_mm(), 90) < 0.5
    assert corrected.summary["off_types_ejected"] > 0.9
    # Distortion looks like irregular motion, so the uncorrected machine's wider pulses hit about half of the rejects.
    assert uncorrected.summary["off_types_ejected"] < 0.75


def test_reject_in_out_of_service_lane_is_counted_as_missed():
    run = run_simulated_lot(
        make_belt_profile(ejector={"out_of_service": [5]}, simulation={"dead": [5], "off_share": 0.4})
    )
    unejected = [v for v in run.verdicts if not v.is_accepted and 20.1 < v.seed.x_mm < 23.9]
    assert run.summary["fates"]["missed"] == len(unejected) > 0
    assert 5 not in {pulse.valve for pulse in run.pulses}


def test_reference_images_normalize_crop_color(tmp_path):
    def measure_mean_color(belt=(), **simulation):
        run = run_simulated_lot(
            make_belt_profile(belt=dict(belt), simulation={"seconds": 0.5, "vignette": 0} | simulation)
        )
        return np.mean([v.crop[v.crop[..., 3] == 255][:, :3].mean(axis=0) for v in run.verdicts], axis=0)

    lamps = {"tint_bgr": (0.7, 1, 0.85), "brightness": 0.8, "black_level": 12}
    tint = np.array([0.7, 1, 0.85])
    paths = {"dark_image": tmp_path / "dark.png", "white_image": tmp_path / "white.png"}
    for path, level in zip(paths.values(), (12, 12 + 0.8 * tint * WHITE_LEVEL), strict=True):
        cv2.imwrite(str(path), np.full((420, 480, 3), np.round(level), np.uint8))
    expected = measure_mean_color()
    assert np.abs(measure_mean_color(paths, **lamps) - expected).max() < 3
    assert np.abs(measure_mean_color(**lamps) - expected).max() > 20


def test_flight_with_corrections_replays_identically(tmp_path):
    cv2.imwrite(str(white := tmp_path / "white.png"), np.full((420, 480, 3), (200, 230, 215), np.uint8))
    profile = make_belt_profile(
        belt=LENS | {"white_image": white},
        ejector=VALVE_BAR | {"valves": 15, "out_of_service": [9]},
        simulation=LENS | VALVE_BAR,
        records={"folder": tmp_path},
    )
    with open_belt_harness(profile, RECIPE) as harness:
        harness.send_request("start")
        harness.run_for(1.2)
        directory = harness.machine.save_flight_recording("test")
    config = load_document(directory / "machine.yaml", BeltProfile), load_document(directory / "recipe.yaml", Recipe)
    sort_recording(*config, tmp_path / "seeds.csv", tmp_path / "pulses.csv")
    for name in ("seeds.csv", "pulses.csv"):
        assert read_csv(tmp_path / name) == read_csv(directory / name) != []
