"""The tray machine in virtual time: only passed seeds are accepted, and lasers are off, under any fault."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tray_harness import open_tray_harness

from seedline.edge.records.reader import is_lot_simulated, read_gate_records, read_order_warnings
from seedline.edge.service import resume_lot
from seedline.edge.supervision.alarms import Alarm
from seedline.edge.supervision.state_machine import AT_REST_STATES, PackMlState
from seedline.edge.tray.sensors.base import MeasurementFailure
from seedline.hardware.sim.modbus_devices import WRITE_COILS
from seedline.hardware.sim.tray.sensor_window import SensorFaultInjection
from seedline.models.errors import InferenceError
from seedline.tools.reports.lot_report import build_lot_report

POLL_LATENCY_S = 0.025  # one poll of the module


def is_accepting(tray):
    tray.world.process_due_events()
    return tray.world.is_moving and tray.world.gate_at_accept


def run_until_accepting(tray):
    assert tray.run_for(20, until=lambda: is_accepting(tray)) < 20


def run_until_laser_on(tray):
    assert tray.run_for(20, until=lambda: tray.active_lasers) < 20


def test_only_single_good_seeds_are_accepted_and_recorded_in_order(tmp_path):
    with open_tray_harness(tmp_path) as tray:
        tray.run_for(10)
        tray.stop_and_drain()
    assert tray.accepted == [pocket for pocket in tray.discharged if tray.is_good_pocket(pocket)] != []
    assert not any(tray.world.pockets)
    assert [controller.invalid_measurement_count for controller in tray.machine.sensor_controllers.values()] == [0, 0]

    seeds = [seed for pocket in tray.discharged for seed in pocket]
    gate_records = read_gate_records(tmp_path, "peas")
    assert [seed.number for seed in gate_records] == list(range(1, tray.world.hopper.fed_count + 1))
    assert {seed.reason for seed in gate_records} == {"good", "off-type", "double"}
    for truth, seed in zip(seeds, gate_records, strict=True):
        assert seed.accepted == ((truth,) in tray.accepted)
        if seed.reason != "double":
            assert seed.speckle_map.tolist() == [truth.number]
            assert seed.label == ("dead" if not truth.viable else "damaged" if truth.damage else "viable")
    assert (is_lot_simulated(tmp_path, "peas"), read_order_warnings(tmp_path, "peas")) == (True, [])

    report = build_lot_report(tray.profile, "peas")
    lot = report.statistics.lot
    assert (lot.seen, lot.accepted, lot.may_be_contaminated) == (len(seeds), len(tray.accepted), False)
    assert lot.variety == ["viable", "sound"]
    assert all(text in report.to_html() for text in ("Two seeds in one pocket", "Simulated", "The gate let through"))


def make_sensor_fault_setter(sensor_name, **values):
    def set_fault(tray, is_active):
        defaults = SensorFaultInjection()
        for key, value in values.items():
            setattr(tray.faults.sensors[sensor_name], key, value if is_active else getattr(defaults, key))

    return set_fault


def make_station_fault_setter(name):
    return lambda tray, is_active: tray.set_faults(**{name: is_active})


def set_inference_fault(tray, is_active):
    def raise_inference_error(samples):
        raise InferenceError("Injected inference failure.")

    runtime = tray.machine.sensor_controllers["speckle"].classifier.runtime
    runtime.compute_logits = raise_inference_error if is_active else lambda samples: samples


def set_uncommanded_step(tray, is_active):
    if is_active and not tray.world.gate_at_accept and not tray.world.coils["gate"]:
        tray.inject_uncommanded_step()


FAULTS = {
    "emergency stop": (make_station_fault_setter("emergency_stop"), Alarm.EMERGENCY_STOP),
    "cover": (make_station_fault_setter("cover_open"), Alarm.INTERLOCK_OPEN),
    "link": (make_station_fault_setter("link_disconnected"), Alarm.IO_LOST),
    "jam": (make_station_fault_setter("carrier_jammed"), Alarm.CARRIER_FAULT),
    "gate": (make_station_fault_setter("gate_stuck"), Alarm.GATE_STUCK),
    "bin": (make_station_fault_setter("bin_full"), Alarm.BIN_FULL),
    "camera": (make_sensor_fault_setter("speckle", unplugged=True), Alarm.SENSOR_LOST),
    "weak laser": (make_sensor_fault_setter("ultrasound", laser_power=0.0), Alarm.MEASUREMENTS_FAILING),
    "model": (set_inference_fault, Alarm.INFERENCE_FAILED),
    "uncommanded step": (set_uncommanded_step, Alarm.CARRIER_FAULT),
}


def recover_from_fault(tray):
    """Send the commands with which an operator resumes sorting."""
    tray.run_for(0.6)
    for action in ("reset", "unhold", "start"):
        tray.send_request(action)


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_raises_alarm_and_sorting_resumes_after_recovery(tmp_path, fault):
    set_fault, alarm = FAULTS[fault]
    with open_tray_harness(tmp_path) as tray:
        tray.run_for(2)
        if fault == "uncommanded step":
            run_until_laser_on(tray)
        else:
            run_until_accepting(tray)
        set_fault(tray, True)
        tray.run_for(10, until=lambda: tray.state in (PackMlState.HELD, PackMlState.SUSPENDED, PackMlState.ABORTED))
        assert alarm in tray.machine.alarms
        tray.run_for(0.15)
        assert not any(tray.world.coils[name] for name in ("gate", "feeder", "step", "speckle_laser"))
        set_fault(tray, False)
        recover_from_fault(tray)
        tray.run_for(3, until=lambda: tray.state is PackMlState.EXECUTE)
        first_unaffected_index = len(tray.discharged) + len(tray.world.pockets) + 1
        tray.run_for(1.5)
        tray.stop_and_drain()
    assert tray.list_false_accepts() == []
    unaffected_pockets = tray.discharged[first_unaffected_index:]
    assert (
        [pocket for pocket in unaffected_pockets if pocket in tray.accepted]
        == [p for p in unaffected_pockets if tray.is_good_pocket(p)]
        != []
    )
    assert not build_lot_report(tray.profile, "peas").statistics.warnings


@settings(max_examples=12)
@given(
    st.integers(0, 1000),
    st.lists(
        st.tuples(st.floats(0, 2.5), st.sampled_from([*FAULTS, "kill", "stall", "abort"]), st.floats(0, 0.4)),
        min_size=2,
        max_size=4,
    ),
)
def test_no_false_accepts_for_any_sequence_of_faults_and_restarts(random_seed, events):
    with tempfile.TemporaryDirectory() as directory:
        check_fault_sequence(Path(directory), random_seed, events)


def check_fault_sequence(directory, random_seed, events):
    with open_tray_harness(directory, simulation={"random_seed": random_seed}) as tray:
        tray.run_for(1.5)
        for delay_s, event, duration_s in events:
            tray.run_for(delay_s)
            if event == "kill":
                tray.kill_machine()
                assert not any(tray.world.coils.values())
                tray.clock.sleep_until(tray.clock.get_time_s() + duration_s)
                tray.start_machine()
                resume_lot(tray.machine, tray.handler)
            elif event == "stall":
                tray.clock.sleep_until(tray.clock.get_time_s() + 4 * duration_s)
            elif event == "abort":
                tray.send_request("abort")
            else:
                FAULTS[event][0](tray, True)
                tray.run_for(duration_s)
                FAULTS[event][0](tray, False)
            recover_from_fault(tray)
        tray.run_for(1)
        tray.send_request("stop")
        tray.run_for(10, until=lambda: tray.state in AT_REST_STATES)
    assert tray.list_false_accepts() == []
    if not read_order_warnings(directory, "peas"):
        recorded = [seed.speckle_map.item() for seed in read_gate_records(directory, "peas") if seed.accepted]
        assert recorded == [seed.number for (seed,) in tray.accepted]


def test_restart_after_crash_rejects_remaining_seeds_and_resumes_lot(tmp_path):
    with open_tray_harness(tmp_path, supervisor={"resume_after_crash": True}, simulation={"dead_share": 0}) as tray:
        tray.run_for(3)
        run_until_accepting(tray)
        tray.kill_machine()
        tray.clock.sleep_until(tray.clock.get_time_s() + 1)
        tray.start_machine()
        remaining_good_pockets = [pocket for pocket in tray.world.pockets if tray.is_good_pocket(pocket)]
        resume_lot(tray.machine, tray.handler)
        accepted_before_restart = len(tray.accepted)
        tray.run_for(3)
        tray.stop_and_drain()
    assert remaining_good_pockets
    assert all(pocket in tray.discharged and pocket not in tray.accepted for pocket in remaining_good_pockets)
    assert len(tray.accepted) > accepted_before_restart
    lot = build_lot_report(tray.profile, "peas").statistics.lot
    assert not lot.may_be_contaminated
    assert [seed.number for seed in read_gate_records(tmp_path, "peas")] == list(range(1, lot.seen + 1))
    assert "crash" in read_order_warnings(tmp_path, "peas")[0]


def test_overrun_with_open_gate_adds_contamination_warning(tmp_path):
    with open_tray_harness(tmp_path, carrier={"step_ms": 10, "fall_ms": 60}, simulation={"empty_share": 0}) as tray:
        run_until_accepting(tray)
        tray.set_faults(overruns=1)
        tray.run_for(0.3)
        assert Alarm.CARRIER_FAULT in tray.machine.alarms
    (warning,) = build_lot_report(tray.profile, "peas").statistics.warnings
    assert "gate was open out of turn" in warning.message
    assert read_order_warnings(tmp_path, "peas")


@pytest.mark.parametrize("step_ms", [10, 40, 130])
def test_overrun_is_detected_before_slow_gate_closes(tmp_path, step_ms):
    carrier = {"step_ms": step_ms, "gate_ms": 200, "fall_ms": 20, "patience_s": 1}
    with open_tray_harness(tmp_path, carrier=carrier, simulation={"empty_share": 0}) as tray:
        pockets = tray.world.pockets
        assert tray.run_for(60, until=lambda: is_accepting(tray) and not tray.is_good_pocket(pockets[-2])) < 60
        tray.set_faults(overruns=1)
        assert tray.run_for(0.6, until=lambda: Alarm.CARRIER_FAULT in tray.machine.alarms) < 0.6
        tray.run_for(0.3)
    assert build_lot_report(tray.profile, "peas").statistics.lot.missed >= sum(map(len, tray.list_false_accepts()))


@pytest.mark.parametrize("accepting", [False, True])
def test_gate_movement_during_step_raises_alarm_and_is_recorded(tmp_path, accepting):
    with open_tray_harness(tmp_path, carrier={"step_ms": 60}, simulation={"empty_share": 0}) as tray:
        world = tray.world
        tray.run_for(20, until=lambda: world.is_moving and world.pockets[-1] and world.gate_at_accept == accepting)
        world.gate_at_accept = not accepting
        tray.run_for(0.3)
        assert Alarm.GATE_STUCK in tray.machine.alarms
    lot = build_lot_report(tray.profile, "peas").statistics.lot
    assert lot.missed == sum(map(len, tray.list_false_accepts())) >= (0 if accepting else 1)
    assert lot.accepted == sum(1 for pocket in tray.accepted if tray.is_good_pocket(pocket))
    assert read_order_warnings(tmp_path, "peas")


@pytest.mark.parametrize(
    ("run_until_active", "coil"), [(run_until_laser_on, "speckle_laser"), (run_until_accepting, "gate")]
)
def test_outputs_are_not_restored_after_reconnection(tmp_path, run_until_active, coil):
    with open_tray_harness(tmp_path) as tray:
        run_until_active(tray)
        assert tray.world.coils[coil]
        tray.set_faults(link_disconnected=True)
        tray.run_for(0.5)
        tray.world.edges[coil].clear()
        tray.set_faults(cover_open=True, link_disconnected=False)
        tray.run_for(0.5)
        assert Alarm.INTERLOCK_OPEN in tray.machine.alarms
        assert not tray.world.edges[coil]


def test_laser_is_never_commanded_on_after_interlock_opens(tmp_path):
    with open_tray_harness(tmp_path) as tray:
        run_until_laser_on(tray)
        handle_request = tray.world.handle_request
        laser_states = []

        def record_laser_state(request, time_s):
            reply = handle_request(request, time_s)
            if request[0] == WRITE_COILS:
                laser_states.append(tray.world.coils["speckle_laser"])
            return reply

        tray.world.handle_request = record_laser_state
        tray.set_faults(cover_open=True)
        tray.run_for(0.1)
    assert set(laser_states) == {False}


def test_false_empty_readings_raise_alarm_and_seeds_are_still_counted(tmp_path):
    def report_empty_pocket(pocket_mask):
        yield False
        return [MeasurementFailure.EMPTY]

    with open_tray_harness(tmp_path) as tray:
        tray.machine.sensor_controllers["ultrasound"].sensor.measure_pockets = report_empty_pocket
        assert tray.run_for(10, until=lambda: Alarm.MEASUREMENTS_FAILING in tray.machine.alarms) < 10
        tray.stop_and_drain()
    assert not tray.accepted
    assert build_lot_report(tray.profile, "peas").statistics.lot.seen >= tray.world.hopper.fed_count - 1


def test_hold_and_full_bin_reject_no_good_seed(tmp_path):
    with open_tray_harness(tmp_path) as tray:
        tray.run_for(2)
        run_until_accepting(tray)
        tray.send_request("hold")
        recover_from_fault(tray)
        run_until_laser_on(tray)
        tray.set_faults(bin_full=True)
        tray.run_for(0.3)
        tray.set_faults(bin_full=False)
        tray.run_for(2)
        tray.send_request("hold")
        tray.run_for(0.3)
        tray.stop_and_drain()
    assert tray.accepted == [pocket for pocket in tray.discharged if tray.is_good_pocket(pocket)]
    assert not any(tray.world.pockets)


def test_laser_is_on_only_during_its_measurement_with_carrier_stopped(tmp_path):
    with open_tray_harness(tmp_path) as tray:
        observed = set()

        def record_active_lasers():
            controller = tray.machine.active_controller
            observed.update(
                (laser, controller and controller.name, tray.world.is_moving) for laser in tray.active_lasers
            )

        tray.run_for(3, until=record_active_lasers)
    assert observed == {("speckle_laser", "speckle", False), ("ultrasound_laser", "ultrasound", False)}


def test_driver_switches_laser_off_on_open_interlock_until_unhold(tmp_path):
    with open_tray_harness(tmp_path) as tray:
        run_until_laser_on(tray)
        tray.set_faults(cover_open=True)
        tray.clock.sleep_until(tray.clock.get_time_s() + POLL_LATENCY_S)
        assert not tray.active_lasers
        tray.run_for(0.2)
        assert "Close the cover" in tray.send_request("unhold").text
        tray.set_faults(cover_open=False)
        assert tray.run_for(3, until=lambda: tray.active_lasers) >= 3
        assert tray.state is PackMlState.HELD
        assert tray.send_request("unhold").done
        run_until_laser_on(tray)


def test_open_cover_invalidates_earlier_passes(tmp_path):
    with open_tray_harness(tmp_path, simulation={"dead_share": 0, "damaged_share": 0}) as tray:
        tray.run_for(3)
        run_until_laser_on(tray)
        tray.set_faults(cover_open=True)
        tray.run_for(0.1)
        for index, pocket in enumerate(list(tray.world.pockets)):
            tray.world.pockets[index] = tuple(seed._replace(viable=False) for seed in pocket)
        tray.set_faults(cover_open=False)
        recover_from_fault(tray)
        tray.stop_and_drain()
    assert tray.list_false_accepts() == []


def test_sorter_stall_switches_laser_off_and_repeats_measurement(tmp_path):
    with open_tray_harness(tmp_path) as tray:
        run_until_laser_on(tray)
        tray.clock.sleep_until(tray.clock.get_time_s() + 1 + POLL_LATENCY_S)
        assert not tray.active_lasers
        tray.stop_and_drain()
        assert tray.machine.sensor_controllers["speckle"].invalid_measurement_count == 1
    assert tray.accepted == [pocket for pocket in tray.discharged if tray.is_good_pocket(pocket)]


def test_laser_failure_aborts_within_five_groups(tmp_path):
    with open_tray_harness(tmp_path, supervisor={"recurring_faults": 3}) as tray:
        tray.faults.sensors["speckle"].laser_power = 0.0
        tray.run_for(30, until=lambda: tray.state is PackMlState.ABORTED)
        assert Alarm.FAULT_RECURS in tray.machine.alarms
    assert (tray.accepted, set(tray.machine.accounting.reason_counts)) == ([], {"unmeasured"})
    assert tray.world.step_count <= 5 * 4 + 2


def test_empty_hopper_raises_no_product_alarm(tmp_path):
    with open_tray_harness(tmp_path, simulation={"seeds": 2}) as tray:
        assert tray.run_for(10, until=lambda: Alarm.NO_PRODUCT in tray.machine.alarms) < 10
