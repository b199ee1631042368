import json

import cv2
import numpy as np
import pytest
from belt_harness import RECIPE, make_belt_profile, read_csv, record_simulated_lot

from seedline.edge.belt import feasibility
from seedline.edge.belt.offline import open_offline_line, run_offline
from seedline.edge.belt.run_statistics import RunStatistics
from seedline.hardware.clock import VirtualClock
from seedline.hardware.errors import RecordingError
from seedline.models.errors import InputError
from seedline.tools.config_files import load_belt_config
from seedline.tools.runners.offline import sort_recording


def assert_all_found(ground_truth, rows):
    reported = np.array([(row["x_mm"], row["arrival_s"]) for row in rows], float)
    errors_mm = np.linalg.norm((ground_truth[:, None, :2] - reported) * (1, 600), axis=2)
    assert len(rows) == len(ground_truth)
    assert np.percentile(errors_mm.min(axis=1), 98) < 1
    accepted = np.array([row["verdict"] == "accept" for row in rows])[errors_mm.argmin(axis=1)]
    assert np.mean(accepted == ground_truth[:, 2]) > 0.95


def test_sort_writes_seeds_pulses_summary_and_video(seedline, write_config, belt_recording, tmp_path):
    seedline(
        "sort",
        *write_config(camera={"loop": True}),
        "--seeds",
        "s.csv",
        "--pulses",
        "p.csv",
        "--json",
        "j",
        "--video",
        "v.avi",
    )
    rows = read_csv(tmp_path / "s.csv")
    pulses = read_csv(tmp_path / "p.csv")
    assert_all_found(belt_recording.ground_truth, rows)
    for row in rows:
        if row["verdict"] == "reject":
            lane_pulses = [pulse for pulse in pulses if int(pulse["valve"]) == float(row["x_mm"]) // 4]
            assert any(float(p["open_s"]) < float(row["arrival_s"]) - 0.001 < float(p["close_s"]) for p in lane_pulses)
    summary = json.loads((tmp_path / "j").read_text())
    assert summary["seeds"] == len(rows)
    assert summary["frames_s"] > 0
    assert cv2.VideoCapture(str(tmp_path / "v.avi")).get(cv2.CAP_PROP_FRAME_COUNT) == summary["frames"]


def test_offline_run_equals_sequential_processing(write_config):
    with open_offline_line(*load_belt_config(*write_config()), VirtualClock(), print) as line:
        expected = [line.sorter.process_frame(frame) for frame in [*iter(line.camera.read, None), None]]
    with open_offline_line(*load_belt_config(*write_config()), VirtualClock(), print) as line:
        assert [result for _, result in run_offline(line, RunStatistics())] == expected


def save_as_directory(frames, path):
    path.mkdir()
    (path / "Thumbs.db").touch()
    for number, frame in enumerate(frames):
        cv2.imwrite(str(path / f"frame{number}.BMP"), frame)


def save_as_video(frames, path):
    video = cv2.VideoWriter(str(path), cv2.CAP_OPENCV_MJPEG, cv2.VideoWriter.fourcc(*"MJPG"), 50, frames.shape[2:0:-1])
    for frame in frames:
        video.write(frame)
    video.release()


def save_as_12_bit_stack(frames, path):
    np.save(path, frames.astype(np.uint16) << 4)


@pytest.mark.parametrize(
    ("save", "name"),
    [(save_as_directory, "frames"), (save_as_video, "recording.avi"), (save_as_12_bit_stack, "recording.npy")],
)
def test_recording_is_sorted_in_every_format(write_config, belt_recording, tmp_path, save, name):
    frames = np.load(belt_recording.path)
    save(frames, tmp_path / name)
    cv2.imwrite(str(tmp_path / "empty.png"), frames[0])
    sort_recording(
        *load_belt_config(*write_config(camera={"path": name}, belt={"empty_image": "empty.png"})), tmp_path / "s.csv"
    )
    assert_all_found(belt_recording.ground_truth, read_csv(tmp_path / "s.csv"))


def test_line_scan_direction_is_detected_from_seams(write_config, tmp_path):
    camera = {"line_scan": True}
    recording = record_simulated_lot(
        tmp_path / "up.npy", camera=camera | {"along_px": 120}, belt={"direction": "up"}, supervisor={"spin_up_s": 0}
    )
    config = load_belt_config(*write_config(camera=camera | {"path": "up.npy"}))
    warnings = []
    sort_recording(*config, tmp_path / "s.csv", warn=warnings.append)
    assert any("belt.direction: up" in warning for warning in warnings)
    assert_all_found(recording.ground_truth, read_csv(tmp_path / "s.csv"))


@pytest.mark.parametrize("command", ["sort", "run"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"camera": {"path": "gone.npy"}}, "gone.npy: there is no such recording"),
        ({"camera": {"path": "recipe.yaml"}}, "recipe.yaml: the file is damaged, or is not a video"),
        ({"recipe": {"model": "machine.yaml"}}, "machine.yaml: it is damaged, or is not a Seedline model"),
        ({"recipe": {"accept": ["rye"]}}, "wheat.model has no class 'rye'. It has: mouldy,"),
        ({"ejector": {"distance_mm": 20}}, "puts the valve bar inside the image"),
    ],
)
def test_invalid_input_exits_with_one_message(seedline, write_config, command, changes, message):
    assert message in seedline.run_expecting_error(command, *write_config(**changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ejector": {"valves": 8}}, "Use 12 valves"),
        ({"belt": {"speed_mm_s": 2000}}, "some seeds are never seen whole"),
        ({"belt": {"direction": "up"}}, "the seeds are not moving up"),
        ({"ejector": {"response_ms": 400}}, "Move the valve bar"),
        ({"camera": {"line_scan": True}}, "Set fps to 14.76"),
        ({"belt": {"empty_image": "small.png"}}, "small.png is 48x42, but"),
        ({"belt": {"empty_image": "white.png"}}, "does not look like the belt"),
    ],
)
def test_infeasible_geometry_is_refused_with_remedy(write_config, tmp_path, changes, message):
    cv2.imwrite(str(tmp_path / "small.png"), np.zeros((42, 48, 3), np.uint8))
    cv2.imwrite(str(tmp_path / "white.png"), np.full((420, 480, 3), 250, np.uint8))
    with pytest.raises(InputError, match=message):
        sort_recording(*load_belt_config(*write_config(**changes)))


