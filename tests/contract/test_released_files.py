"""Files that release 0.1.0 wrote still open, and mean the same."""

import csv
import shutil

import numpy as np
import pytest
from contract_probes import FIXTURES, Workspace, fetch_json

# INT8 kernels round differently on different CPUs, which moves a score slightly and can flip a borderline verdict.
SCORE_TOLERANCE = 0.1
MAX_FLIPPED_VERDICT_COUNT = 2
# The motion model predicts differently from the release's straight line: by under 1 mm on this belt of 200 mm/s.
GEOMETRY_TOLERANCES = {"x_mm": 0.1, "arrival_s": 0.005, "speed_mm_s": 2, "area_mm2": 0.015, "touching": 0}


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def parse_column(rows, column):
    return [float(row[column]) for row in rows]


@pytest.mark.parametrize(
    ("profile", "recipe", "expected_directory"),
    [("flight/machine.yaml", "flight/recipe.yaml", "flight"), ("recording.yaml", "belt-recipe.yaml", "sorted")],
    ids=["flight", "recording"],
)
def test_sort_finds_released_seeds_and_covers_released_pulses(workspace, profile, recipe, expected_directory):
    workspace.run_command(f"sort {profile} {recipe} --seeds seeds.csv --pulses pulses.csv")
    actual = read_rows(workspace.directory / "seeds.csv")
    expected = read_rows(FIXTURES / expected_directory / "seeds.csv")
    for column, tolerance in GEOMETRY_TOLERANCES.items():
        assert parse_column(actual, column) == pytest.approx(parse_column(expected, column), abs=tolerance)
    matching = [
        (row, expected_row)
        for row, expected_row in zip(actual, expected, strict=True)
        if all(row[column] == expected_row[column] for column in ("verdict", "reason", "label"))
    ]
    flipped_count = len(expected) - len(matching)
    assert flipped_count <= MAX_FLIPPED_VERDICT_COUNT
    for row, expected_row in matching:
        assert float(row["p_accept"]) == pytest.approx(float(expected_row["p_accept"]), abs=SCORE_TOLERANCE)

    def read_pulses(directory):
        return np.loadtxt(directory / "pulses.csv", delimiter=",", skiprows=1, usecols=(0, 1, 2))

    valves, open_s, close_s = read_pulses(workspace.directory).T[..., None]
    released = read_pulses(FIXTURES / expected_directory)
    center_s = released[:, 1:].mean(axis=1)
    is_same_pulse = (valves == released[:, 0]) & (open_s < center_s) & (center_s < close_s)
    for axis in (0, 1):  # a seed covers at most two valves
        assert np.count_nonzero(~is_same_pulse.any(axis=axis)) <= 2 * flipped_count


def test_run_refuses_to_start_until_released_emergency_stop_is_reset(workspace):
    profile = workspace.directory / "belt.yaml"
    profile.write_text(profile.read_text().replace("seconds: null", "seconds: 0.2"))
    output = workspace.run_command("run belt.yaml belt-recipe.yaml", expected_statuses=(1,))
    assert "emergency stop" in output.lower()
    assert "reset" in output.lower()
    workspace.run_command("lots belt.yaml --json lots.json")
    assert [lot["lot"] for lot in workspace.read_json("lots.json")["lots"]] == ["B1"]

    workspace.run_command("control belt.yaml reset")
    with workspace.serve_machine("belt.yaml", "belt-recipe.yaml") as (console_url, _):
        assert fetch_json(f"{console_url}/api/state")["status"]["state"] != "Aborted"


def test_serve_starts_aborted_with_released_emergency_stop_and_open_lot(workspace):
    with workspace.serve_machine("belt.yaml", "belt-recipe.yaml") as (console_url, _):
        status = fetch_json(f"{console_url}/api/state")["status"]
    assert status["state"] == "Aborted"
    assert "Emergency stop" in [alarm["title"] for alarm in status["alarms"]]
    assert status["lot"] == "B1"


@pytest.mark.parametrize(("station", "lot"), [("belt", "B1"), ("tray", "T1")])
def test_report_gives_released_totals(workspace, station, lot):
    workspace.run_command(f"report {station}.yaml {lot} --json report.json")
    report = workspace.read_json("report.json")
    expected = workspace.read_json("lot-totals.json")[lot]
    assert {key: report[key] for key in expected} == expected


def test_gate_records_yield_stored_speckle_maps(workspace):
    workspace.run_command("germination label germination-results tray.yaml T1 --out labelled --first 1")
    names = {path.relative_to(workspace.directory).as_posix() for path in workspace.directory.glob("labelled/*/*")}
    assert names == {"labelled/viable/T1-1f93603db5-3.npy", "labelled/dead/T1-1f93603db5-5.npy"}


def test_speckle_model_evaluates_released_maps(workspace):
    for name in ("dead", "viable"):
        (workspace.directory / "maps" / name).mkdir(parents=True)
        shutil.copy(FIXTURES / f"speckle-{name}.npy", workspace.directory / "maps" / name)
    workspace.run_command("evaluate viability.model maps --json evaluate.json")
    result = workspace.read_json("evaluate.json")
    assert result["seeds"] == 2
    assert result["accuracy"]["share"] == 1


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.glob("profiles/*.yaml")))
def test_profile_with_every_released_key_loads(workspace, name):
    workspace.run_command(f"lots profiles/{name}")  # validates the profile, and opens no device
