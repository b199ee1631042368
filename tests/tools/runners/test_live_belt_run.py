"""Runs in real time, over loopback sockets. These tests check behavior, never speed."""

import json
import signal

import pytest
from tcp_coil_server import TcpCoilServer


@pytest.fixture
def coil_server():
    coil_server = TcpCoilServer(12)
    yield coil_server
    coil_server.close()


def test_run_plays_recording_to_end_and_fires_last_pulses(
    seedline, write_config, coil_server, belt_recording, tmp_path
):
    seedline(
        "run", *write_config(ejector={"port": coil_server.port, "pulse_ms": 20}), "--lot", "A 1", "--json", "run.json"
    )
    summary = json.loads((tmp_path / "run.json").read_text())
    assert summary["lot"] == "A 1"
    assert summary["pulses_fired"] + summary["pulses_late"] >= summary["rejected"] > 0
    assert coil_server.has_fired()
    assert coil_server.active_coils == set()
    assert (
        coil_server.writes[-1][0]
        > summary["first_frame_monotonic_s"]
        + belt_recording.ground_truth[belt_recording.ground_truth[:, 2] == 0, 1].min()
    )


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_all_valves_are_off_after_signal(seedline, write_config, coil_server, signal_number, status):
    long_pulses = {"port": coil_server.port, "pulse_ms": 300, "max_duty": 1}
    process = seedline.start_process("run", *write_config(camera={"loop": True}, ejector=long_pulses))
    coil_server.wait_until(coil_server.has_fired)
    process.send_signal(signal_number)
    _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors, coil_server.active_coils) == (status, "", set())


def test_unreachable_server_exits_with_one_message(seedline, write_config):
    coil_server = TcpCoilServer(1)
    coil_server.close()
    message = seedline.run_expecting_error("run", *write_config(ejector={"port": coil_server.port}), status=1)
    assert f"127.0.0.1:{coil_server.port} cannot be reached" in message


def test_link_failure_stops_run_and_writes_summary(seedline, write_config, coil_server, tmp_path):
    coil_server.filter_reply = lambda reply: None if coil_server.has_fired() else reply
    paths = write_config(camera={"loop": True}, ejector={"port": coil_server.port, "pulse_ms": 20})
    assert "does not answer" in seedline.run_expecting_error("run", *paths, "--json", "run.json", status=1)
    assert json.loads((tmp_path / "run.json").read_text())["seeds"] > 0
    assert coil_server.active_coils == set()


def test_demo_raises_purity_over_modbus(seedline, tmp_path):
    assert "counted in the simulated bins" in seedline(
        "demo", "--seconds", 2, "--json", "demo.json", "--video", "v.mp4"
    )
    summary = json.loads((tmp_path / "demo.json").read_text())
    assert summary["purity_out"] > summary["purity_in"]
    assert (tmp_path / "v.mp4").stat().st_size > 10_000