def test_suggested_valve_distance_meets_time_budget():
    def check_budget(distance_mm, frame_time_s=0.019):
        profile = make_belt_profile(ejector={"distance_mm": distance_mm})
        with open_offline_line(profile, RECIPE, VirtualClock(), print) as line:
            feasibility.check_time_budget(profile, line.sorter.scene, frame_time_s, lead_time_s=0.01)

    with pytest.raises(InputError, match="this computer and the valves need 48.0 ms") as error:
        check_budget(43)
    check_budget(43 + int(str(error.value).split("Move the valve bar ")[1].split()[0]))
    with pytest.raises(InputError, match="a frame comes every 20 ms, but this computer needs 25 ms"):
        check_budget(500, frame_time_s=0.025)


@pytest.mark.parametrize(
    ("save", "name"), [(save_as_video, "recording.avi"), (lambda f, path: np.save(path, f), "recording.npy")]
)
def test_truncated_recording_is_refused_without_partial_output(write_config, belt_recording, tmp_path, save, name):
    save(np.load(belt_recording.path), tmp_path / name)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(data[: len(data) // 2])
    with pytest.raises(RecordingError, match=name):
        sort_recording(*load_belt_config(*write_config(camera={"path": name})), tmp_path / "s.csv")
    assert not list(tmp_path.glob("*s.csv"))


def test_output_path_equal_to_input_is_refused(write_config):
    machine, recipe = write_config()
    with pytest.raises(InputError, match="already uses that file"):
        load_belt_config(machine, recipe, recipe)
