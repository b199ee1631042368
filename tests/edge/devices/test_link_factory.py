"""Every built-in ejector driver, over its real kind of link and in a link process."""

import os
import signal
import time
from contextlib import closing, contextmanager

import pytest
from fake_modbus import (
    DeviceServer,
    FakeIoModule,
    OutputRecorder,
    make_relay_handler,
    make_rtu_handler,
    make_tcp_handler,
    wait_until,
)
from tcp_coil_server import TcpCoilServer

from seedline.edge.devices.link_factory import make_outputs_safe, open_links
from seedline.edge.devices.process_lock import DeviceInUseError
from seedline.edge.settings.belt import BeltProfile
from seedline.hardware.clock import MonotonicClock
from seedline.hardware.ejectors.ejector import Pulse
from seedline.hardware.errors import DeviceError
from seedline.hardware.line_io import LineOutputs
from seedline.hardware.sim.belt.world import FEEDER_PERMIT
from seedline.hardware.sim.modbus_devices import SimulatedTimedController
from seedline.tools.doctor import link_checks
from seedline.tools.doctor.context import CheckContext, HostSystem
from seedline.tools.doctor.runner import run_checks

MODBUS_TRANSPORTS = ("tcp", "rtu", "rtu-over-tcp")
DRIVERS_AND_TRANSPORTS = [
    *((driver, transport) for driver in ("modbus-coils", "modbus-timed") for transport in MODBUS_TRANSPORTS),
    ("serial-relay", None),
]


class FakeValveDevice:
    """A simulated device with four valves, all open at first, and a profile that connects to it."""

    def __init__(self, driver, transport, **keys):
        self.outputs = OutputRecorder(range(4))
        self.ejector_keys = {
            "driver": driver,
            "valves": 4,
            "pitch_mm": 4,
            "distance_mm": 100,
            "timeout_ms": 1500,
            "baud": 115200,
        }
        if driver == "modbus-timed":
            self.module = SimulatedTimedController(self.outputs.record_edge, 4, time.monotonic(), 1e-4)
            self.ejector_keys |= {"watchdog_ms": 3000, "max_on_ms": 650}
        else:
            self.module = FakeIoModule(self.outputs)
        if transport is None:
            handler = make_relay_handler(self.outputs)
        else:
            handler = (make_tcp_handler if transport == "tcp" else make_rtu_handler)(self.module)
        self.server = DeviceServer(handler, self.module)
        is_serial = transport in ("rtu", None)
        self.link_keys = {"device": self.server.terminal_path} if is_serial else {"port": self.server.port}
        if transport:
            self.link_keys["transport"] = transport
        self.ejector_keys |= self.link_keys | keys

    @property
    def open_valves(self):
        return self.outputs.on - {FEEDER_PERMIT}

    def make_profile(self, **sections):
        camera = {"driver": "file", "path": "none", "fps": 1}
        belt = {"mm_per_px": 1, "speed_mm_s": 1}
        return BeltProfile.model_validate({"camera": camera, "belt": belt, "ejector": self.ejector_keys} | sections)

    @contextmanager
    def open_ejector(self, **sections):
        with open_links(self.make_profile(**sections), MonotonicClock()) as (ejector, self.line_io):
            yield ejector

    def close(self):
        self.server.close()


@pytest.fixture(params=DRIVERS_AND_TRANSPORTS, ids=lambda pair: "-".join(filter(None, pair)))
def device(request):
    with closing(FakeValveDevice(*request.param)) as device:
        yield device


def run_overlapping_pulses(device, ejector):
    """Schedule three pulses and a late one. Return their start time, the late pulse, and the missed pulses."""
    start_s = time.monotonic() + 0.4
    late_pulse = Pulse(0, start_s - 2, start_s - 1.9)
    ejector.schedule_pulses([Pulse(1, start_s, start_s + 0.5), late_pulse])
    ejector.schedule_pulses([Pulse(1, start_s + 0.1, start_s + 0.6), Pulse(3, start_s, start_s + 0.6)])
    missed_pulses = []
    wait_until(
        lambda: ejector.resolved_until_s > start_s + 0.7 and not device.open_valves,
        lambda: missed_pulses.extend(ejector.poll_missed_pulses()),
    )
    return start_s, late_pulse, missed_pulses


