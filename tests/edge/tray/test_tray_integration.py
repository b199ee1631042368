"""A tray station opened from its files: the demo's sensors and models, invalid configurations, and a real link."""

import contextlib
import json
from dataclasses import replace

import numpy as np
import pytest
import yaml
from fake_modbus import DeviceServer, make_tcp_handler, wait_until

from seedline.edge.belt.sorter_builder import LiveLink, build_sorter, read_belt_model
from seedline.edge.devices.link_factory import make_outputs_safe
from seedline.edge.gateway.messages import MachineRequest
from seedline.edge.gateway.modbus_server import encode_registers
from seedline.edge.gateway.prometheus import build_metrics
from seedline.edge.records.reader import read_gate_records
from seedline.edge.service import open_machine, run_loop
from seedline.edge.settings.profile import load_profile
from seedline.edge.supervision.alarms import Alarm
from seedline.edge.supervision.state_machine import AT_REST_STATES, PackMlState
from seedline.edge.tray.factory import check_tray_recipe
from seedline.edge.tray.maintenance import open_tray_maintenance
from seedline.hardware.clock import MonotonicClock, VirtualClock
from seedline.hardware.ejectors.ejector import LinkTiming
from seedline.hardware.errors import DeviceError
from seedline.hardware.sim.tray.world import STEP_COIL, WIRING, SimulatedHopper, TrayWorld
from seedline.models.errors import InputError
from seedline.models.model_file import ModelCard, read_model, write_model
from seedline.tools.config_files import DEMO_RECIPE, get_tray_demo_paths, load_belt_config, load_machine_config
from seedline.tools.console.backend.request_handler import ConsoleRequestHandler
from seedline.tools.console.messages import RecipeOptions, TraySnapshot
from seedline.tools.console.web.image_encoding import serialize_snapshot
from seedline.tools.doctor import device_checks, link_checks
from seedline.tools.doctor.context import CheckContext, HostSystem
from seedline.tools.runners.run_summary import summarize_tray_run

DEMO_DIRECTORY = DEMO_RECIPE.parent
VIABILITY = {"model": str(DEMO_DIRECTORY / "viability.model"), "accept": "viable"}
HEAT = {"model": str(DEMO_DIRECTORY / "heat.model"), "accept": "sound"}
WHEAT = {"model": str(DEMO_DIRECTORY / "wheat.model"), "accept": "wheat"}
MODBUS_CARRIER = {"driver": "modbus", "gate_at": 14, "step": STEP_COIL, "step_count": 0, "timeout_ms": 1000}
MODBUS_CARRIER |= WIRING.coils | {name: signal.address for name, signal in WIRING.switches.items()}
FILE_CAMERA = {"driver": "file", "path": "frames.npy", "fps": 30, "loop": True}


def write_tray_config(directory, recipe=VIABILITY, **overrides):
    """Write the demo's profile with `overrides` by section, and `recipe`. None removes a section."""
    machine = yaml.safe_load(get_tray_demo_paths("both")[0].read_text())
    for name, keys in overrides.items():
        machine[name] = keys and (keys if "driver" in keys else machine.get(name, {}) | keys)
    paths = directory / "tray.yaml", directory / "recipe.yaml"
    for path, document in zip(paths, (machine, recipe), strict=True):
        path.write_text(yaml.safe_dump(document))
    return paths


def build_real_station_overrides(**carrier):
    return {"carrier": MODBUS_CARRIER | carrier, "speckle": {"camera": FILE_CAMERA}, "ultrasound": None}


def copy_model_with_simulated_flag(source, directory, *, simulated):
    model = read_model(source, ModelCard)
    path = directory / "marked.model"
    with path.open("wb") as file:
        write_model(replace(model, card=model.card.model_copy(update={"simulated": simulated})), file)
    return path


class FakeGateway(dict):
    publish_message = dict.__setitem__


