"""Saving, replaying and pruning of flight recordings."""

import pytest
from belt_harness import make_belt_profile, open_belt_harness, read_csv

from seedline.edge.belt.flight_recorder import read_flight
from seedline.edge.supervision.state_machine import AT_REST_STATES
from seedline.models.errors import InferenceError
from seedline.tools.config_files import load_belt_config
from seedline.tools.runners.offline import sort_recording


@pytest.mark.parametrize("camera", [{}, {"line_scan": True, "along_px": 120}], ids=["area", "line-scan"])
def test_flight_recording_replays_to_same_verdicts_and_pulses(tmp_path, camera):
    records = {"folder": tmp_path, "flight_recorder_mb": 12}
    profile = make_belt_profile(
        camera=camera, records=records, simulation={"seconds": 9, "touching": 0.2, "off_share": 0.4}
    )
    with open_belt_harness(profile) as harness:
        harness.send_request("start")
        harness.run_for(1.3)
        harness.faults.light_level = 0.95
        runtime = harness.machine.sorter.loaded_recipe.runtime
        harness.run_for(0.2)

        def raise_inference_error(_):
            raise InferenceError("No.")

        runtime.compute_logits = raise_inference_error
        harness.run_for(1, until=lambda: harness.machine.alarms)
        harness.send_request("stop")
        harness.run_for(3, until=lambda: harness.state in AT_REST_STATES)
    (flight,) = (tmp_path / "flights").iterdir()
    assert flight.name.endswith("inference-failed")
    assert 4 * 2**20 < (flight / "frames.npy").stat().st_size <= 12 * 2**20
    sort_recording(
        *load_belt_config(flight / "machine.yaml", flight / "recipe.yaml"), tmp_path / "s.csv", tmp_path / "p.csv"
    )
    seeds = read_csv(flight / "seeds.csv")
    assert {"good", "off-type", "unjudged"} <= {seed["reason"] for seed in seeds}
    assert read_csv(tmp_path / "s.csv") == seeds
    assert read_csv(tmp_path / "p.csv") == read_csv(flight / "pulses.csv") != []


def test_consecutive_flight_recordings_do_not_overlap(tmp_path):
    with open_belt_harness(make_belt_profile(records={"folder": tmp_path}, simulation={"seconds": 9})) as harness:
        harness.send_request("start")
        for _ in range(2):
            harness.run_for(0.6)
            assert harness.send_request("record").done
            harness.machine.flight_recorder.close()
            assert not harness.send_request("record").done
    first, second = (read_flight(path).exposures for path in sorted(tmp_path.glob("flights/*/flight.json")))
    assert first[-1].number + 1 == second[0].number


def test_oldest_flight_recordings_are_deleted_at_size_limit(tmp_path):
    records = {"folder": tmp_path, "flight_recorder_mb": 4, "max_mb": 26}
    with open_belt_harness(make_belt_profile(records=records, simulation={"seconds": 9})) as harness:
        harness.send_request("start")
        for _ in range(5):
            harness.run_for(0.5)
            last_reply = harness.send_request("record").text
            harness.machine.flight_recorder.close()
    flights = list((tmp_path / "flights").iterdir())
    assert sum(file.stat().st_size for flight in flights for file in flight.iterdir()) <= 13 * 2**20
    assert any(flight.name in last_reply for flight in flights)
