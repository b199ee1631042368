"""`seedline serve` with its console, in real time: machines that cannot be opened, service tasks and restarts."""

import os
import signal
import socket
import time

import pytest
import yaml
from console_client import (
    EMERGENCY_STOP_OK_INPUT,
    WHEAT_RECIPE,
    open_wired_machine,
    poll_until_truthy,
    serve_console,
    write_profile_and_recipe,
)
from pymodbus.client import ModbusTcpClient
from pymodbus.constants import ExcCodes

from seedline.edge.gateway.control_socket import send_control_request
from seedline.edge.gateway.modbus_server import COMMAND_REGISTER
from seedline.edge.supervision.state_machine import PackMlCommand, PackMlState


def test_console_serves_invalid_profile_and_machine_opens_once_corrected(seedline, tmp_path, monkeypatch):
    config_paths = write_profile_and_recipe(tmp_path, belt={"mm_per_px": None})
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address := f"\0seedline-console-test-{os.getpid()}")
        systemd.settimeout(120)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@{address[1:]}")
        with serve_console(seedline, *config_paths) as console:
            assert "belt.mm_per_px: this key is required" in console.wait_until_unavailable("down")["reason"]
            assert poll_until_truthy(
                lambda: (notification := systemd.recv(999)).startswith(b"READY=1\nWATCHDOG=1") and notification
            )
            assert "cannot be opened" in console.send_command("start")["text"]
            seedline("control", config_paths[0], "reset")  # succeeds, although there is no machine status to print
            write_profile_and_recipe(
                tmp_path, camera={"driver": "file", "path": "absent.npy", "across_px": None, "along_px": None}
            )
            poll_until_truthy(lambda: "mm_per_px" not in console.wait_until_unavailable("down")["reason"])
            write_profile_and_recipe(tmp_path)
            assert console.wait_for_status()["state"] == "Stopped"
            assert "Another Seedline process" in seedline.run_expecting_error("serve", *config_paths, status=1)
            assert send_control_request(tmp_path / "machine-records", "status", None)["done"]


def test_unreachable_link_is_reported(seedline, write_config):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        machine, recipe = write_config(ejector={"port": closed_socket.getsockname()[1]})
        machine.write_text(machine.read_text() + "console: {port: 0}\n")
        with serve_console(seedline, machine, recipe) as console:
            assert "cannot be reached" in console.wait_until_unavailable("down")["reason"]
        machine.write_text(machine.read_text().replace("port: 0", "enabled: false"))
        assert "cannot be reached" in seedline.run_expecting_error("serve", machine, recipe, status=1)


@pytest.mark.parametrize(("text", "message"), [("camera: [", "Check the YAML"), ("console: {prot: 1}", "mean port?")])
def test_unreadable_console_section_is_an_input_error(seedline, tmp_path, text, message):
    machine, recipe = write_profile_and_recipe(tmp_path)
    machine.write_text(text)
    assert message in seedline.run_expecting_error("serve", machine, recipe)


def test_only_listed_recipes_load_and_selection_survives_restart(seedline, tmp_path):
    config_paths = write_profile_and_recipe(tmp_path, recipes=["wheat.yaml", "feed.yaml", "absent.yaml"])
    for name in ("feed.yaml", "unlisted.yaml"):
        (tmp_path / name).write_text(yaml.safe_dump(WHEAT_RECIPE | {"accept": ["wheat", "shrivelled"]}))
    with serve_console(seedline, *config_paths) as console:
        console.wait_for_status()
        choices = [(choice["key"], bool(choice["problem"])) for choice in console.get_json("recipes")]
        assert choices == [("wheat.yaml", False), ("feed.yaml", False), ("absent.yaml", True)]
        for name in ("unlisted.yaml", str(tmp_path / "feed.yaml"), "./feed.yaml", "absent.yaml"):
            assert not console.send_command("recipe", name)["done"]
        console.execute_command("recipe", "feed.yaml")
        console.execute_command("sensitivity", "0.05")
    assert console.read_changes()[-1] == "console at 127.0.0.1: sensitivity 0.05"
    with serve_console(seedline, *config_paths) as console:
        assert (console.wait_for_status()["recipe"], console.wait_for_status()["good_loss"]) == ("feed.yaml", 0.05)


def test_unresponsive_loop_is_reported_and_start_is_not_forwarded(seedline, tmp_path):
    with serve_console(seedline, *write_profile_and_recipe(tmp_path)) as console:
        console.wait_for_status()
        console.process.send_signal(signal.SIGSTOP)
        try:
            console.wait_until_unavailable("silent")
            assert "not sent" in console.send_command("start")["text"]
        finally:
            console.process.send_signal(signal.SIGCONT)
        assert console.wait_for_status()["state"] == "Stopped"


def test_valve_test_fires_one_valve_and_blocks_start(seedline, write_config):
    with (
        open_wired_machine(write_config) as (machine, recipe, _, outputs),
        serve_console(seedline, machine, recipe) as console,
    ):
        console.wait_for_status()
        console.execute_command("valve-test")
        number = console.wait_for_task_field("question")["number"]
        assert "technician has the machine" in console.send_command("start")["text"]
        for invalid_answer in (f"{number} 13", f"{number} 1.5", f"{number} nan", f"{number + 99} 5", ""):
            assert not console.send_command("answer", invalid_answer)["done"]
        assert outputs.edges == []
        console.execute_command("answer", f"{number} 5")
        assert not console.send_command("answer", f"{number} 5")["done"]
        poll_until_truthy(lambda: console.wait_for_task_field("question")["number"] != number)
        console.execute_command("cancel")
        assert console.wait_for_task_field("ending")["kind"] == "cancelled"
        assert console.wait_for_status()["state"] == "Stopped"
        assert ({edge[0] for edge in outputs.edges}, outputs.on) == ({5}, set())
        assert all(change.startswith("console at 127.0.0.1") for change in console.read_changes())


