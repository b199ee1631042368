"""The supervisor's state machine, with PackML's names and numbers. It is pure: no clock, device or mutable state."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import IntEnum

from seedline.edge.supervision.alarms import Alarm, AlarmReaction
from seedline.hardware.line_io import LineOutputs

_RECOVERY_DELAY_S = 1.0  # how long a fault must be absent before the machine resumes


class PackMlState(IntEnum):
    """A PackML state."""

    CLEARING = 1
    STOPPED = 2
    STARTING = 3
    IDLE = 4
    SUSPENDED = 5
    EXECUTE = 6
    STOPPING = 7
    ABORTING = 8
    ABORTED = 9
    HOLDING = 10
    HELD = 11
    UNHOLDING = 12
    SUSPENDING = 13
    UNSUSPENDING = 14
    RESETTING = 15
    COMPLETING = 16
    COMPLETED = 17


class PackMlCommand(IntEnum):
    """A PackML command."""

    RESET = 1
    START = 2
    STOP = 3
    HOLD = 4
    UNHOLD = 5
    SUSPEND = 6
    UNSUSPEND = 7
    ABORT = 8
    CLEAR = 9
    COMPLETE = 10


# The belt runs, but not the feeder.
SPIN_UP_STATES = frozenset({PackMlState.STARTING, PackMlState.UNHOLDING, PackMlState.UNSUSPENDING})
DRAINING_STATES = frozenset({PackMlState.STOPPING, PackMlState.COMPLETING, PackMlState.HOLDING, PackMlState.SUSPENDING})
ENDING_STATES = frozenset({PackMlState.STOPPING, PackMlState.COMPLETING})
AT_REST_STATES = frozenset({PackMlState.STOPPED, PackMlState.IDLE, PackMlState.COMPLETED, PackMlState.ABORTED})
_RUNNING_STATES = SPIN_UP_STATES | {PackMlState.EXECUTE}
_IN_LOT_STATES = _RUNNING_STATES | {
    PackMlState.HOLDING,
    PackMlState.HELD,
    PackMlState.SUSPENDING,
    PackMlState.SUSPENDED,
}
_ABORT_STATES = frozenset({PackMlState.ABORTING, PackMlState.ABORTED})

# For each command: the states in which it is accepted, and the state that it enters.
_COMMAND_TRANSITIONS: dict[PackMlCommand, tuple[frozenset[PackMlState], PackMlState]] = {
    PackMlCommand.RESET: (frozenset({PackMlState.STOPPED, PackMlState.COMPLETED}), PackMlState.RESETTING),
    PackMlCommand.START: (frozenset({PackMlState.IDLE}), PackMlState.STARTING),
    PackMlCommand.STOP: (
        frozenset(PackMlState) - _ABORT_STATES - {PackMlState.CLEARING, PackMlState.STOPPING, PackMlState.STOPPED},
        PackMlState.STOPPING,
    ),
    PackMlCommand.HOLD: (_IN_LOT_STATES, PackMlState.HOLDING),
    PackMlCommand.UNHOLD: (frozenset({PackMlState.HELD}), PackMlState.UNHOLDING),
    PackMlCommand.SUSPEND: (_RUNNING_STATES, PackMlState.SUSPENDING),
    PackMlCommand.UNSUSPEND: (frozenset({PackMlState.SUSPENDED}), PackMlState.UNSUSPENDING),
    PackMlCommand.ABORT: (frozenset(PackMlState) - _ABORT_STATES, PackMlState.ABORTING),
    PackMlCommand.CLEAR: (frozenset({PackMlState.ABORTED}), PackMlState.CLEARING),
    PackMlCommand.COMPLETE: (_IN_LOT_STATES, PackMlState.COMPLETING),
}
# For each transient state: the state that follows it.
_COMPLETION_TRANSITIONS = {
    PackMlState.CLEARING: PackMlState.STOPPED,
    PackMlState.RESETTING: PackMlState.IDLE,
    PackMlState.ABORTING: PackMlState.ABORTED,
    PackMlState.STOPPING: PackMlState.STOPPED,
    PackMlState.COMPLETING: PackMlState.COMPLETED,
    PackMlState.HOLDING: PackMlState.HELD,
    PackMlState.SUSPENDING: PackMlState.SUSPENDED,
} | dict.fromkeys(SPIN_UP_STATES, PackMlState.EXECUTE)


@dataclass(frozen=True, slots=True)
class SupervisorConfig:
    """The timing and fault limits of one station."""

    spin_up_s: float  # from starting the belt to starting the feeder
    drain_s: float  # from stopping the feeder to an empty belt
    has_diverter: bool
    max_fault_count: int
    fault_window_s: float
    fault_timeout_s: float


@dataclass(frozen=True, slots=True)
class SupervisorState:
    """The complete state of the supervisor."""

    state: PackMlState = PackMlState.STOPPED
    entered_s: float = 0.0
    is_commanded: bool = False  # entered by a command, so the machine does not resume automatically
    is_belt_empty: bool = True  # there is nothing to drain
    has_uninspected_seed: bool = False  # seed on the belt may have no verdict
    last_fault_s: float = 0.0  # when a fault was last active
    fault_times_s: tuple[float, ...] = ()
    latched_alarm: Alarm | None = None  # the cause of the abort


def get_rejection_reason(current: SupervisorState, command: PackMlCommand, alarms: Collection[Alarm]) -> str | None:
    """Return why `command` cannot be executed now, or None if it can. `alarms` are the active alarms."""
    if command is PackMlCommand.CLEAR and current.state is not PackMlState.ABORTED:
        return f"The machine is {current.state.name.lower()}, so there is nothing to reset."
    if current.state not in _COMMAND_TRANSITIONS[command][0]:
        return f"The machine is {current.state.name.lower()}, so it cannot {command.name.lower()}."
    if command is PackMlCommand.CLEAR and Alarm.EMERGENCY_STOP in alarms:
        return "The emergency stop is still pressed."
    if _COMMAND_TRANSITIONS[command][1] in SPIN_UP_STATES and Alarm.INTERLOCK_OPEN in alarms:
        return f"{Alarm.INTERLOCK_OPEN.cause} Close the cover first."
    if command is PackMlCommand.START and Alarm.CLEAN_OUT_DUE in alarms:
        return Alarm.CLEAN_OUT_DUE.format_message()
    return None


def apply_command(current: SupervisorState, command: PackMlCommand, now_s: float) -> SupervisorState:
    """Return the state after `command`, for which `get_rejection_reason` must have returned None."""
    if command is PackMlCommand.CLEAR:
        current = replace(current, latched_alarm=None, fault_times_s=())
    return _enter_state(replace(current, is_commanded=True), _COMMAND_TRANSITIONS[command][1], now_s)


def add_fault(current: SupervisorState, now_s: float, config: SupervisorConfig) -> SupervisorState:
    """Return the state with a fault at `now_s` added, and faults older than `config.fault_window_s` removed."""
    recent_faults_s = (fault_s for fault_s in current.fault_times_s if fault_s > now_s - config.fault_window_s)
    return replace(current, fault_times_s=(*recent_faults_s, now_s))


def advance_state(
    current: SupervisorState, alarms: Collection[Alarm], now_s: float, config: SupervisorConfig, *, busy: bool = False
) -> SupervisorState:
    """Return the state after at most one automatic transition. A draining state does not end while `busy` is set."""
    state = current.state
    reactions = {alarm.reaction for alarm in alarms}
    if Alarm.EMERGENCY_STOP in alarms and current.latched_alarm is not Alarm.EMERGENCY_STOP:
        current = replace(current, latched_alarm=Alarm.EMERGENCY_STOP)
        if state is not PackMlState.ABORTING:
            return _enter_state(current, PackMlState.ABORTING, now_s)
    if reactions & {AlarmReaction.HOLD, AlarmReaction.SUSPEND}:
        is_inspection_interrupted = any(alarm.interrupts_inspection for alarm in alarms)
        current = replace(
            current, last_fault_s=now_s, has_uninspected_seed=current.has_uninspected_seed or is_inspection_interrupted
        )

    if AlarmReaction.PAUSE in reactions and state in _IN_LOT_STATES:
        if state not in (PackMlState.HOLDING, PackMlState.HELD):
            return apply_command(current, PackMlCommand.HOLD, now_s)
        current = replace(current, is_commanded=True)
    if state in _RUNNING_STATES and AlarmReaction.HOLD in reactions:
        return _enter_state(replace(add_fault(current, now_s, config), is_commanded=False), PackMlState.HOLDING, now_s)
    if state in _RUNNING_STATES and AlarmReaction.SUSPEND in reactions:
        return _enter_state(replace(current, is_commanded=False), PackMlState.SUSPENDING, now_s)
    if state is PackMlState.HELD and not current.is_commanded:
        has_timed_out = AlarmReaction.HOLD in reactions and now_s > current.entered_s + config.fault_timeout_s
        if has_timed_out or len(current.fault_times_s) >= config.max_fault_count:
            return _enter_state(replace(current, latched_alarm=Alarm.FAULT_RECURS), PackMlState.ABORTING, now_s)
    if (
        state in (PackMlState.HELD, PackMlState.SUSPENDED)
        and not current.is_commanded
        and now_s > current.last_fault_s + _RECOVERY_DELAY_S
    ):
        return _enter_state(
            current, PackMlState.UNHOLDING if state is PackMlState.HELD else PackMlState.UNSUSPENDING, now_s
        )

    if state in SPIN_UP_STATES:
        duration_s = config.spin_up_s
    elif state in DRAINING_STATES and not current.is_belt_empty:
        duration_s = config.drain_s
    else:
        duration_s = 0.0
    if (
        state in _COMPLETION_TRANSITIONS
        and now_s >= current.entered_s + duration_s
        and not (busy and state in DRAINING_STATES)
    ):
        return _enter_state(current, _COMPLETION_TRANSITIONS[state], now_s)
    return current


def compute_outputs(current: SupervisorState, alarms: Collection[Alarm], config: SupervisorConfig) -> LineOutputs:
    """Return the line outputs for the current state and alarms.

    Uninspected seed is sent to the reject side by the diverter. Without a diverter, the belt stops instead.
    """
    state = current.state
    is_draining = state in DRAINING_STATES and not current.is_belt_empty
    has_fault = current.latched_alarm is not None or any(alarm.reaction is not AlarmReaction.WARN for alarm in alarms)
    return LineOutputs(
        feeder=state is PackMlState.EXECUTE,
        belt=state in _RUNNING_STATES or (is_draining and (config.has_diverter or not current.has_uninspected_seed)),
        diverter=state is PackMlState.EXECUTE or (is_draining and not current.has_uninspected_seed),
        green=state is PackMlState.EXECUTE,
        amber=not has_fault and (bool(alarms) or state not in AT_REST_STATES | {PackMlState.EXECUTE}),
        red=has_fault,
    )


def _enter_state(current: SupervisorState, state: PackMlState, now_s: float) -> SupervisorState:
    if state is PackMlState.EXECUTE:
        current = replace(current, is_belt_empty=False, has_uninspected_seed=False)
    elif state not in DRAINING_STATES:
        current = replace(current, is_belt_empty=True)
    return replace(current, state=state, entered_s=now_s)