def test_demo_sensors_sort_lot_with_console_attached(tmp_path):
    recipe = VIABILITY | {"also": HEAT, "good_loss": 0.1}
    profile, recipe = load_machine_config(
        *write_tray_config(tmp_path, recipe, simulation={"seeds": 20, "dead_share": 0.4})
    )
    with open_machine(profile, recipe, VirtualClock(), print) as machine:
        handler = ConsoleRequestHandler(machine, gateway := FakeGateway(), print)

        def publish_view_and_check_at_rest():
            handler.handle_request(MachineRequest.parse_wire("watch", None, "test"))
            handler.live_view.publish_if_due()
            return machine.supervisor_state.state in AT_REST_STATES

        for action, value in (("lot", "maize"), ("start", None), ("sensitivity", "0.2")):
            assert handler.handle_request(MachineRequest.parse_wire(action, value, "test")).done
        assert not handler.handle_request(MachineRequest.parse_wire("record", None, "test")).done
        run_loop(machine, None, handler, publish_view_and_check_at_rest)
    result = summarize_tray_run(machine).to_json()
    status = machine.get_status()
    options = gateway[RecipeOptions.TOPIC]
    assert (status.state, result["alarms"], result["seeds"]) == (PackMlState.COMPLETED, [], 20)
    assert result["accepted"] == sum(result["accept_bin"].values()) > 0
    assert result["purity_out"] > result["purity_in"]
    assert (options.accept, options.good_loss) == (["viable", "sound"], 0.2)
    assert all(preset.expected_loss <= preset.good_loss for preset in options.presets)
    assert serialize_snapshot(gateway[TraySnapshot.TOPIC])["picture"].startswith("data:image/jpeg")
    assert encode_registers(status)[6:10] == [0, 20, 0, result["accepted"]]
    assert encode_registers(replace(status, alarms=dict.fromkeys(Alarm, "")))[3:8] == [1, 0xFFFF, 0xFFFE, 0, 20]
    assert not any("belt" in metric.name for metric in build_metrics(status))
    assert all(
        seed.speckle_map is not None for seed in read_gate_records(profile.records_directory, "maize") if seed.accepted
    )


@pytest.mark.parametrize(
    ("recipe", "overrides", "expected_message"),
    [
        (
            VIABILITY,
            build_real_station_overrides(),
            "viability.model was trained on simulated seeds, so it cannot drive a real machine",
        ),
        (WHEAT, {}, "wheat.model is a photograph model"),
        (HEAT, {"ultrasound": None}, "has no `ultrasound` section"),
        (VIABILITY | {"also": VIABILITY}, {}, "are both for speckle"),
        (VIABILITY | {"also": HEAT | {"accept": "hot"}}, {}, "also.accept: heat.model has no class 'hot'"),
        (VIABILITY | {"also": HEAT | {"good_loss": 0.1}}, {}, "also.0.good_loss: unknown key. Known: model, accept"),
        (VIABILITY, {"speckle": {"camera": {"driver": "simulated", "fps": 60}}}, "tray.yaml, speckle.camera.fps"),
        (VIABILITY, {"speckle": None, "ultrasound": None}, "carrier: it needs a sensor"),
        (VIABILITY, {"speckle": {"at": 9}}, "carrier.gate_at: speckle sees the pockets up to 20"),
        (VIABILITY, {"speckle": {"camera": FILE_CAMERA}}, "speckle.camera.driver: a station is `simulated` as a whole"),
        (
            VIABILITY,
            build_real_station_overrides() | {"speckle": {"at": 2}},
            "speckle.camera.driver: a station is `simulated` as a whole",
        ),
        (VIABILITY, build_real_station_overrides(speckle_laser=None), "carrier.speckle_laser: give the coil"),
        (VIABILITY, build_real_station_overrides(gate=STEP_COIL), "two outputs share a coil"),
        (VIABILITY, build_real_station_overrides(interlock_closed=0), "two switches share an input"),
        (VIABILITY, build_real_station_overrides(interlock_closed=None), "carrier.interlock_closed"),
    ],
)
def test_invalid_config_is_rejected_with_error_location(tmp_path, recipe, overrides, expected_message):
    with pytest.raises(InputError, match=expected_message):
        check_tray_recipe(*load_machine_config(*write_tray_config(tmp_path, recipe, **overrides)))


def test_belt_rejects_tray_profile_and_recipe(tmp_path, write_config):
    with pytest.raises(InputError, match="this is a tray station"):
        load_belt_config(*write_tray_config(tmp_path))
    with pytest.raises(InputError, match="also: a belt has one model"):
        read_belt_model(load_belt_config(*write_config({"also": HEAT}))[1])


def test_belt_with_real_valves_rejects_simulated_model(tmp_path, write_config):
    profile, recipe = load_belt_config(
        *write_config(
            {"model": str(copy_model_with_simulated_flag(DEMO_DIRECTORY / "wheat.model", tmp_path, simulated=True))}
        )
    )
    with pytest.raises(InputError, match="cannot drive a real machine"):
        build_sorter(profile, recipe, [], LiveLink(LinkTiming(), is_real=True), print)


