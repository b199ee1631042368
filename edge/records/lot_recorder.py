"""Recording of the open lot: its runs, counts and events, and the state that survives a restart."""

import json
import sqlite3
from collections import Counter
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

from seedline.edge.records.interval_counts import DISPOSITIONS, IntervalCounts
from seedline.edge.records.persistent_state import PersistentState
from seedline.edge.records.writer import RecordWriter, RowIncrement
from seedline.edge.settings.recipe import Recipe
from seedline.edge.settings.station import StationProfile
from seedline.hardware.clock import Clock
from seedline.models.adaptation.correction import PhotometricCorrection
from seedline.models.errors import InputError

_FINE_TIMELINE_S = 600
_COARSE_STEP_S = 10  # the timeline has 1 s rows for a run's first 10 minutes, then rows of this width
_MAX_LOT_NAME_LENGTH = 200
_MAX_GOOD_LOSS_OVERRIDES = 100
_MAX_SAVED_CORRECTIONS = 100


class SortingCriteria(NamedTuple):
    """The model and thresholds that seeds are sorted by, with their error rates on held-out data."""

    variety: str  # the accepted classes, as JSON
    runtime: str
    model: str
    model_digest: str
    expected_loss: float
    expected_removal: float | None
    effective_sample_sizes: tuple[float, float]
    crop_mm_per_px: float | None = None


