"""Output refresh and emergency-stop latching outside a lot."""

from types import SimpleNamespace

import pytest

from seedline.edge.supervision.alarms import Alarm
from seedline.edge.supervision.maintenance_guard import MaintenanceGuard
from seedline.edge.supervision.output_refresher import OUTPUT_REFRESH_INTERVAL_S
from seedline.hardware.clock import VirtualClock
from seedline.hardware.line_io import LineOutputs


class FakeLineIo:
    def __init__(self, ok_before_poll=True, ok_after_poll=True):
        self.inputs = SimpleNamespace(emergency_stop_ok=ok_before_poll)
        self.writes = []
        self._ok_after_poll = ok_after_poll

    def poll_inputs(self):
        self.inputs = SimpleNamespace(emergency_stop_ok=self._ok_after_poll)

    def set_outputs(self, outputs):
        self.writes.append(outputs)


def test_outputs_are_written_on_change_and_after_refresh_interval():
    io = FakeLineIo()
    clock = VirtualClock()
    guard = MaintenanceGuard(io, clock, print)
    guard.refresh_outputs()
    guard.refresh_outputs(LineOutputs(belt=True))
    guard.refresh_outputs()
    assert io.writes == [LineOutputs(), LineOutputs(belt=True)]
    clock.sleep_until(clock.get_time_s() + 1.1 * OUTPUT_REFRESH_INTERVAL_S)
    guard.refresh_outputs()
    assert io.writes[2:] == [LineOutputs(belt=True)]


@pytest.mark.parametrize(
    ("ok_before_poll", "ok_after_poll", "expected"), [(True, True, False), (True, False, True), (False, True, True)]
)
def test_poll_reports_emergency_stop_before_or_after_it(ok_before_poll, ok_after_poll, expected):
    guard = MaintenanceGuard(FakeLineIo(ok_before_poll, ok_after_poll), VirtualClock(), print)
    assert guard.poll_inputs() is expected


def test_emergency_stop_is_persisted_once():
    latched = []
    guard = MaintenanceGuard(None, VirtualClock(), latched.append)
    guard.latch_emergency_stop()
    guard.latch_emergency_stop()
    assert latched == [Alarm.EMERGENCY_STOP]
