"""The rules of every ejector driver in virtual time, and the safe state of a plugin that fails."""

import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
from fake_modbus import FakeIoModule, OutputRecorder, make_relay_handler

from seedline.hardware.clock import MonotonicClock, VirtualClock
from seedline.hardware.ejectors.controller_timed import ControllerTimedDriver
from seedline.hardware.ejectors.ejector import Ejector, Pulse
from seedline.hardware.ejectors.host_timed import HostTimedDriver
from seedline.hardware.ejectors.output_banks import CoilBank, RelayBank
from seedline.hardware.ejectors.plugin import PluginBank
from seedline.hardware.errors import DeviceError
from seedline.hardware.links import process_host
from seedline.hardware.links.driver_loop import InlineHost
from seedline.hardware.links.modbus import ModbusBus, ModbusDevice
from seedline.hardware.sim.modbus_devices import InProcessTransport, SimulatedTimedController

VALVE_COUNT = 4


class FakePluginDevice:
    """The device of an ejector plugin. It records all calls, and fails while `error` is set."""

    def __init__(self, outputs, clock):
        self.outputs = outputs
        self.clock = clock
        self.calls = []
        self.error = None

    def open_outputs(self):
        self.calls.append("open")
        return self

    def write_valves(self, open_valves):
        if self.error:
            raise self.error
        self.calls.append(set(open_valves))
        for valve in range(VALVE_COUNT):
            self.outputs.record_edge(valve, valve in open_valves, self.clock.get_time_s())

    def close(self):
        self.calls.append("close")
        if self.error:
            raise self.error


def build_driver(kind, outputs, clock):
    def connect_modbus(device):
        return ModbusDevice(ModbusBus(InProcessTransport(device, clock, 0.05, lambda: False), clock, rtu=False), 1)

    if kind == "modbus-timed":
        controller = SimulatedTimedController(outputs.record_edge, VALVE_COUNT, 0.0, 1e-4)
        return ControllerTimedDriver(connect_modbus(controller), clock, VALVE_COUNT, 80, 650)
    if kind == "modbus-coils":
        bank = CoilBank(connect_modbus(FakeIoModule(outputs)), range(VALVE_COUNT), active_low=False)
    elif kind == "serial-relay":
        transport = SimpleNamespace(byte_time_s=1e-5, send=make_relay_handler(outputs, clock.get_time_s))
        bank = RelayBank(transport, clock, VALVE_COUNT, active_low=False)
    else:
        bank = PluginBank("Plugin", FakePluginDevice(outputs, clock).open_outputs)
    return HostTimedDriver(bank, clock, 0.001)


@pytest.mark.parametrize("kind", ["modbus-coils", "modbus-timed", "serial-relay", "plugin"])
def test_pulses_fire_once_on_time_merge_when_overlapping_and_are_dropped_when_late(kind):
    clock = VirtualClock()
    outputs = OutputRecorder(range(VALVE_COUNT))
    with closing(InlineHost([build_driver(kind, outputs, clock)], clock)) as host:
        ejector = Ejector(host)
        assert outputs.on.isdisjoint(range(VALVE_COUNT))
        late_pulse = Pulse(0, -1, -0.9)
        ejector.schedule_pulses([Pulse(1, 1, 1.5), late_pulse])
        ejector.schedule_pulses([Pulse(1, 1.1, 1.6), Pulse(3, 1, 1.6)])
        clock.sleep_until(2)
        assert ejector.poll_missed_pulses() == [late_pulse]
    assert (ejector.fired_count, ejector.fault) == (3, None)
    for valve, expected_times_s in enumerate([[], [1, 1.6], [], [1, 1.6]]):
        edge_times_s = [time_s for index, _, time_s in outputs.edges if index == valve and time_s > 0.5]
        assert edge_times_s == pytest.approx(expected_times_s, abs=5e-4)


@pytest.fixture
def plugin():
    clock = VirtualClock()
    device = FakePluginDevice(OutputRecorder(range(VALVE_COUNT)), clock)
    host = InlineHost([HostTimedDriver(PluginBank("Plugin", device.open_outputs), clock, 0.001)], clock)
    return SimpleNamespace(clock=clock, device=device, host=host, ejector=Ejector(host))


@pytest.mark.parametrize(
    ("error", "expected_fault"),
    [
        (DeviceError("bus off."), "Plugin: bus off."),
        (KeyError(), "Plugin failed: KeyError. Check the device and its keys in the profile."),
    ],
)
def test_plugin_exception_drops_queued_pulses_and_reconnects_with_valves_closed(plugin, error, expected_fault):
    queued_pulse = Pulse(2, 5, 6)
    plugin.ejector.schedule_pulses([Pulse(1, 1, 60), queued_pulse])
    plugin.clock.sleep_until(2)
    assert plugin.device.outputs.on == {1}
    plugin.device.error = error
    plugin.clock.sleep_until(3)
    assert plugin.ejector.poll_missed_pulses() == [queued_pulse]
    assert plugin.ejector.fault == expected_fault
    assert plugin.device.calls.count("open") == plugin.device.calls.count("close")

    plugin.device.error = None
    plugin.device.calls.clear()
    plugin.clock.sleep_until(7)
    assert plugin.device.calls[0] == "open"
    assert all(call == set() for call in plugin.device.calls[1:])
    assert not plugin.device.outputs.on


def test_closing_the_host_closes_the_valves_and_then_the_plugin(plugin):
    plugin.ejector.schedule_pulses([Pulse(1, 1, 60)])
    plugin.clock.sleep_until(2)
    plugin.host.close()
    assert plugin.device.calls[-3:] == [{1}, set(), "close"]


def test_closing_the_host_reports_a_plugin_that_does_not_confirm_the_safe_state(plugin):
    plugin.device.error = OSError("unplugged")
    with pytest.raises(DeviceError, match="OSError: unplugged.*may still be on"):
        plugin.host.close()


def test_forcing_the_safe_state_times_out_if_a_plugin_blocks(monkeypatch):
    monkeypatch.setattr(process_host, "_START_STOP_TIMEOUT_S", 0.05)
    unblock = threading.Event()
    outputs = SimpleNamespace(write_valves=lambda _: unblock.wait(), close=lambda: None)
    driver = HostTimedDriver(PluginBank("Plugin", lambda: outputs), MonotonicClock(), 0.001)
    try:
        assert "may still be on" in process_host.force_safe_state([driver])
    finally:
        unblock.set()
