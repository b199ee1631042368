"""The real drivers and the real firmware in virtual time, behind a transport with injected faults."""

import random

import pytest
from fake_modbus import FakeIoModule, OutputRecorder, make_rtu_handler, make_tcp_handler
from hypothesis import given
from hypothesis import strategies as st

from seedline.hardware.clock import VirtualClock
from seedline.hardware.ejectors.controller_timed import ControllerTimedDriver
from seedline.hardware.ejectors.ejector import Ejector, Pulse
from seedline.hardware.ejectors.host_timed import HostTimedDriver
from seedline.hardware.ejectors.output_banks import CoilBank
from seedline.hardware.errors import DeviceError
from seedline.hardware.line_io import DiscreteInput, LineDriver, Wiring
from seedline.hardware.links.driver_loop import InlineHost
from seedline.hardware.links.modbus import ModbusBus, ModbusDevice
from seedline.hardware.sim.belt.world import FEEDER_PERMIT
from seedline.hardware.sim.modbus_devices import SimulatedTimedController

ALWAYS_REPORTED_FAULTS = ["lost request", "lost reply", "late reply", "exception", "disconnection"]
FAULTS = [*ALWAYS_REPORTED_FAULTS, "corrupt reply", "corrupt request", "duplicate request", "reset"]


class FaultyTransport:
    """A transport that injects `fault` once, into the first message after `fault_time_s`."""

    byte_time_s = 0.0

    def __init__(self, device, clock, rtu, jitter_s=0.0):
        self.fault = None
        self.fault_time_s = 0.0
        self._device = device
        self._clock = clock
        self._rtu = rtu
        self._jitter_s = jitter_s
        self._make_handler = make_rtu_handler if rtu else make_tcp_handler
        self._reconnect_s = 0.0
        self._replies = []
        self._delayed_replies = []
        self._rng = random.Random(1)

    def send(self, message):
        self._simulate_delay()
        now_s = self._clock.get_time_s()
        fault = None
        if self.fault and now_s > self.fault_time_s:
            fault = self.fault
            self.fault = None
        if fault == "disconnection":
            self._reconnect_s = now_s + 0.3
        if fault == "reset" and isinstance(self._device, SimulatedTimedController):
            self._device.run_until(now_s)
            self._device.reset_board(now_s)
        if fault == "lost request" or now_s < self._reconnect_s:
            return
        if fault == "corrupt request" and self._rtu:
            message = message[:-3] + bytes([message[-3] ^ 4]) + message[-2:]
        device = FailingDevice() if fault == "exception" else self._device
        handle_message = self._make_handler(device, self._clock.get_time_s)
        reply = handle_message(message)
        if fault == "duplicate request":
            handle_message(message)
        if fault == "corrupt reply" and self._rtu:
            reply = reply[:-1] + bytes([reply[-1] ^ 1])
        self._replies = [] if fault in ("lost reply", "late reply") else [*self._delayed_replies, reply]
        self._delayed_replies = [reply] if fault == "late reply" else []

    def receive(self):
        if not any(self._replies):
            self._clock.sleep_until(self._clock.get_time_s() + 0.05)
            raise TimeoutError
        self._simulate_delay()
        return self._replies.pop(0)

    def close(self):
        self._replies = []

    def _simulate_delay(self):
        self._clock.sleep_until(self._clock.get_time_s() + 0.00005 + self._rng.uniform(0, self._jitter_s))


class FailingDevice:
    """A device that replies to every request with Modbus exception 4."""

    def handle_request(self, request, time_s):
        return bytes([request[0] | 0x80, 4])


class EjectorHarness:
    """An ejector on a simulated device with eight valves. The driver is configured for `valve_count` valves."""

    def __init__(self, timed, rtu=False, drift=1e-4, jitter_s=0.0, valve_count=8):
        self.clock = VirtualClock()
        self.outputs = OutputRecorder()
        if timed:
            self.device = SimulatedTimedController(self.outputs.record_edge, 8, 0.0, drift)
        else:
            self.device = FakeIoModule(self.outputs)
        self.transport = FaultyTransport(self.device, self.clock, rtu, jitter_s)
        client = ModbusDevice(ModbusBus(self.transport, self.clock, rtu), 1)
        if timed:
            driver = ControllerTimedDriver(client, self.clock, valve_count, watchdog_ms=80, max_on_ms=250)
        else:
            driver = HostTimedDriver(CoilBank(client, range(8), active_low=False), self.clock, 0.001)
        self.ejector = Ejector(InlineHost([driver], self.clock))
        self.reported_faults = set()

    def run_pulses(self, duration_s, pulses_per_frame):
        """Schedule pulses every 10 ms, 50 ms ahead. Return all of them, and those that were reported as missed."""
        pulses = []
        missed_pulses = []
        start_s = self.clock.get_time_s()
        for frame in range(round(100 * duration_s) + 20):
            frame_s = start_s + frame / 100
            self.clock.sleep_until(frame_s)
            if frame < 100 * duration_s:
                for index in range(pulses_per_frame):
                    open_s = frame_s + 0.05 + index / pulses_per_frame / 100
                    pulses.append(Pulse(len(pulses) % 8, open_s, open_s + 0.002))
                self.ejector.schedule_pulses(pulses[-pulses_per_frame:])
            missed_pulses += self.ejector.poll_missed_pulses()
            self.reported_faults.add(self.ejector.fault)
        return pulses, missed_pulses

    def count_rising_edges(self):
        return sum(len(self.outputs.get_rise_times(valve)) for valve in range(8))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("rtu", [False, True], ids=["tcp", "rtu"])