def test_pulses_fire_once_merge_when_overlapping_and_are_dropped_when_late(device):
    """After a stall of the computer, a driver must drop pulses, so such an attempt is checked and then repeated.

    test_ejector_contract.py asserts in virtual time that no pulse is dropped without a stall.
    """
    for _ in range(10):
        device.outputs.edges.clear()
        with device.open_ejector() as ejector:
            wait_until(lambda: not device.open_valves)
            start_s, late_pulse, missed_pulses = run_overlapping_pulses(device, ejector)
        assert ejector.fired_count + len(missed_pulses) == 4
        assert not device.outputs.get_rise_times(0)
        if len(missed_pulses) == 1:
            break
    assert (ejector.fired_count, missed_pulses, ejector.fault) == (3, [late_pulse], None)
    assert [len(device.outputs.get_rise_times(valve)) for valve in range(4)] == [0, 1, 0, 1]
    assert device.outputs.get_rise_times(1)[0] > start_s - 0.05


def test_closing_closes_an_open_valve_and_discards_queued_pulses(device):
    with device.open_ejector() as ejector:

        def schedule_pulses():
            now_s = time.monotonic()
            ejector.schedule_pulses([Pulse(2, now_s, now_s + 600), Pulse(0, now_s + 300, now_s + 301)])

        def reschedule_missed_pulses():  # the timed controller drops a pulse that a stall delayed by 0.3 s
            if ejector.poll_missed_pulses():
                schedule_pulses()

        schedule_pulses()
        wait_until(lambda: device.outputs.get_rise_times(2), reschedule_missed_pulses)
    wait_until(lambda: not device.outputs.on)
    assert not device.outputs.get_rise_times(0)


def test_disconnection_is_reported_and_closing_warns_of_unconfirmed_outputs(device):
    def disconnect_and_close():
        with device.open_ejector() as ejector:
            device.close()
            wait_until(lambda: ejector.fault, ejector.poll_missed_pulses)
            pulse = Pulse(1, time.monotonic() + 9, time.monotonic() + 10)
            ejector.schedule_pulses([pulse])
            wait_until(lambda: pulse in ejector.poll_missed_pulses())

    with pytest.raises(DeviceError, match="may still be on"):
        disconnect_and_close()


def test_unreachable_device_is_reported_with_its_address(device):
    device.close()
    address = device.link_keys.get("device") or device.link_keys["port"]
    with pytest.raises(DeviceError, match=f"{address} cannot be reached"), device.open_ejector():
        pass


def test_link_lock_also_excludes_another_spelling_of_the_host():
    with closing(FakeValveDevice("modbus-coils", "tcp")) as device, device.open_ejector():
        device.ejector_keys["host"] = "localhost"
        with pytest.raises(DeviceInUseError, match="Another Seedline process"), device.open_ejector():
            pass


def test_coil_map_and_polarity_apply_and_other_coils_are_unchanged():
    keys = {"coils": [17, 16, "0x20", 3], "active_low": True}
    with closing(FakeValveDevice("modbus-coils", "tcp", **keys)) as device, device.open_ejector() as ejector:
        assert device.outputs.on == {0, 1, 2, 3, 16, 17, 32}
        ejector.schedule_pulses([Pulse(0, time.monotonic(), time.monotonic() + 60)])
        wait_until(lambda: device.outputs.on == {0, 1, 2, 3, 16, 32})


