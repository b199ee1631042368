"""Carrier stepping, and synchronization of the pocket register with the carrier's step counter."""

from collections.abc import Callable, Collection, Generator

from seedline.edge.records.interval_counts import Disposition
from seedline.edge.supervision.alarms import Alarm
from seedline.edge.tray.laser_control import run_task
from seedline.edge.tray.pocket_register import PocketRegister, PocketState
from seedline.edge.tray.sensor_controller import AlarmCallback
from seedline.hardware.clock import Clock
from seedline.hardware.tray_io import STEP_COUNT_MODULUS, StepTask, TaskStatus, TrayIO


class CarrierController:
    """Steps the carrier and tracks which pocket is at which position.

    `record_pocket` receives each pocket that passes the gate. `record_order_warning` receives the cause whenever the
    recorded order of accepted seeds may differ from the real one.
    """

    def __init__(
        self,
        gate_at: int,
        io: TrayIO,
        clock: Clock,
        *,
        raise_alarm: AlarmCallback,
        record_pocket: Callable[[PocketState, Disposition], None],
        record_order_warning: Callable[[str], None],
    ) -> None:
        self._io = io
        self._clock = clock
        self._raise_alarm = raise_alarm
        self._record_pocket = record_pocket
        self._record_order_warning = record_order_warning
        self.register = PocketRegister(gate_at)
        self.step_count = 0
        self.is_moving = False
        self.is_aligned = False  # it may be between two positions until a step has completed
        self._expected_count = io.inputs.step_count
        self._pending_step: StepTask | None = None  # a commanded step that may still complete
        self._gate_stayed_closed = True  # at the reject side since just before the carrier last moved

    def advance_step(self, sensor_names: Collection[str], *, feed: bool) -> Generator[None, None, None]:
        """Move one step, and accept the discharged pocket only if it passed at all of `sensor_names`."""
        task = StepTask(self._expected_count, feed, self.register.next_at_gate.is_acceptable(sensor_names))
        status = TaskStatus.INTERRUPTED
        self.is_moving = True
        try:
            status = yield from run_task(self._io, self._clock, task)
        finally:
            self.is_moving = False
            self._finalize_step(task, status)
            self.reconcile_position()

    def reconcile_position(self) -> None:
        """Update the register for counter increments that no completed step explains."""
        inputs = self._io.inputs
        extra_steps = self._unexpected_step_count
        self._gate_stayed_closed = inputs.gate_at_reject and (self._gate_stayed_closed or not extra_steps)
        if self.is_moving or not extra_steps:
            return
        self._expected_count = inputs.step_count
        pending = self._pending_step
        self._pending_step = None
        disposition: Disposition = "ejected" if self._gate_stayed_closed else "missed"
        self._invalidate_position()
        if pending:
            self._record_pocket(
                self.register.shift_pockets(fed=pending.feed), "ejected" if pending.accept else disposition
            )
            extra_steps -= 1
        if extra_steps:
            if self.register.has_seeds or not self._gate_stayed_closed:
                self._raise_alarm(Alarm.CARRIER_FAULT, f"Uncommanded steps: {extra_steps}.")
            for _ in range(min(extra_steps, len(self.register))):
                self._record_pocket(self.register.shift_pockets(fed=False), disposition)

    def reject_remaining_pockets(self) -> None:
        """Record every pocket on the carrier as ejected. The next run has no results for them, so it rejects them."""
        self._pending_step = self._pending_step and self._pending_step._replace(feed=False)
        for _ in range(len(self.register)):
            self._record_pocket(self.register.shift_pockets(fed=False), "ejected")

    @property
    def _unexpected_step_count(self) -> int:
        return (self._io.inputs.step_count - self._expected_count) % STEP_COUNT_MODULUS

    def _finalize_step(self, task: StepTask, status: TaskStatus) -> None:
        side = "accept" if task.accept else "reject"
        if status is TaskStatus.DONE:
            self._expected_count = (self._expected_count + 1) % STEP_COUNT_MODULUS
            self._pending_step = None
            self.is_aligned = True
            self.step_count += 1
            self._record_pocket(self.register.shift_pockets(fed=task.feed), "accepted" if task.accept else "ejected")
        elif status is TaskStatus.GATE_STUCK:
            self._raise_alarm(Alarm.GATE_STUCK, f"The gate did not reach the {side} side.")
        elif status is not TaskStatus.POSITION_MISMATCH:
            self._io.submit_task(None)
            self._pending_step = task
            self._invalidate_position()
            if status is TaskStatus.STALLED:
                self._raise_alarm(Alarm.CARRIER_FAULT, "The step did not complete within carrier.patience_s.")
            elif status is TaskStatus.GATE_MOVED:
                self._raise_alarm(Alarm.GATE_STUCK, f"The gate left the {side} side while a seed fell.")
            if task.accept:
                self._record_order_warning(
                    "The carrier overran" if self._unexpected_step_count > 1 else "A step was broken off"
                )

    def _invalidate_position(self) -> None:
        self.is_aligned = False
        self.register.invalidate_results()
