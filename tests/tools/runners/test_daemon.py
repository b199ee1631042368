"""`seedline serve` and `seedline run` with their control socket and systemd, and after a crash."""

import os
import signal
import socket
import time
from contextlib import closing
from dataclasses import replace

import pytest
from fake_modbus import wait_until
from service_process import BELT_COIL, FEEDER_COIL, ServiceProcess

from seedline.edge.records.database import open_for_reading, open_for_writing
from seedline.edge.records.persistent_state import read_persistent_state, write_persistent_state


@pytest.fixture
def service(seedline, write_config, belt_recording):
    with closing(ServiceProcess(seedline, write_config, belt_recording)) as service:
        yield service


def test_service_starts_stopped_executes_commands_and_drains_on_sigterm(service, seedline, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0seedline-test-{os.getpid()}")
        systemd.settimeout(60)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@seedline-test-{os.getpid()}")
        service.start_service()
        notifications = [systemd.recv(100) for _ in range(4)]
    assert b"READY=1" in notifications
    assert b"WATCHDOG=1" in notifications[-1]
    assert (service.get_status()["state"], service.outputs.on) == ("Stopped", set())
    assert "Another Seedline process" in seedline.run_expecting_error("run", service.machine, service.recipe, status=1)
    assert "so it cannot hold" in seedline.run_expecting_error("control", service.machine, "hold")
    assert '=A/"1" [b]' in seedline("control", service.machine, "lot", '=A/"1" [b]')
    service.start_sorting()
    assert service.stop_process() == ("", 0)
    assert [edge[:2] for edge in service.outputs.edges if edge[0] >= FEEDER_COIL][:2] == [
        (BELT_COIL, True),
        (FEEDER_COIL, True),
    ]
    assert [edge[:2] for edge in service.outputs.edges if edge[0] >= FEEDER_COIL][-2:] == [
        (FEEDER_COIL, False),
        (BELT_COIL, False),
    ]
    assert service.outputs.on == set()


def test_sigkill_leaves_outputs_off_and_preserves_counts(service, rng):
    service.update_profile(supervisor={"resume_after_crash": True})
    service.start_service()
    service.start_sorting()
    lot = service.get_status()["lot"]
    for _ in range(3):
        wait_until(lambda: FEEDER_COIL in service.outputs.on)
        seed_count = sum(service.get_status()["lot_seeds"].values())
        wait_until(lambda previous_count=seed_count: sum(service.get_status()["lot_seeds"].values()) > previous_count)
        time.sleep(rng.uniform(0, 1))
        service.stop_process(signal.SIGKILL)
        assert service.outputs.on == set()
        service.start_service()
        assert service.get_status()["lot"] == lot
        assert sum(service.get_status()["lot_seeds"].values()) >= seed_count
    service.stop_process()
    with closing(open_for_reading(service.records_directory)) as database:
        assert database.execute("PRAGMA integrity_check").fetchone()[0] == "ok"
        assert database.execute("SELECT count(*) FROM runs WHERE ended IS NULL").fetchone()[0] == 3


@pytest.mark.parametrize("after", ["a crash", "a power failure"])
def test_machine_does_not_resume_by_itself(service, after):
    service.update_profile(supervisor={"resume_after_crash": after == "a power failure"})
    service.start_service()
    service.start_sorting()
    service.stop_process(signal.SIGKILL)
    if after == "a power failure":
        with closing(open_for_writing(service.records_directory)) as database, database:
            state = replace(read_persistent_state(database), running_boot_id="an earlier boot")
            write_persistent_state(database, state)
    service.start_service()
    assert (service.get_status()["state"], service.outputs.on) == ("Stopped", set())


def test_run_exits_on_emergency_stop_and_requires_reset(service, seedline):
    service.process = seedline.start_process("run", service.machine, service.recipe)
    wait_until(lambda: FEEDER_COIL in service.outputs.on)
    service.module.inputs = set()
    assert "emergency stop was pressed" in service.process.communicate(timeout=60)[1]
    assert (service.process.returncode, service.outputs.on) == (1, set())
    service.module.inputs = {0}
    assert "machine.yaml reset" in seedline.run_expecting_error("run", service.machine, service.recipe, status=1)
    assert "is reset" in seedline("control", service.machine, "reset")
    service.process = seedline.start_process("run", service.machine, service.recipe)
    wait_until(lambda: FEEDER_COIL in service.outputs.on)