def test_maintenance_enables_laser_only_with_cover_closed(tmp_path):
    def sample_laser_states(world):
        yield True
        laser_on = world.coils["speckle_laser"]
        yield False
        return laser_on, world.coils["speckle_laser"]

    with open_tray_maintenance(load_profile(write_tray_config(tmp_path)[0]), clock := VirtualClock()) as session:
        assert session.run_measurement("speckle", sample_laser_states(session.world)) == (True, False)
        session.world.faults.cover_open = True
        clock.sleep_until(clock.get_time_s() + 0.1)
        with pytest.raises(DeviceError, match="interlock is open"):
            session.run_measurement("speckle", sample_laser_states(session.world))
        assert len(session.world.edges["speckle_laser"]) == 2


def test_emergency_stop_during_maintenance_is_latched(tmp_path):
    profile = load_profile(write_tray_config(tmp_path)[0])
    clock = VirtualClock()
    with open_tray_maintenance(profile, clock) as session:
        session.world.faults.emergency_stop = True
        clock.sleep_until(clock.get_time_s() + 0.1)
        with pytest.raises(DeviceError, match="stop"):
            session.run_measurement("speckle", (laser_on for laser_on in [True]))
    with pytest.raises(DeviceError, match="control .* reset"), open_tray_maintenance(profile, clock):
        pass


@contextlib.contextmanager
def serve_modbus_station(directory):
    """Serve a simulated carrier on a loopback socket, with black frames and a model that is flagged as real."""
    world = TrayWorld(
        MonotonicClock(),
        SimulatedHopper(np.random.default_rng(0), 0, 0, 0, 0),
        MODBUS_CARRIER["gate_at"],
        0.01,
        0.01,
        0,
    )
    np.save(directory / "frames.npy", np.zeros((2, 48, 64), np.uint8))
    model = copy_model_with_simulated_flag(DEMO_DIRECTORY / "viability.model", directory, simulated=False)
    with contextlib.closing(DeviceServer(make_tcp_handler(world))) as server:
        overrides = build_real_station_overrides(port=server.port, fall_ms=0, gate_at=3)
        overrides["speckle"] = {"camera": FILE_CAMERA, "rows": 1, "columns": 1, "settle_s": 0, "retries": 10}
        yield world, write_tray_config(directory, {"model": model.name, "accept": "viable"}, **overrides)


def test_all_outputs_are_off_after_sorter_is_killed(tmp_path, seedline):
    with (
        serve_modbus_station(tmp_path) as (world, config_paths),
        seedline.start_process("run", *config_paths, "--lot", "peas") as process,
    ):
        handle_request = world.handle_request
        kill_times_s = []

        def kill_when_laser_turns_on(request, time_s):
            reply = handle_request(request, time_s)
            if world.coils["speckle_laser"] and not kill_times_s:
                process.kill()
                kill_times_s.append(time_s)
            return reply

        world.handle_request = kill_when_laser_turns_on
        wait_until(lambda: kill_times_s or process.poll() is not None)
        assert kill_times_s, process.stderr.read()
        wait_until(lambda: not any(world.coils.values()))
        assert "speckle.camera plays a recording" in process.stderr.readline()
    assert not world.accept_bin
    seedline("report", config_paths[0], "peas", "--json", "lot.json")
    report = json.loads((tmp_path / "lot.json").read_text())
    assert (report["station"], report["may_be_contaminated"]) == ("tray", False)


def test_safe_and_doctor_connect_to_modbus_carrier(tmp_path, monkeypatch):
    for checks in (device_checks, link_checks):
        monkeypatch.setattr(checks, "can_import_libraries", lambda host: True)
    with serve_modbus_station(tmp_path) as (world, config_paths):
        context = CheckContext(HostSystem(), *load_machine_config(*config_paths))
        world.coils |= dict.fromkeys(world.coils, True)
        make_outputs_safe(context.profile)
        assert not any(world.coils.values())
        world.faults.cover_open = True
        results = [
            *device_checks.check_camera(context),
            *link_checks.check_links(context),
            *device_checks.check_model(context),
        ]
    statuses = {"Speckle camera": "ok", "Carrier": "fail", "Laser": "note", "Model": "ok"}
    assert {check_result.title: check_result.status for check_result in results} == statuses
    assert "interlock is open" in results[1].detail