class LotRecorder:
    """Tracks the open lot and its totals, and queues every change for the `RecordWriter`."""

    def __init__(self, writer: RecordWriter, clock: Clock, persistent_state: PersistentState) -> None:
        self._writer = writer
        self._clock = clock
        self.persistent_state = persistent_state
        self.lot: str | None = None
        self.lot_totals = Counter[str]()  # by disposition, and `blind_s`
        self.process_totals = Counter[str]()
        self._uninspected_s = 0.0  # since the last interval
        self._run_started_s: float | None = None

    def persist_state(self, **changes: Any) -> None:
        """Update the `PersistentState` fields named in `changes`, and queue a write if any value differs."""
        if any(getattr(self.persistent_state, name) != value for name, value in changes.items()):
            self.persistent_state = replace(self.persistent_state, **changes)
            self._writer.enqueue_persistent_state(self.persistent_state)

    def record_event(self, kind: str, text: str, code: int | None = None) -> None:
        """Record an event of the open lot at the current time. `code` is an alarm's code."""
        self._writer.enqueue_event(self._clock.get_wall_time_s(), self.lot, kind, text, code)

    def open_lot(self, name: str | None, recipe: Recipe, criteria: SortingCriteria) -> None:
        """Continue or begin the lot `name`, completing any other open lot.

        Without a name, generate one from the time.
        """
        name = name.strip() if name else self._generate_lot_name()
        if not (name and len(name) <= _MAX_LOT_NAME_LENGTH and name.isprintable()):
            raise InputError(f"A lot's name has 1 to {_MAX_LOT_NAME_LENGTH} printable characters.")
        variety, totals = self._writer.run_query(lambda database: _read_lot_totals(database, name), None) or (
            None,
            Counter[str](),
        )
        if variety not in (None, criteria.variety):
            raise InputError(
                f"Lot '{name}' is {', '.join(json.loads(variety))}, not this recipe's variety. Name a new lot."
            )
        if self.lot not in (None, name):
            self.complete_lot()
        self.lot = name
        self.lot_totals = totals
        values = name, self._clock.get_wall_time_s(), criteria.variety, recipe.thousand_seed_g
        statement = "INSERT INTO lots VALUES (?, ?, NULL, ?, ?) ON CONFLICT DO UPDATE SET completed = NULL"
        self._writer.enqueue_statement(
            f"{statement}, thousand_seed_g = coalesce(excluded.thousand_seed_g, thousand_seed_g)", name, values
        )
        self.persist_state(lot=name)

    def complete_lot(self) -> None:
        """Mark the open lot as completed, if there is one."""
        if self.lot:
            self._writer.enqueue_statement(
                "UPDATE lots SET completed = ? WHERE lot = ?", self.lot, (self._clock.get_wall_time_s(), self.lot)
            )
        self.lot = None
        self.persist_state(lot=None)

    def confirm_clean_out(self) -> None:
        """Record that the previous variety has been removed from the machine."""
        self._writer.enqueue_event(self._clock.get_wall_time_s(), self.lot, "clean-out", "confirmed")
        self.persist_state(variety=None, belt_loaded=False)

    def skip_clean_out(self) -> None:
        """Record, for the lot's report, that a due clean-out was not confirmed. Only `seedline run` does this."""
        self._writer.enqueue_increments(
            [RowIncrement("durations", (self.lot, "uncleaned", self.persistent_state.variety), (0.0,))]
        )
        self.persist_state(variety=None)

    def begin_run(self, profile: StationProfile, recipe: Recipe, criteria: SortingCriteria) -> None:
        """Begin a run, which lasts until the machine is at rest. A run without an end time was interrupted."""
        started_s = self._clock.get_wall_time_s()
        self._run_started_s = started_s
        files = (
            profile.path.name,
            profile.digest,
            recipe.path.name,
            recipe.digest,
            criteria.model,
            criteria.model_digest,
        )
        error_rates = criteria.expected_loss, criteria.expected_removal, *criteria.effective_sample_sizes
        values = self.lot, started_s, started_s, None, criteria.runtime, *files, *error_rates, criteria.crop_mm_per_px
        self._writer.enqueue_statement(f"REPLACE INTO runs VALUES ({', '.join('?' * len(values))})", started_s, values)  # noqa: S608
        self._writer.request_flush()

    def record_good_loss_change(self, profile: StationProfile, recipe: Recipe, criteria: SortingCriteria) -> None:
        """Persist `recipe.good_loss`, and begin a new run if one is active, because a run has one set of thresholds."""
        other_overrides = [
            item for item in self.persistent_state.good_loss_overrides.items() if item[0] != recipe.digest
        ]
        self.persist_state(
            good_loss_overrides=dict([*other_overrides[-_MAX_GOOD_LOSS_OVERRIDES:], (recipe.digest, recipe.good_loss)])
        )
        if self._run_started_s:
            self.end_run()
            self.begin_run(profile, recipe, criteria)

    def record_correction(self, model_digest: str, correction: PhotometricCorrection) -> None:
        """Record the photometric `correction` among the lot's changes, and save it for the model's next start."""
        self.record_event("change", f"color correction: {correction.format_summary()}")
        others = [item for item in self.persistent_state.corrections.items() if item[0] != model_digest]
        self.persist_state(corrections=dict([*others[-_MAX_SAVED_CORRECTIONS:], (model_digest, correction)]))

    def lower_expected_removal(self, removal: float) -> None:
        """Replace the current run's expected off-type removal, so that its purity estimate is not too high."""
        statement = "UPDATE runs SET off_type_removal = ? WHERE lot = ? AND started = ?"
        self._writer.enqueue_statement(statement, self._run_started_s, (removal, self.lot, self._run_started_s))

    def end_run(self) -> None:
        """Record the current run's end time."""
        self._update_run_timestamp("ended")
        self._run_started_s = None
        self._writer.request_flush()

    def add_uninspected_time(self, cause: str, duration_s: float) -> None:
        """Add `duration_s` to the time in which seed may have reached the accept bin without a verdict."""
        if self.lot:
            self._writer.enqueue_increments([RowIncrement("durations", (self.lot, "blind", cause), (duration_s,))])
            self._uninspected_s += duration_s

    def record_order_uncertainty(self, cause: str) -> None:
        """Record that a tray station's accept bin may not hold exactly the seeds that are recorded as accepted."""
        if self.lot:
            self._writer.enqueue_increments([RowIncrement("durations", (self.lot, "disorder", cause), (0.0,))])

    def record_interval(self, interval: IntervalCounts) -> None:
        """Add `interval` to the lot's counts and timeline. It is ignored outside a run."""
        if not (self.lot and self._run_started_s):
            return
        lot = self.lot
        wall_s = self._clock.get_wall_time_s()
        step_s = 1 if wall_s < self._run_started_s + _FINE_TIMELINE_S else _COARSE_STEP_S
        amounts = (
            *(interval.count_seeds(disposition=disposition) for disposition in DISPOSITIONS),
            self._uninspected_s,
        )
        increments = [
            RowIncrement("timeline", (lot, int(wall_s // step_s * step_s)), amounts),
            RowIncrement("durations", (lot, "feeding", ""), (interval.feeding_s,)),
        ]
        for table, counts in (("counts", interval.counts), ("lanes", interval.lanes), ("sizes", interval.sizes)):
            increments += [RowIncrement(table, (lot, *key), (count,)) for key, count in counts.items()]
        self._writer.enqueue_gate_events(
            lot, sum(self.lot_totals[disposition] for disposition in DISPOSITIONS) + 1, interval.gate_events
        )
        for totals in (self.lot_totals, self.process_totals):
            totals.update(dict(zip((*DISPOSITIONS, "blind_s"), amounts, strict=True)))
        self._uninspected_s = 0.0
        self._writer.enqueue_increments(increments)
        self._writer.enqueue_samples(lot, interval.samples)
        self._update_run_timestamp("last_seen")
        self._writer.request_flush()

    def _update_run_timestamp(self, column: str) -> None:
        statement = f"UPDATE runs SET {column} = ? WHERE lot = ? AND started = ?"  # noqa: S608
        self._writer.enqueue_statement(
            statement, self._run_started_s, (self._clock.get_wall_time_s(), self.lot, self._run_started_s)
        )

    def _generate_lot_name(self) -> str:
        base_name = datetime.fromtimestamp(self._clock.get_wall_time_s()).astimezone().strftime("%Y-%m-%d-%H%M%S")
        query = "SELECT count(*) FROM lots WHERE lot = ?1 OR lot LIKE ?1 || '-%'"
        existing_count = self._writer.run_query(lambda database: database.execute(query, (base_name,)).fetchone()[0], 0)
        return f"{base_name}-{existing_count + 1}" if existing_count else base_name


def _read_lot_totals(database: sqlite3.Connection, lot: str) -> tuple[str | None, Counter[str]]:
    """Return the variety and totals of `lot`. The variety is None for a new lot."""
    variety = database.execute("SELECT variety FROM lots WHERE lot = ?", (lot,)).fetchone()
    totals = database.execute(
        "SELECT fate, sum(seeds) FROM counts WHERE lot = ?1 GROUP BY fate "
        "UNION SELECT 'blind_s', total(seconds) FROM durations WHERE lot = ?1 AND kind = 'blind'",
        (lot,),
    )
    return variety and variety[0], Counter(dict(totals.fetchall()))
