"""The console's request handler and live view, in virtual time."""

from contextlib import closing

import numpy as np
import pytest
from belt_harness import RECIPE, make_belt_profile, open_belt_harness, read_csv

from seedline.edge.records.database import open_for_reading
from seedline.edge.records.persistent_state import load_persistent_state
from seedline.edge.supervision.state_machine import AT_REST_STATES, PackMlState
from seedline.tools.config_files import load_belt_config
from seedline.tools.console.backend.live_view import SUBSCRIPTION_DURATION_S
from seedline.tools.console.backend.request_handler import ConsoleRequestHandler
from seedline.tools.console.messages import BeltSnapshot, RecipeOptions, SensitivityPreset
from seedline.tools.console.recipes import compute_expected_purity
from seedline.tools.runners.offline import sort_recording


class FakeGateway:
    """Stores every published message by topic."""

    def __init__(self):
        self.messages = {RecipeOptions.TOPIC: [], BeltSnapshot.TOPIC: []}

    def publish_message(self, topic, content):
        self.messages[topic].append(content)


def attach_console_handler(harness):
    harness.handler = ConsoleRequestHandler(harness.machine, gateway := FakeGateway(), print, serviceable=True)
    return gateway.messages


def run_with_live_view(harness, seconds):
    harness.run_for(seconds, until=harness.handler.live_view.publish_if_due)


@pytest.mark.parametrize("direction", ["down", "left"])
def test_snapshots_are_published_only_while_subscribed_and_box_every_seed(direction):
    with open_belt_harness(make_belt_profile(belt={"direction": direction}, simulation={"seconds": 20})) as harness:
        snapshots = attach_console_handler(harness)[BeltSnapshot.TOPIC]
        harness.send_request("start")
        run_with_live_view(harness, 1)
        assert snapshots == []
        harness.send_request("watch")
        run_with_live_view(harness, SUBSCRIPTION_DURATION_S + 0.1)
        snapshot_count = len(snapshots)
        run_with_live_view(harness, 1)
    assert 7 <= snapshot_count == len(snapshots) <= 12
    assert {marker.reject_label is None for snapshot in snapshots for marker in snapshot.marks} == {True, False}
    for snapshot in snapshots:
        seed_mask = snapshot.pixels[..., 2] > 60  # the belt has little red
        assert seed_mask.mean() < 0.3
        for left, top, right, bottom in (
            np.maximum(marker.compute_box_px(snapshot.geometry), 0) for marker in snapshot.marks
        ):
            seed_mask[top:bottom, left:right] = False
        assert seed_mask.sum() < 20


def test_large_frame_is_downscaled_before_publishing():
    with open_belt_harness(make_belt_profile(camera={"across_px": 1440}, ejector={"valves": 36})) as harness:
        snapshots = attach_console_handler(harness)[BeltSnapshot.TOPIC]
        harness.send_request("watch")
        run_with_live_view(harness, 1)
    assert snapshots[0].pixels.shape == (187, 640, 3)


@pytest.mark.parametrize("mono", [False, True])
def test_sensitivity_applies_while_sorting_and_flight_recording_replays(tmp_path, mono):
    profile = make_belt_profile(camera={"mono": mono}, records={"folder": tmp_path}, simulation={"seconds": 9})
    with open_belt_harness(profile) as harness:
        published_options = attach_console_handler(harness)[RecipeOptions.TOPIC]
        machine = harness.machine
        presets = {preset.good_loss: preset for preset in published_options[0].presets}
        assert presets[RECIPE.good_loss].expected_loss == machine.sorter.loaded_recipe.thresholds.expected_loss
        harness.send_request("start")
        harness.run_for(1)
        assert not harness.send_request("sensitivity", "0.9").done
        assert not harness.send_request("sensitivity", "nan").done
        previous_thresholds = machine.sorter.loaded_recipe.thresholds
        assert harness.send_request("sensitivity", 0.001, requester="Ana").done
        assert machine.sorter.loaded_recipe.thresholds is not previous_thresholds
        frame_count = machine.camera_monitor.frame_count
        harness.run_for(0.5)
        assert (harness.state, machine.camera_monitor.dropped_frame_count, published_options[-1].good_loss) == (
            PackMlState.EXECUTE,
            0,
            0.001,
        )
        harness.send_request("record")
        frame_count = machine.camera_monitor.frame_count - frame_count
        harness.send_request("stop")
        harness.run_for(3, until=lambda: harness.state in AT_REST_STATES)

    with closing(open_for_reading(tmp_path)) as database:
        runs = [tuple(run) for run in database.execute("SELECT good_loss, ended > 0 FROM runs ORDER BY started")]
        assert database.execute("SELECT 1 FROM events WHERE text = 'Ana: sensitivity 0.001'").fetchone()
    assert runs == [(presets[good_loss].expected_loss, True) for good_loss in (RECIPE.good_loss, 0.001)]
    assert load_persistent_state(tmp_path).apply_good_loss_override(RECIPE).good_loss == 0.001

    (flight,) = (tmp_path / "flights").iterdir()
    config = load_belt_config(flight / "machine.yaml", flight / "recipe.yaml")
    assert (config[1].good_loss, len(np.load(flight / "frames.npy"))) == (0.001, frame_count)
    sort_recording(*config, tmp_path / "seeds.csv", tmp_path / "pulses.csv")
    for name in ("seeds.csv", "pulses.csv"):
        assert read_csv(tmp_path / name) == read_csv(flight / name) != []


def test_sensitivity_persists_per_recipe_until_file_is_edited(tmp_path):
    first = tmp_path / "first.yaml"
    second = tmp_path / "second.yaml"
    first.write_text(f"model: {RECIPE.model}\naccept: wheat\ngood_loss: 0.012\n")
    second.write_text(f"model: {RECIPE.model}\naccept: wheat\n")
    with open_belt_harness(make_belt_profile()) as harness:
        published_options = attach_console_handler(harness)[RecipeOptions.TOPIC]
        for request in (("recipe", first), ("sensitivity", 0.05), ("recipe", second), ("recipe", first)):
            assert harness.send_request(*request).done
        assert 0.012 in [preset.good_loss for preset in published_options[-1].presets]
        first.write_text(first.read_text().replace("0.012", "0.03"))
        harness.send_request("recipe", first)
    assert [options.good_loss for options in published_options[1:]] == [0.012, 0.05, 0.02, 0.05, 0.03]


def test_expected_purity_uses_feed_purity_and_both_error_rates():
    assert compute_expected_purity(SensitivityPreset(0.1, 0.1, 0.9), 0.8) == pytest.approx(72 / 74)
    assert compute_expected_purity(SensitivityPreset(0.1, 0.1, None), 0.8) is None


@pytest.mark.parametrize("task", ["valve-test", "calibrate", "check"])
def test_service_task_requires_stopped_machine_and_no_latched_emergency_stop(task):
    with open_belt_harness(make_belt_profile()) as harness:
        attach_console_handler(harness)
        harness.send_request("start")
        assert "Stop the machine" in harness.send_request(task).text
        harness.faults.emergency_stop = True
        harness.run_for(0.2)
        harness.faults.emergency_stop = False
        harness.run_for(0.2)
        assert "emergency stop is latched" in harness.send_request(task).text
        assert harness.handler.pending_task is None
        assert harness.send_request("reset").done
        assert harness.send_request(task).done
        assert not harness.send_request("start", requester="PLC").done