@pytest.mark.parametrize("timed", [False, True], ids=["coils", "timed"])
def test_link_recovers_from_fault_without_late_or_duplicate_pulses(timed, rtu, fault):
    for fault_delay_s in (0.1003, 0.1022, 0.1051, 0.1074):
        harness = EjectorHarness(timed, rtu)
        harness.transport.fault = fault
        harness.transport.fault_time_s = harness.clock.get_time_s() + fault_delay_s
        pulses, missed_pulses = harness.run_pulses(0.8, pulses_per_frame=2)
        timely_edges = {
            pulse: [
                rise_s for rise_s in harness.outputs.get_rise_times(pulse.valve) if -2e-4 < rise_s - pulse.open_s < 1e-3
            ]
            for pulse in pulses
        }
        assert max(map(len, timely_edges.values())) == 1
        assert sum(map(len, timely_edges.values())) == harness.count_rising_edges()
        assert all(timely_edges[pulse] for pulse in set(pulses) - set(missed_pulses))
        assert harness.ejector.fired_count + len(missed_pulses) == len(pulses)
        assert timely_edges[pulses[-1]]
        assert (harness.ejector.fault, harness.outputs.on - {FEEDER_PERMIT}) == (None, set())
        if fault in ALWAYS_REPORTED_FAULTS:
            assert any(harness.reported_faults)


@pytest.mark.parametrize(("drift", "percentile"), [(-1e-4, 99), (1e-4, 99), (3e-4, 80)])
def test_clock_sync_error_is_below_200_us_with_drift_jitter_and_wraparound(drift, percentile):
    harness = EjectorHarness(timed=True, drift=drift, jitter_s=0.002)
    pulses, missed_pulses = harness.run_pulses(20, pulses_per_frame=1)
    rise_times_s = sorted(time_s for valve, on, time_s in harness.outputs.edges if on and valve != FEEDER_PERMIT)
    errors_s = sorted(abs(rise_s - pulse.open_s) for rise_s, pulse in zip(rise_times_s, pulses, strict=True))
    assert not missed_pulses
    assert errors_s[len(errors_s) * percentile // 100] < 0.0002


def test_timed_controller_fires_2000_pulses_per_second_without_loss():
    harness = EjectorHarness(timed=True, jitter_s=0.002)
    pulses, missed_pulses = harness.run_pulses(2, pulses_per_frame=20)
    assert (harness.count_rising_edges(), missed_pulses) == (len(pulses), [])


@given(st.floats(0, 0.05))
def test_controller_watchdog_closes_every_valve_and_stops_the_feeder(stop_delay_s):
    harness = EjectorHarness(timed=True)
    now_s = harness.clock.get_time_s()
    harness.ejector.schedule_pulses([Pulse(3, now_s + 0.01, now_s + 0.24), Pulse(4, now_s + 0.145, now_s + 0.15)])
    harness.clock.sleep_until(now_s + 0.011 + stop_delay_s)
    host_stop_s = harness.clock.get_time_s()
    harness.device.run_until(host_stop_s)
    assert harness.outputs.on == {3, FEEDER_PERMIT}
    harness.device.run_until(host_stop_s + 5)
    assert not harness.outputs.on
    assert not harness.outputs.get_rise_times(4)
    assert harness.outputs.edges[-1][2] < host_stop_s + 0.1


def test_overlapping_pulses_cannot_exceed_the_maximum_on_time():
    harness = EjectorHarness(timed=True)
    now_s = harness.clock.get_time_s()
    pulses = [Pulse(0, now_s + 0.01 + index / 10, now_s + 0.16 + index / 10) for index in range(9)]
    harness.ejector.schedule_pulses(pulses)
    harness.clock.sleep_until(now_s + 1.5)
    edge_times_s = [time_s for valve, _, time_s in harness.outputs.edges if valve == 0]
    assert max(off_s - on_s for on_s, off_s in zip(edge_times_s[::2], edge_times_s[1::2], strict=True)) < 0.2501


def test_controller_with_too_few_valves_or_a_slow_link_is_rejected():
    with pytest.raises(DeviceError, match="not a Seedline controller of 9 valves"):
        EjectorHarness(timed=True, valve_count=9)
    with pytest.raises(DeviceError, match="too slow for a watchdog of 80 ms"):
        EjectorHarness(timed=True, jitter_s=0.03)


@given(st.binary(min_size=1, max_size=40), st.sampled_from([b"", b"\x10\x01\x00", b"\x10\x00\x10", b"\x03"]))
def test_firmware_replies_to_random_request_without_opening_a_valve(random_bytes, prefix):
    outputs = OutputRecorder()
    request = prefix + random_bytes
    reply = SimulatedTimedController(outputs.record_edge, 8, 0.0, 0).handle_request(request, 1.0)
    assert reply[0] & 0x7F == request[0] & 0x7F
    assert outputs.on <= {FEEDER_PERMIT}


def test_line_driver_reports_belt_speed_across_encoder_wraparound_and_a_brief_emergency_stop():
    clock = VirtualClock()
    module = FakeIoModule(OutputRecorder())
    wiring = Wiring(switches={"emergency_stop_ok": DiscreteInput(0)}, encoder=(0, 0.1))
    client = ModbusDevice(ModbusBus(FaultyTransport(module, clock, rtu=False), clock, rtu=False), 1)
    driver = LineDriver(client, clock, wiring)
    for poll_index in range(12):
        clock.sleep_until(1 + poll_index * 0.03)
        module.count = 65_000 + 600 * poll_index
        module.inputs = set() if poll_index == 4 else {0}
        driver.service_device(99)
    assert driver.build_report()[:4] == (False, True, False, pytest.approx(2000, rel=0.01))
    assert driver.build_report().emergency_stop_ok