def test_emergency_stop_during_pending_question_is_latched(seedline, write_config):
    with (
        open_wired_machine(write_config) as (machine, recipe, module, outputs),
        serve_console(seedline, machine, recipe) as console,
    ):
        console.wait_for_status()
        console.execute_command("valve-test")
        number = console.wait_for_task_field("question")["number"]
        for inputs in (set(), {EMERGENCY_STOP_OK_INPUT}):
            module.inputs = inputs
            time.sleep(1)
        console.execute_command("answer", f"{number} 5")
        assert "emergency stop" in console.wait_for_task_field("ending")["text"]
        assert (console.wait_for_status()["state"], outputs.edges) == ("Aborted", [])


def test_plc_gets_busy_during_service_and_status_afterwards(seedline, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    config_paths = write_profile_and_recipe(tmp_path, plc={"port": port, "writable": True})
    with serve_console(seedline, *config_paths) as console, ModbusTcpClient("127.0.0.1", port=port, timeout=60) as plc:
        console.wait_for_status()
        console.execute_command("valve-test")
        console.wait_for_task_field("question")
        console.wait_until_unavailable("service")
        assert plc.write_register(COMMAND_REGISTER, PackMlCommand.RESET).exception_code == ExcCodes.DEVICE_BUSY
        assert send_control_request(tmp_path / "machine-records", "stop", None)["done"]
        console.wait_for_status()
        assert plc.read_holding_registers(0).registers == [PackMlState.STOPPED]


def test_latched_emergency_stop_blocks_service_while_machine_cannot_open(seedline, write_config):
    with open_wired_machine(write_config) as (machine, recipe, module, outputs):
        module.inputs = set()
        with serve_console(seedline, machine, recipe) as console:
            console.wait_for_status(lambda status: status["state"] == "Aborted")
        module.inputs = {EMERGENCY_STOP_OK_INPUT}
        machine.write_text(machine.read_text().replace("mm_per_px", "mm_per_pixel"))
        with serve_console(seedline, machine, recipe) as console:
            assert console.wait_until_unavailable("down")["latched"]
            assert "emergency stop is latched" in console.send_command("valve-test")["text"]
            console.execute_command("reset")
            assert not console.wait_until_unavailable("down")["latched"]
        assert (console.read_changes()[-1], outputs.edges) == ("console at 127.0.0.1: reset", [])


@pytest.mark.parametrize("cause", ["the page is closed", "the service is shut down"])
def test_abandoned_calibration_leaves_profile_unchanged(seedline, tmp_path, cause):
    machine, recipe = write_profile_and_recipe(
        tmp_path, console={"abandoned_s": 3 if cause == "the page is closed" else 600}
    )
    original_bytes = machine.read_bytes()
    with serve_console(seedline, machine, recipe) as console:
        console.wait_for_status()
        console.execute_command("calibrate")
        if cause == "the page is closed":
            poll_until_truthy(lambda: any("page was closed" in change for change in console.read_changes()))
            assert console.wait_for_status()["state"] == "Stopped"
        else:
            console.wait_for_task_field("question")
    assert "Nothing was changed" in next(change for change in console.read_changes() if "calibrate ended" in change)
    assert machine.read_bytes() == original_bytes


def test_machine_does_not_resume_after_crash_followed_by_service_task(seedline, tmp_path):
    config_paths = write_profile_and_recipe(tmp_path, supervisor={"resume_after_crash": True})
    with serve_console(seedline, *config_paths) as console:
        console.wait_for_status()
        console.execute_command("start")
        poll_until_truthy(
            lambda: console.query_records("SELECT 1 FROM memo WHERE json_extract(json, '$.running_in_boot') NOT NULL")
        )
        console.process.kill()
        console.process.communicate()
    model = tmp_path / "wheat.model"
    config_paths[1].write_text(yaml.safe_dump(WHEAT_RECIPE | {"model": model.name}))
    with serve_console(seedline, *config_paths) as console:
        console.wait_until_unavailable("down")
        console.execute_command("valve-test")
        console.wait_for_task_field("question")
        model.symlink_to(WHEAT_RECIPE["model"])
        console.execute_command("cancel")
        assert console.wait_for_status()["state"] == "Stopped"


def test_run_serves_console_only_on_request_and_without_service_tasks(seedline, tmp_path):
    with serve_console(
        seedline, *write_profile_and_recipe(tmp_path), "--console", "--lot", "A", command="run"
    ) as console:
        status = console.wait_for_status(lambda status: status["lot_seeds"]["accepted"])
        assert (status["lot"], status["serviceable"]) == ("A", False)
        console.execute_command("stop")
        assert console.process.wait(120) == 0
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        config_paths = write_profile_and_recipe(
            tmp_path, console={"port": occupied_socket.getsockname()[1]}, simulation={"seconds": 0.5}
        )
        assert "console" not in seedline("run", *config_paths).replace(str(tmp_path), "")


def test_demo_opens_console_in_browser(seedline, tmp_path, monkeypatch):
    (browser := tmp_path / "browser").write_text('#!/bin/sh\necho "$1" > opened\n')
    browser.chmod(0o755)
    monkeypatch.setenv("BROWSER", str(browser))
    with serve_console(seedline, None, "--console", command="demo") as console:
        assert console.wait_for_status(lambda status: status["lot"] == "demo")
        assert [choice["key"] for choice in console.get_json("recipes")] == ["feed-wheat.yaml", "seed-wheat.yaml"]
        poll_until_truthy(
            lambda: (tmp_path / "opened").exists() and (tmp_path / "opened").read_text().strip() == console.url
        )