def test_module_watchdog_is_enabled_at_start_and_then_fed():
    keys = {"startup_writes": [{"address": "0x1000", "value": 2}], "watchdog_register": "0x1003"}
    with closing(FakeValveDevice("modbus-coils", "tcp", **keys)) as device, device.open_ejector():
        wait_until(lambda: len(device.module.registers) > 40)
    assert device.module.registers[:3] == [(0x1000, 2), (0x1003, 1), (0x1003, 2)]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_outputs_are_turned_off_if_the_link_process_dies_or_hangs(signal_number):
    with closing(FakeValveDevice("modbus-coils", "tcp")) as device, device.open_ejector() as ejector:
        ejector.schedule_pulses([Pulse(2, time.monotonic(), time.monotonic() + 600)])
        wait_until(lambda: device.open_valves)
        os.kill(ejector._channel.host.process.pid, signal_number)  # noqa: SLF001
        with pytest.raises(DeviceError, match="process died"):
            wait_until(lambda: False, ejector.poll_missed_pulses)
        assert not device.open_valves


@pytest.mark.parametrize("transport", ["tcp", "rtu"])
def test_line_io_shares_the_ejector_link(transport):
    with closing(FakeValveDevice("modbus-coils", transport)) as device:
        io_keys = device.link_keys | {
            "baud": 115200,
            "timeout_ms": 1500,
            "feeder": 8,
            "belt": 9,
            "diverter": 12,
            "emergency_stop_ok": 0,
            "bin_full": {"address": 2, "inverted": True},
            "feed_rate": {"address": 5, "working_value": 4000},
        }
        device.module.inputs = {0, 2}
        with device.open_ejector(io=io_keys):
            line_io = device.line_io
            assert line_io.inputs[:4] == (True, True, False, None)
            wait_until(
                lambda: device.outputs.on == {8, 9} and (5, 2000) in device.module.registers,
                lambda: line_io.set_outputs(LineOutputs(feeder=True, belt=True, feed_rate=0.5)),
            )
            wait_until(lambda: not device.outputs.on)  # the command times out, because it is not repeated
            device.module.inputs = set()
            wait_until(lambda: line_io.inputs[:4] == (False, True, True, None), line_io.poll_inputs)
        device.module.handle_request(bytes([15, 0, 0, 0, 10, 2, 0xFF, 0x03]), 0)  # turns coils 0 to 9 on
        make_outputs_safe(device.make_profile(io=io_keys))
        assert device.outputs.on == {4, 5, 6, 7}


def test_run_rejects_a_link_that_is_too_slow_for_the_belt(seedline, write_config):
    with closing(FakeValveDevice("modbus-coils", "rtu")) as device:
        paths = write_config(ejector=device.link_keys | {"baud": 4800})
        assert "the link is too slow for this belt" in seedline.run_expecting_error("run", *paths)


def test_doctor_measures_the_valve_link_and_reads_the_line_io():
    with (
        closing(FakeValveDevice("modbus-timed", "rtu")) as device,
        closing(FakeValveDevice("modbus-coils", "tcp")) as io_device,
    ):
        io_keys = io_device.link_keys | {"timeout_ms": 1500, "feeder": 0, "air_ok": 1}
        context = CheckContext(HostSystem(), device.make_profile(io=io_keys))
        checks = [link_checks.check_ports, link_checks.check_links]
        results = {result.title: result for result in run_checks(context, checks)}
    assert [result.status for result in results.values()] == ["ok", "ok", "fail"]
    assert "air is low" in results["Line I/O"].detail
    assert "cannot be reached" in next(link_checks.check_links(context)).detail


def test_safe_closes_the_valves_if_the_camera_plugin_is_missing(seedline, tmp_path):
    with closing(TcpCoilServer(4)) as server:
        (tmp_path / "machine.yaml").write_text(
            "camera: {driver: uninstalled-camera, fps: 50, own_key: 1}\n"
            "belt: {mm_per_px: 0.1, speed_mm_s: 600}\n"
            f"ejector: {{driver: modbus-coils, port: {server.port}, timeout_ms: 1000, valves: 4, pitch_mm: 4, "
            "distance_mm: 240}\n"
        )
        seedline("safe", "machine.yaml")
        assert server.active_coils == set()
