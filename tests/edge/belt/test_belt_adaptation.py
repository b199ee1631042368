"""A whole belt under a camera that differs from the training images, and with a feed that differs from the recipe."""

import dataclasses
import json

import pytest
from belt_harness import RECIPE, make_belt_profile, open_belt_harness, read_csv, run_simulated_lot

import seedline as api
from seedline.edge.supervision.alarms import Alarm
from seedline.edge.supervision.state_machine import AT_REST_STATES, PackMlState

LINEAR_CAMERA = {"gamma": 2.0, "brightness": 0.9}


def make_profile(directory, **simulation):
    return make_belt_profile(
        records={"folder": directory, "flight_recorder_mb": 12}, simulation={"seconds": None} | simulation
    )


def load_only(harness, label):
    feed = harness.world.feeder.config
    weights = [float(sprite.label == label) for sprite in feed.sprites]
    harness.world.feeder.load_hopper(dataclasses.replace(feed, weights=weights))
    return feed


def stop_machine(harness):
    harness.send_request("stop")
    harness.run_for(3, until=lambda: harness.state in AT_REST_STATES)


def test_correction_is_shown_recorded_and_applied_from_the_first_seed_after_a_restart(tmp_path):
    profile = make_profile(tmp_path, off_share=0.1, **LINEAR_CAMERA)
    with open_belt_harness(profile) as harness:
        harness.send_request("start")
        harness.run_for(4)
        correction = harness.machine.get_status().correction
        stop_machine(harness)
    assert correction.gamma == pytest.approx(2, rel=0.25)
    changes = api.read_lot_report(profile).to_json()["changes"]
    assert any("color correction: exposure" in json.dumps(change) for change in changes)

    with open_belt_harness(profile) as harness:
        assert harness.machine.sorter.correction.is_near(correction)
        load_only(harness, "wheat")
        harness.send_request("start")
        harness.run_for(2, until=lambda: harness.machine.statistics.seed_count >= 10)
        assert harness.machine.statistics.accepted_count >= 8


@pytest.mark.parametrize("camera", [{}, LINEAR_CAMERA], ids=["matching camera", "linear camera"])
@pytest.mark.parametrize("label", ["mouldy", "shrivelled"])
def test_wrong_lot_is_not_corrected_into_the_right_one_and_holds_until_resumed(tmp_path, camera, label):
    with open_belt_harness(make_profile(tmp_path, **camera)) as harness:
        mixed_feed = load_only(harness, label)
        harness.send_request("start")
        harness.run_for(6)
        assert harness.state is PackMlState.HELD
        assert "the recipe accepts wheat" in harness.machine.alarms[Alarm.FEED_MISMATCH]
        assert harness.machine.statistics.accepted_count <= 0.03 * harness.machine.statistics.seed_count
        assert not harness.machine.lot_recorder.persistent_state.corrections

        harness.world.feeder.load_hopper(mixed_feed)
        assert harness.send_request("unhold").done
        harness.run_for(3)
        assert harness.state is PackMlState.EXECUTE
        assert Alarm.FEED_MISMATCH not in harness.machine.alarms
        assert harness.machine.get_status().reject_fraction < 0.4


def test_wrong_seed_in_the_middle_of_a_lot_holds_and_leaves_the_correction(tmp_path):
    with open_belt_harness(make_profile(tmp_path)) as harness:
        harness.send_request("start")
        harness.run_for(3)
        correction = harness.machine.sorter.correction
        load_only(harness, "mouldy")
        harness.run_for(5)
        assert "look like mouldy" in harness.machine.alarms[Alarm.FEED_MISMATCH]
        assert harness.machine.sorter.correction.compute_distance(correction) < 0.06
        assert harness.world.accept_bin["mouldy"] <= 3


def test_camera_beyond_the_limits_holds_and_is_named(tmp_path):
    with open_belt_harness(make_profile(tmp_path, brightness=0.3)) as harness:
        harness.send_request("start")
        harness.run_for(5)
        assert "an exposure of 0.3" in harness.machine.alarms[Alarm.FEED_MISMATCH].replace("0.29", "0.3")


def test_high_max_reject_permits_sorting_a_mostly_off_type_lot():
    recipe = RECIPE.model_copy(update={"max_reject": 0.95})
    summary = run_simulated_lot(make_belt_profile(simulation={"off_share": 0.85, "seconds": 4}), recipe).summary
    assert summary["feed_mismatch"] is None
    assert summary["off_types_ejected"] > 0.95
    assert summary["good_lost"] < 0.2


def test_flight_with_a_changing_correction_replays_exactly(tmp_path):
    with open_belt_harness(make_profile(tmp_path, seeds_per_s=200, **LINEAR_CAMERA)) as harness:
        harness.send_request("start")
        harness.run_for(0.75)
        flight = harness.machine.save_flight_recording("test")
        stop_machine(harness)
    api.sort_recording(flight / "machine.yaml", flight / "recipe.yaml", seeds_path=tmp_path / "seeds.csv")
    seeds = read_csv(flight / "seeds.csv")
    assert sum(seed["verdict"] == "accept" for seed in seeds) > 15
    assert read_csv(tmp_path / "seeds.csv") == seeds


def test_sort_writes_its_outputs_and_names_a_mismatch(seedline, write_config, tmp_path):
    machine, recipe = write_config(recipe={"accept": ["vetch"]})
    errors = seedline.run_expecting_error("sort", machine, recipe, "--seeds", "s.csv", "--json", "s.json", status=0)
    assert "look like wheat, and the recipe accepts vetch" in errors
    assert "look like wheat" in json.loads((tmp_path / "s.json").read_text())["feed_mismatch"]
    assert all(seed["verdict"] == "reject" for seed in read_csv(tmp_path / "s.csv")[-50:])
    with pytest.warns(UserWarning, match="does not match the recipe"):
        assert api.sort_recording(machine, recipe).feed_mismatch
