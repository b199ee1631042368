"""A line that is behind misses thousands of pulses a second. Recording them must not keep it behind."""

import numpy as np

from seedline.edge.belt.accounting import DispositionTracker, EjectionConditions
from seedline.edge.belt.alarm_monitor import ProductAlarmMonitor
from seedline.edge.belt.pipeline.verdicts import TrackedSeed, Verdict
from seedline.edge.records.interval_counts import IntervalCounts
from seedline.edge.settings.devices import ValveSettings
from seedline.edge.supervision.alarms import Alarm
from seedline.hardware.ejectors.ejector import Pulse
from seedline.models.decision import VerdictReason

RUNNING = EjectionConditions(0.0, is_diverted=False, no_air=False)


def make_unclassified_verdict(pulse):
    seed = TrackedSeed(
        2.0, pulse.open_s, 3000.0, 0.0, 14.0, -1.0, 1.0, -4.0, 4.0, 8.0, 2.0, is_touching=False, reject_reason=None
    )
    return Verdict(seed, "", 0.0, VerdictReason.UNCLASSIFIED, np.empty(0), [pulse])


def test_tick_cost_is_independent_of_missed_pulse_backlog():
    accesses = []

    class InstrumentedPulse(Pulse):
        @property
        def close_s(self):
            accesses.append(self)
            return self[2]

    tracker = DispositionTracker(4.0, 12)
    for tick in range(1500):
        pulses = [InstrumentedPulse(valve, tick / 100, tick / 100 + 0.002) for valve in range(10)]
        tracker.add_verdicts([make_unclassified_verdict(pulse) for pulse in pulses])
        tracker.record_conditions(RUNNING, pulses[1:])
        tracker.finalize_seeds(tick / 100 + 0.005)
    assert (
        tracker.interval_counts.count_seeds(disposition="ejected"),
        tracker.interval_counts.count_seeds(disposition="missed"),
    ) == (1500, 13_500)
    assert len(accesses) < 2 * 13_500


def test_unclassified_and_missed_seed_counts_once_in_alarm():
    interval = IntervalCounts()
    interval.counts.update({("", "unjudged", "missed"): 600, ("wheat", "good", "accepted"): 400})
    monitor = ProductAlarmMonitor(ValveSettings(valves=8, pitch_mm=4, distance_mm=160), 0.5, 0.1)
    assert monitor.evaluate_interval(interval, is_lagging=True)[Alarm.OVERFEEDING].startswith(
        "60% of the seeds were not classified"
    )
