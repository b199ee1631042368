"""Control of a tray station's carrier, gate and lasers through one I/O module.

The driver executes one task at a time, each at most once, and interrupts it if a safety input or the command timeout
requires that. It runs in the link's process, so this works even if the sorter stalls or exits. The interlock must also
be hard-wired.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from seedline.hardware.clock import Clock
from seedline.hardware.line_io import COMMAND_TIMEOUT_S, LineDriver, LineInputs, LineIO, LineOutputs, Wiring
from seedline.hardware.links.driver_loop import DriverChannel, DriverHost, find_first_fault
from seedline.hardware.links.modbus import ModbusDevice

STEP_COUNT_MODULUS = 0x10000  # the step counter is one 16-bit register


class StepTask(NamedTuple):
    """A command to move the carrier by one step."""

    from_count: int  # the step is executed only if the step counter has this value
    feed: bool
    accept: bool  # whether to accept the pocket that this step discharges


class LaserTask(NamedTuple):
    """A command to keep one laser on until the next task."""

    laser: str  # the name of a field of `LineOutputs`


TrayTask = StepTask | LaserTask | None
TrayCommand = tuple[LineOutputs, int, TrayTask]  # the stack light, the task number and the task


class TaskStatus(Enum):
    """The state or outcome of a tray task."""

    IN_PROGRESS = auto()
    LASER_ON = auto()
    DONE = auto()
    GATE_STUCK = auto()  # the gate did not reach its side, so no step was made
    POSITION_MISMATCH = auto()  # the carrier had moved without a command, so no step was made
    GATE_MOVED = auto()  # the gate left its side while the seed fell
    STALLED = auto()
    INTERRUPTED = auto()


@dataclass(frozen=True, slots=True)
class CarrierMechanics:
    """The step coil and the timing of a carrier and its gate."""

    step_coil: int  # its rising edge starts one step
    pulse_s: float
    gate_s: float  # the gate's travel time to the accept side
    fall_s: float  # from a pocket's arrival until its seed is past the gate
    timeout_s: float  # for the gate's switch, and for a step


class TrayDriverReport(NamedTuple):
    """The driver's latest inputs and task status."""

    inputs: LineInputs
    task_number: int
    task_status: TaskStatus


class TrayIO(LineIO):
    """The sorter's interface to a `TrayDriver`."""

    def __init__(self, host: DriverHost, wiring: Wiring) -> None:
        self._lamps = LineOutputs()
        self._task_number = 0
        self.task: TrayTask = None
        self._tray_channel: DriverChannel[TrayCommand, TrayDriverReport] = DriverChannel(host, 0)
        super().__init__(host, 0, wiring)

    def set_outputs(self, outputs: LineOutputs) -> None:
        """Set the stack light from `outputs`, and ignore the other fields.

        Call this several times per second, or the driver interrupts the task after `COMMAND_TIMEOUT_S`.
        """
        self._lamps = LineOutputs(green=outputs.green, amber=outputs.amber, red=outputs.red)
        self._tray_channel.send_command((self._lamps, self._task_number, self.task))

    def submit_task(self, task: TrayTask) -> None:
        """Replace the current task with `task`. None switches the lasers off and releases the gate."""
        self.task = task
        self._task_number += 1
        self.set_outputs(self._lamps)

    @property
    def task_status(self) -> TaskStatus:
        """The status of the latest task, as acknowledged by the module at the last poll."""
        return self._report.task_status if self._report.task_number == self._task_number else TaskStatus.IN_PROGRESS

    def poll_inputs(self) -> None:
        """Update `inputs`, `fault` and `task_status` from the driver's reports since the last call."""
        if statuses := self._tray_channel.poll_status():
            self.fault = find_first_fault(statuses)
            self._report = statuses[-1].report
            self._apply_reports([status.report.inputs for status in statuses])


_TaskGenerator = Generator[None, None, TaskStatus]


