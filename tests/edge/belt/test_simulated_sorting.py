import numpy as np
import pytest
from belt_harness import RECIPE, draw_ellipses, make_background, make_belt_profile, run_simulated_lot

from seedline.edge.belt.offline import open_offline_line
from seedline.hardware.cameras.base import Frame
from seedline.hardware.clock import VirtualClock
from seedline.models.decision import VerdictReason

LINE_SCAN = {"line_scan": True, "along_px": 120}


def assert_sorting_accuracy(run, tolerance_mm=0.6):
    assert len(run.verdicts) == len(run.ground_truth) > 150
    assert np.percentile(run.compute_position_errors_mm(), 98) < tolerance_mm
    assert run.summary["off_types_ejected"] > 0.93
    assert run.summary["good_lost"] < 0.06


@pytest.mark.parametrize("direction", ["down", "up", "left", "right"])
@pytest.mark.parametrize("camera", [{}, LINE_SCAN], ids=["area", "line-scan"])
def test_each_seed_is_counted_once_and_off_types_are_ejected(direction, camera):
    assert_sorting_accuracy(run_simulated_lot(make_belt_profile(belt={"direction": direction}, camera=camera)))


@pytest.mark.parametrize("belt_bgr", [(10, 10, 10), (235, 235, 235), (60, 170, 40)])
def test_sorting_works_on_other_belt_colors(belt_bgr):
    assert_sorting_accuracy(run_simulated_lot(make_belt_profile(simulation={"belt_bgr": belt_bgr})))


def test_color_model_sorts_with_mono_camera():
    assert_sorting_accuracy(
        run_simulated_lot(make_belt_profile(camera={"mono": True}, simulation={"belt_bgr": (15, 15, 15)}))
    )


@pytest.mark.parametrize("error", [-0.2, -0.1, 0.1, 0.2])
def test_belt_speed_is_measured_from_seeds(error):
    run = run_simulated_lot(make_belt_profile(simulation={"speed_mm_s": 620 * (1 - error)}))
    assert run.summary["belt_speed_mm_s"] == pytest.approx(620 * (1 - error), rel=0.002)
    assert_sorting_accuracy(run)


def test_arrival_time_uses_speed_of_slipping_seed():
    run = run_simulated_lot(make_belt_profile(simulation={"slip": 0.015, "seeds_per_s": 40, "seconds": 5}))
    assert np.percentile(run.compute_position_errors_mm(), 95) < 0.6  # the belt's speed would miss by 6 mm


def test_touching_seeds_get_separate_verdicts():
    run = run_simulated_lot(make_belt_profile(simulation={"touching": 0.8, "seeds_per_s": 150}))
    assert sum(verdict.seed.is_touching for verdict in run.verdicts) > 30
    assert np.mean(run.compute_position_errors_mm() < 2) > 0.95


def test_dropped_frames_neither_lose_nor_duplicate_seeds():
    run = run_simulated_lot(make_belt_profile(), should_drop=lambda number: number % 7 == 3)
    assert_sorting_accuracy(run)


def test_pulses_are_on_time_with_valves_next_to_view():
    run = run_simulated_lot(make_belt_profile(ejector={"distance_mm": 43}))
    assert run.summary["pulses_late"] == 0
    assert_sorting_accuracy(run)


def test_higher_good_loss_rejects_at_least_as_many_seeds():
    lenient, strict = (
        run_simulated_lot(make_belt_profile(), RECIPE.model_copy(update={"good_loss": loss})) for loss in (0, 0.2)
    )
    assert lenient.summary["rejected"] <= strict.summary["rejected"] < len(strict.ground_truth) / 2


def sort_ellipses(ellipses):
    """Return the verdicts and pulses for `ellipses` that start above the view and move at the nominal speed."""
    profile = make_belt_profile(simulation={"vignette": 0})
    with open_offline_line(profile, RECIPE, VirtualClock(), print) as line:
        results = []
        for number in range(12):
            moved = [(x, y + 124 * number, *shape) for x, y, *shape in ellipses]
            image = draw_ellipses(make_background(profile.simulation.belt_bgr, (420, 480)), moved)
            results.append(line.sorter.process_frame(Frame(number, number / 50, image)))
        results.append(line.sorter.process_frame(None))
    return [v for result in results for v in result.verdicts], [p for result in results for p in result.pulses]


def test_oversized_object_is_rejected():
    (verdict,), pulses = sort_ellipses([(220, -100, 110, 90, 0)])
    assert not verdict.is_accepted
    assert [pulse.valve for pulse in pulses] == [5]


def test_seed_at_image_side_is_rejected_as_edge():
    (verdict,), _ = sort_ellipses([(20, -100, 64, 32, 0)])
    assert verdict.reason is VerdictReason.EDGE


def test_object_longer_than_view_gets_air_over_whole_length():
    verdicts, pulses = sort_ellipses([(220, -400, 600, 30, 90)])
    assert {verdict.reason for verdict in verdicts} == {VerdictReason.CLUMP}
    for along_mm in range(-68, -12):
        command_s = (240 - along_mm) / 620 - 0.001
        assert any(pulse.valve == 5 and pulse.open_s <= command_s <= pulse.close_s for pulse in pulses)


def test_off_types_are_ejected_with_low_frame_rate_and_wrong_nominal_speed():
    run = run_simulated_lot(
        make_belt_profile(camera={"fps": 22}, simulation={"speed_mm_s": 680, "off_share": 0.5, "slip": 0})
    )
    assert run.summary["off_types_ejected"] > 0.98


def test_camera_latency_does_not_skip_inference():
    run = run_simulated_lot(make_belt_profile(camera={"latency_ms": 60}, simulation={"seconds": 1}))
    assert run.summary["seeds"] > 50
    assert "unjudged" not in run.summary["reasons"]
