"""Connecting the pipeline's adaptation to a running machine: its alarm, its records and its saved correction."""

from seedline.edge.belt.pipeline.sorter import Sorter
from seedline.edge.records.lot_recorder import LotRecorder
from seedline.edge.supervision.alarms import ActiveAlarms, Alarm
from seedline.models.adaptation.correction import PhotometricCorrection

_MIN_RECORDED_CHANGE = 0.03  # in the logarithm of a gain; a smaller change is neither recorded nor saved
_MIN_RECORD_INTERVAL_S = 60.0
_MIN_REMOVAL_DROP_CHANGE = 0.002


class AdaptationMonitor:
    """Restores and records the photometric correction of `sorter`, and keeps the alarm for a mismatched feed."""

    def __init__(self, sorter: Sorter, lot_recorder: LotRecorder) -> None:
        self._sorter = sorter
        self._lot_recorder = lot_recorder
        self._recorded: PhotometricCorrection | None = None
        self._recorded_s = 0.0
        self._removal_drop = 0.0
        self.alarms: ActiveAlarms = {}
        if saved := lot_recorder.persistent_state.corrections.get(sorter.loaded_recipe.model_digest):
            sorter.restart_adaptation(saved)

    def check_feed(self) -> None:
        """Raise the alarm if the sorter has found a mismatch. It stays active until `restart_feed`."""
        if not self.alarms and (mismatch := self._sorter.feed_mismatch):
            self.alarms[Alarm.FEED_MISMATCH] = mismatch

    def restart_feed(self) -> None:
        """Clear the alarm and forget the seeds so far, because a person may have changed the feed or the light."""
        self.alarms.clear()
        self._sorter.restart_adaptation(self._sorter.correction)
        self.begin_run()

    def begin_run(self) -> None:
        """Make the next `record_adaptation` write its values, because a new run's records have none yet."""
        self._recorded = None
        self._removal_drop = 0.0

    def record_adaptation(self, now_s: float) -> None:
        """Record and save a correction that has settled or changed, and record the effect of a lowered threshold."""
        sorter = self._sorter
        if not sorter.has_adaptation_settled or sorter.feed_mismatch:
            return
        correction = sorter.correction
        if self._recorded is None or (
            correction.compute_distance(self._recorded) > _MIN_RECORDED_CHANGE
            and now_s >= self._recorded_s + _MIN_RECORD_INTERVAL_S
        ):
            self._recorded = correction
            self._recorded_s = now_s
            self._lot_recorder.record_correction(sorter.loaded_recipe.model_digest, correction)
        expected_removal = sorter.loaded_recipe.thresholds.expected_removal
        removal_drop = sorter.estimate_removal_drop()
        if expected_removal is not None and removal_drop > self._removal_drop + _MIN_REMOVAL_DROP_CHANGE:
            self._removal_drop = removal_drop
            self._lot_recorder.lower_expected_removal(expected_removal - removal_drop)
