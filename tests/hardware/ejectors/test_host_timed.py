import pytest
from hypothesis import given
from hypothesis import strategies as st

from seedline.hardware.clock import VirtualClock
from seedline.hardware.ejectors.ejector import Pulse
from seedline.hardware.ejectors.host_timed import HostTimedDriver


class RecordingBank:
    """An output bank with its driver. It records each state change, behind a link with the given round trip."""

    def __init__(self, round_trip_s=0.0):
        self.clock = VirtualClock()
        self.round_trip_s = round_trip_s
        self.changes = [(0.0, set())]
        self.driver = HostTimedDriver(self, self.clock, min_pulse_s=0.0015)
        self.driver.initialize_device()
        self.timing = self.driver.build_report().timing

    def set_open_valves(self, open_valves):
        self.changes.append((round(self.clock.get_time_s() + self.round_trip_s / 2, 6), set(open_valves)))
        self.send_heartbeat()

    def send_heartbeat(self):
        self.clock.sleep_until(self.clock.get_time_s() + self.round_trip_s)

    reset_outputs = send_heartbeat

    def run_pulses(self, pulses, start_s=0.0):
        self.driver.submit_command(pulses)
        self.clock.sleep_until(start_s)
        while self.clock.get_time_s() < 1.1:
            self.clock.sleep_until(self.driver.service_device(2) + 1e-9)
        return self.changes[1:]


def test_writes_are_sent_early_by_the_link_delay():
    bank = RecordingBank(round_trip_s=0.0008)
    assert bank.timing.lead_time_s == pytest.approx(0.0008)
    assert bank.run_pulses([Pulse(3, 1.0, 1.002)]) == [(1.0, {3}), (1.002, set())]


def test_overlapping_and_adjacent_pulses_keep_the_valve_open():
    pulses = [Pulse(1, 1.0, 1.004), Pulse(1, 1.001, 1.003), Pulse(1, 1.004, 1.006)]
    assert RecordingBank().run_pulses(pulses) == [(1.0, {1}), (1.006, set())]


def test_after_a_stall_late_pulses_are_dropped_and_others_keep_the_minimum_length():
    bank = RecordingBank()
    changes = bank.run_pulses([Pulse(1, 0.9, 0.902), Pulse(2, 0.9985, 1.0005), Pulse(3, 0.9992, 1.0012)], start_s=1.0)
    assert changes == [(1.0, {3}), (1.0015, set())]
    report = bank.driver.build_report()
    assert (report.fired_count, [pulse.valve for pulse in report.missed_pulses]) == (1, [1, 2])


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1000, 1040), st.integers(2, 6)), max_size=20))
def test_valves_are_open_exactly_during_their_pulses(intervals_ms):
    bank = RecordingBank()
    bank.run_pulses([Pulse(valve, start / 1e3, (start + length) / 1e3) for valve, start, length in intervals_ms])
    for time_ms in range(999, 1050):
        open_valves = [valves for time_s, valves in bank.changes if time_s <= (time_ms + 0.5) / 1e3][-1]
        assert open_valves == {valve for valve, start, length in intervals_ms if start <= time_ms < start + length}
