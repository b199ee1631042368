"""The alarms for failed, drifting and uneven illumination."""

from seedline.edge.belt.pipeline.light_meter import LightMeter
from seedline.edge.belt.pipeline.scene import BeltScene
from seedline.edge.supervision.alarms import ActiveAlarms, Alarm
from seedline.hardware.cameras.base import Frame

_LEVEL_CHECK_INTERVAL_S = 0.02
_DRIFT_THRESHOLD = 0.08  # as a fraction of the background model's light level, like the next two
_DRIFT_HYSTERESIS = 0.02
_FAILURE_THRESHOLD = 0.4
_UNEVENNESS_CHECK_INTERVAL_S = 0.25
_MAX_UNEVENNESS = 0.05
_MIN_UNEVEN_CHECKS = 12  # consecutive ones; seeds also darken a lane, but only briefly


class LightMonitor:
    """Compares the illumination of frames with the background model, and keeps the resulting `alarms`."""

    def __init__(self, scene: BeltScene) -> None:
        self._meter = LightMeter(scene.geometry, scene.background)
        self._level_checked_s = 0.0
        self._unevenness_checked_s = 0.0
        self._uneven_check_count = 0
        self.alarms: ActiveAlarms = {}

    @property
    def has_failed(self) -> bool:
        """Whether the light is too far from its reference level for sorting."""
        return Alarm.LIGHT_FAILED in self.alarms

    def check_frame(self, frame: Frame) -> None:
        """Run the checks that are due on `frame`, and update `alarms`."""
        if frame.exposed_s >= self._level_checked_s + _LEVEL_CHECK_INTERVAL_S:
            self._level_checked_s = frame.exposed_s
            level = self._meter.measure_light_level(frame.pixels)
            error = abs(level - 1)
            detail = f"The light level is {level:.0%}."
            hysteresis = _DRIFT_HYSTERESIS if Alarm.LIGHT_DRIFTING in self.alarms else 0.0
            is_drifting = _DRIFT_THRESHOLD - hysteresis < error <= _FAILURE_THRESHOLD
            self._set_alarm(Alarm.LIGHT_FAILED, detail, is_active=error > _FAILURE_THRESHOLD)
            self._set_alarm(Alarm.LIGHT_DRIFTING, detail, is_active=is_drifting)
        if frame.exposed_s >= self._unevenness_checked_s + _UNEVENNESS_CHECK_INTERVAL_S:
            self._unevenness_checked_s = frame.exposed_s
            is_uneven = self._meter.measure_unevenness(frame.pixels) > _MAX_UNEVENNESS
            self._uneven_check_count = self._uneven_check_count + 1 if is_uneven else 0
            self._set_alarm(Alarm.WINDOW_DUSTY, "", is_active=self._uneven_check_count >= _MIN_UNEVEN_CHECKS)

    def _set_alarm(self, alarm: Alarm, detail: str, *, is_active: bool) -> None:
        if is_active:
            self.alarms[alarm] = detail
        else:
            self.alarms.pop(alarm, None)