class TrayDriver:
    """Executes tray tasks on a Modbus I/O module."""

    def __init__(self, device: ModbusDevice, clock: Clock, wiring: Wiring, mechanics: CarrierMechanics) -> None:
        # `LineDriver` does not own the step coil: its repeated writes could cause a second edge after a module reset.
        self._line = LineDriver(device, clock, wiring)
        self._device = device
        self._clock = clock
        self._mechanics = mechanics
        self._lamps = LineOutputs()
        self._task_outputs = self._lamps
        self._inputs = LineInputs()
        self._unreported = self._inputs
        self._task_number = 0
        self._running_task: _TaskGenerator | None = None
        self._task_status = TaskStatus.DONE
        self._last_command_s = 0.0
        self._pulsing = False
        self._stepping = False

    def initialize_device(self) -> None:
        """Discard any task, initialize the module with all outputs off, and read its inputs."""
        self.discard_pending()
        self._line.initialize_device()
        self._set_step_coil(on=False)
        self._check_safety_inputs()

    def submit_command(self, command: TrayCommand) -> None:
        """Accept (stack light, task number, task), and start the task if its number is new."""
        self._lamps, task_number, task = command
        self._last_command_s = self._clock.get_time_s()
        if task_number != self._task_number:
            self._end_task(TaskStatus.IN_PROGRESS)
            self._task_number = task_number
            self._running_task = self._execute_task(task)

    def service_device(self, link_needed_s: float) -> float:
        """Poll the module, advance the running task, write the outputs, and return the next service time."""
        if self._clock.get_time_s() > self._last_command_s + COMMAND_TIMEOUT_S:
            self.discard_pending()
        self._service_line_driver(link_needed_s)
        if self._running_task:
            try:
                next(self._running_task)
            except StopIteration as stop:
                self._end_task(stop.value)
        if self._pulsing and not self._stepping:
            self._set_step_coil(on=False)
        return self._service_line_driver(link_needed_s)

    def discard_pending(self) -> None:
        """Interrupt the running task and clear the requested outputs."""
        self._line.discard_pending()  # otherwise it would restore the laser and the gate on reconnection
        self._lamps = LineOutputs()
        if self._running_task:
            self._end_task(TaskStatus.INTERRUPTED)

    def enter_safe_state(self) -> None:
        """Switch every output off, including the step coil."""
        self._line.enter_safe_state()
        self._set_step_coil(on=False)

    def build_report(self) -> TrayDriverReport:
        """Return the task status and the inputs accumulated since the previous report."""
        inputs = self._inputs.merge_earlier(self._unreported)
        self._unreported = LineInputs()
        return TrayDriverReport(inputs, self._task_number, self._task_status)

    def _service_line_driver(self, link_needed_s: float) -> float:
        self._line.submit_command(
            self._task_outputs._replace(green=self._lamps.green, amber=self._lamps.amber, red=self._lamps.red)
        )
        wake_s = self._line.service_device(link_needed_s)
        return self._clock.get_time_s() if self._check_safety_inputs() else wake_s

    def _check_safety_inputs(self) -> bool:
        """Interrupt the running task if the inputs are unsafe, and return whether that happened.

        An open cover does not interrupt a step that has already begun.
        """
        inputs = self._line.build_report()
        self._inputs = inputs
        self._unreported = inputs.merge_earlier(self._unreported)
        is_safe = inputs.emergency_stop_ok and (inputs.interlock_closed or self._stepping)
        if is_interrupted := bool(self._running_task and not is_safe):
            self._end_task(TaskStatus.INTERRUPTED)
        return is_interrupted

    def _end_task(self, status: TaskStatus) -> None:
        self._running_task = None
        self._task_status = status
        self._task_outputs = LineOutputs()
        self._stepping = False

    def _execute_task(self, task: TrayTask) -> _TaskGenerator:
        """Execute `task`. `_task_outputs` is written to the module before each resumption."""
        if isinstance(task, StepTask):
            return (yield from self._execute_step(task))
        if task:
            self._task_outputs = LineOutputs(**{task.laser: True})
            self._task_status = TaskStatus.LASER_ON
            while True:
                yield
        return TaskStatus.DONE

    def _execute_step(self, step: StepTask) -> _TaskGenerator:
        mechanics = self._mechanics
        arrival_count = (step.from_count + 1) % STEP_COUNT_MODULUS

        def has_moved() -> bool:
            return self._inputs.step_count != step.from_count

        def is_gate_correct() -> bool:
            return self._inputs.gate_at_reject != step.accept

        def is_discharge_disturbed() -> bool:
            return self._inputs.step_count != arrival_count or not is_gate_correct()

        self._task_outputs = LineOutputs(feeder=step.feed, gate=step.accept)
        yield
        yield from self._wait_until(mechanics.gate_s if step.accept else 0.0, has_moved)
        if not (yield from self._wait_until(mechanics.timeout_s, lambda: is_gate_correct() or has_moved())):
            return TaskStatus.GATE_STUCK
        if has_moved():
            return TaskStatus.POSITION_MISMATCH
        self._stepping = True
        self._set_step_coil(on=True)
        yield from self._wait_until(mechanics.pulse_s, has_moved)
        self._set_step_coil(on=False)
        if not (yield from self._wait_until(mechanics.timeout_s, has_moved)):
            return TaskStatus.STALLED
        self._task_outputs = LineOutputs(gate=step.accept)
        if (yield from self._wait_until(mechanics.fall_s, is_discharge_disturbed)):
            return TaskStatus.INTERRUPTED if is_gate_correct() else TaskStatus.GATE_MOVED
        return TaskStatus.DONE

    def _wait_until(self, timeout_s: float, condition: Callable[[], bool]) -> Generator[None, None, bool]:
        """Yield until `condition` holds or `timeout_s` has elapsed, and return whether it holds."""
        deadline_s = self._clock.get_time_s() + timeout_s
        while not (is_met := condition()) and self._clock.get_time_s() < deadline_s:
            yield
        return is_met

    def _set_step_coil(self, *, on: bool) -> None:
        self._device.write_coils(self._mechanics.step_coil, [on])
        self._pulsing = on
