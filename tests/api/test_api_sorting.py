"""The public functions that sort and read records, called as docs/api.md describes them."""

import json

import pytest
import yaml
from belt_harness import RECIPE

import seedline as api
from seedline.tools.config_files import get_tray_demo_paths

SIMULATED_LINE = {
    "camera": {"driver": "simulated", "fps": 20, "across_px": 240, "along_px": 420},
    "belt": {"mm_per_px": 0.2, "speed_mm_s": 400},
    "ejector": {"driver": "simulated", "valves": 12, "pitch_mm": 4, "distance_mm": 400},
    "supervisor": {"spin_up_s": 0.1, "drain_s": 0.1},
    "simulation": {"seconds": None, "seeds_per_s": 30},
}


def test_sort_recording_writes_the_files_of_the_command(seedline, write_config, tmp_path):
    machine, recipe = write_config()
    seedline("sort", machine, recipe, "--seeds", "s.csv", "--pulses", "p.csv", "--json", "sort.json")
    result = api.sort_recording(
        str(machine), api.load_recipe(recipe), seeds_path=str(tmp_path / "s2.csv"), pulses_path=tmp_path / "p2.csv"
    )
    assert (tmp_path / "s2.csv").read_bytes() == (tmp_path / "s.csv").read_bytes()
    assert (tmp_path / "p2.csv").read_bytes() == (tmp_path / "p.csv").read_bytes()
    expected = json.loads((tmp_path / "sort.json").read_text())
    assert result.to_json().keys() == expected.keys()
    assert result.seed_count == expected["seeds"] > 100


def test_sort_recording_refuses_to_overwrite_its_recipe(write_config):
    machine, recipe = write_config()
    content = recipe.read_bytes()
    with pytest.raises(api.InputError, match="recipe.yaml"):
        api.sort_recording(api.load_profile(machine), recipe, seeds_path=recipe)
    assert recipe.read_bytes() == content


def test_sort_recording_refuses_a_tray_profile():
    with pytest.raises(api.InputError, match="needs a belt"):
        api.sort_recording(*get_tray_demo_paths("speckle"))


def test_run_lot_stops_on_request_and_records_the_lot(tmp_path):
    machine = tmp_path / "machine.yaml"
    machine.write_text(yaml.safe_dump(SIMULATED_LINE))
    result = api.run_lot(machine, RECIPE, "A17", should_stop=lambda: any(lot.seen for lot in api.list_lots(machine)))
    assert result.lot == "A17"
    assert result.fault is None
    assert [lot.lot for lot in api.list_lots(machine)] == ["A17"]
    assert api.read_lot_report(machine).to_json()["seen"] == result.run.sorting.seed_count > 0


def test_unreachable_ejector_raises_device_error(write_config, closed_port):
    with pytest.raises(api.DeviceError, match=str(closed_port)):
        api.run_lot(*write_config())
