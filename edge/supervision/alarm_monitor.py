"""The alarms that both stations share: line I/O conditions, and timed alarms with an off-delay."""

from seedline.edge.supervision.alarms import ActiveAlarms, Alarm, AlarmReaction
from seedline.hardware.line_io import LineIO

# Merges an intermittent alarm into one.
_ALARM_OFF_DELAY_S = {
    AlarmReaction.WARN: 5.0,
    AlarmReaction.HOLD: 0.5,
}


class IoAlarmMonitor:
    """Derives alarms from the line inputs, and holds each raised alarm active for its off-delay."""

    def __init__(self, io: LineIO | None) -> None:
        self._io = io
        self._timed_alarms: dict[Alarm, tuple[float, str]] = {}

    def raise_alarm(self, alarm: Alarm, detail: str, now_s: float) -> None:
        """Activate `alarm` from `now_s` until its off-delay has elapsed."""
        self._timed_alarms[alarm] = now_s + _ALARM_OFF_DELAY_S[alarm.reaction], detail

    def get_active_alarms(self, now_s: float) -> ActiveAlarms:
        """Return the timed alarms that have not expired, and those of the current inputs."""
        alarms: ActiveAlarms = {}
        if io := self._io:
            if io.fault:
                self.raise_alarm(Alarm.IO_LOST, io.fault, now_s)
            inputs = io.inputs
            conditions = {
                Alarm.EMERGENCY_STOP: not inputs.emergency_stop_ok,
                Alarm.AIR_LOW: not inputs.air_ok,
                Alarm.BIN_FULL: inputs.bin_full,
                Alarm.INTERLOCK_OPEN: not inputs.interlock_closed,
            }
            alarms = {alarm: "" for alarm, is_active in conditions.items() if is_active}
        self._timed_alarms = {alarm: entry for alarm, entry in self._timed_alarms.items() if entry[0] > now_s}
        return {alarm: detail for alarm, (_, detail) in self._timed_alarms.items()} | alarms
