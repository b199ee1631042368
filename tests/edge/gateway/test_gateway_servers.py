"""The Modbus server and the metrics of a running service."""

import collections
import json
import os
import shutil
import socket
import subprocess
import urllib.request
from contextlib import closing

import pytest
from fake_modbus import wait_until
from prometheus_client.parser import text_string_to_metric_families
from service_process import ServiceProcess

from seedline.edge.gateway.control_socket import send_control_request
from seedline.edge.gateway.messages import MachineStatus
from seedline.edge.gateway.modbus_server import encode_registers
from seedline.edge.supervision.alarms import Alarm
from seedline.edge.supervision.state_machine import PackMlState

needs_mbpoll = pytest.mark.skipif(not shutil.which("mbpoll") and not os.environ.get("CI"), reason="needs mbpoll")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def service(seedline, write_config, belt_recording):
    with closing(ServiceProcess(seedline, write_config, belt_recording)) as service:
        yield service


def run_mbpoll(port, address, *values, count=1, kind="4"):
    """Read or write registers with mbpoll. Return the values read, or None if the server returned an exception."""
    options = ["-1", "-0", "-o", "10", "-p", port, "-r", address, "-t", kind, "-B", *([] if values else ["-c", count])]
    process = subprocess.run(
        ["mbpoll", *map(str, [*options, "127.0.0.1", *values])], capture_output=True, text=True, check=False
    )
    return (
        None
        if process.returncode
        else [int(line.split()[1]) for line in process.stdout.splitlines() if line[:1] == "["]
    )


@needs_mbpoll
def test_plc_is_read_only_by_default(service):
    service.update_profile(plc={"port": (port := find_free_port())})
    service.start_service()
    assert run_mbpoll(port, 0) == run_mbpoll(port, 0, kind="3") == [2]
    assert run_mbpoll(port, 100, 1) is None
    assert run_mbpoll(port, 0) == [2]


@needs_mbpoll
def test_plc_runs_lot_and_changes_recipe(service):
    (service.recipe.parent / "oats.yaml").write_text(service.recipe.read_text().replace("- wheat", "- wild-oat"))
    service.update_profile(
        plc={"port": (port := find_free_port()), "writable": True}, recipes=["recipe.yaml", "oats.yaml"]
    )
    service.start_service()
    assert run_mbpoll(port, 100, 2) is None  # PackML starts only from Idle
    assert run_mbpoll(port, 0, 6) is None
    assert run_mbpoll(port, 100, 1) == run_mbpoll(port, 100, 2) == []
    wait_until(lambda: run_mbpoll(port, 8, kind="4:int")[0] > 0)
    assert run_mbpoll(port, 101, 2) is None
    run_mbpoll(port, 100, 10)
    wait_until(lambda: run_mbpoll(port, 0) == [17])
    seen, *disposition_counts = run_mbpoll(port, 6, count=4, kind="4:int")
    assert seen == sum(disposition_counts) > 0
    assert run_mbpoll(port, 101, 2) == run_mbpoll(port, 100, 1) == []
    wait_until(lambda: run_mbpoll(port, 4, kind="4:int")[0] >> 25 & 1)
    assert (run_mbpoll(port, 2), run_mbpoll(port, 100, 2)) == ([2], None)
    assert run_mbpoll(port, 102, 1) == run_mbpoll(port, 100, 2) == []
    service.stop_process()
    service.start_service()
    assert run_mbpoll(port, 2) == [2]


def test_alarm_codes_above_31_use_reserved_registers():
    FakeAlarm = collections.namedtuple("Alarm", "code")
    alarms = dict.fromkeys(map(FakeAlarm, (31, 32, 127)), "")
    seeds = {"accepted": 2**32 + 5, "ejected": 0, "missed": 0}
    registers = encode_registers(
        MachineStatus("belt", PackMlState.HELD, alarms, "A", "r.yaml", 0, "", seeds, 0.0, seeds, None)
    )
    assert registers[3:10] == [31, 0x8000, 0, 0, 5, 0, 5]
    assert registers[19:] == [100, 0, 1, 0, 0, 0x8000, 0]
    assert max(alarm.code for alarm in Alarm) <= 127


def test_metrics_parse_and_escape_lot_name(service):
    service.update_profile(metrics={"port": (port := find_free_port())})
    service.start_service()
    send_control_request(service.records_directory, "lot", lot := 'a"b\\c} 1')
    service.start_sorting()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://127.0.0.1:{port}/metrics"
    ) as response:
        samples = [
            sample for family in text_string_to_metric_families(response.read().decode()) for sample in family.samples
        ]
    values = {(sample.name, json.dumps(sample.labels)): sample.value for sample in samples}
    assert values["seedline_seeds_total", '{"fate": "accepted"}'] > 0
    assert [sample.labels["lot"] for sample in samples if sample.name == "seedline_job_info"] == [lot]


def test_port_in_use_is_reported(service, seedline):
    service.update_profile(plc={"port": service.server.port})
    assert "cannot listen on 127.0.0.1" in seedline.run_expecting_error(
        "run", service.machine, service.recipe, status=1
    )
