"""`seedline run`: sort one lot in real time, with live statistics in the terminal."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rich.live import Live

from seedline.edge.gateway.actions import MachineAction
from seedline.edge.gateway.messages import MachineRequest
from seedline.edge.machine import Machine
from seedline.edge.records.persistent_state import load_persistent_state, make_reset_required_error
from seedline.edge.request_handler import RequestHandler
from seedline.edge.service import AnyMachine, open_gateway, open_machine
from seedline.edge.settings.profile import AnyProfile
from seedline.edge.settings.recipe import Recipe
from seedline.edge.supervision.alarms import Alarm, AlarmReaction
from seedline.edge.supervision.state_machine import AT_REST_STATES, PackMlCommand
from seedline.edge.tray.machine import TrayMachine
from seedline.hardware.clock import MonotonicClock
from seedline.hardware.errors import DeviceError
from seedline.models.errors import WarningCallback
from seedline.models.io.output import open_json_output
from seedline.tools.console.backend.request_handler import ConsoleRequestHandler, run_loop_with_console
from seedline.tools.console.listener import open_listener
from seedline.tools.console.web.startup import serve_console
from seedline.tools.output.terminal import catch_stop_signals, console, print_warning
from seedline.tools.runners.run_formatting import format_run_result
from seedline.tools.runners.run_summary import (
    BeltRunResult,
    TrayRunResult,
    summarize_belt_run,
    summarize_tray_run,
)

# The detail of these alarms is the device's error message, which already has a cause and a remedy.
_DEVICE_MESSAGE_ALARMS = (Alarm.LINK_LOST, Alarm.IO_LOST, Alarm.CAMERA_LOST, Alarm.SENSOR_LOST)


@dataclass(frozen=True, slots=True)
class LotResult:
    """The outcome of sorting one lot live."""

    lot: str
    run: BeltRunResult | TrayRunResult
    fault: str | None  # the message of the fault that ended the run

    def to_json(self) -> dict[str, object]:
        """Return the object that `seedline run --json` writes."""
        return {"lot": self.lot, **self.run.to_json(), "fault": self.fault}

    def raise_if_faulted(self) -> None:
        """Raise `LotFaultError` if a fault ended the run."""
        if self.fault:
            raise LotFaultError(self)


class LotFaultError(DeviceError):
    """A fault ended a lot's run. `result` has the counts up to the fault."""

    def __init__(self, result: LotResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return self.result.fault or ""


def sort_lot(
    profile: AnyProfile,
    recipe: Recipe,
    lot: str | None,
    should_stop: Callable[[], bool],
    warn: WarningCallback,
    *,
    cleaned: bool = False,
    with_console: bool = False,
    with_display: bool = False,
) -> LotResult:
    """Sort until the input ends, the machine comes to rest or `should_stop` returns True.

    A fault before the lot starts raises `DeviceError`. A later one is returned in the result.
    """
    machine = None
    failure = None
    lot_name = ""
    try:
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(open_listener(profile)) if with_console else None
            recipe = apply_saved_good_loss(recipe, profile, warn)
            machine = stack.enter_context(open_machine(profile, recipe, MonotonicClock(), warn))
            gateway = stack.enter_context(open_gateway(profile, [partial(serve_console, listener)] if listener else []))
            if listener:
                handler: RequestHandler = ConsoleRequestHandler(machine, gateway, warn)
                console.print(f"The console is at {listener.url}")
            else:
                handler = RequestHandler(machine, warn)
            lot_name = _start_lot(machine, handler, lot, warn, cleaned=cleaned)
            if with_display:
                stack.enter_context(_open_live_display(machine))
            run_loop_with_console(
                machine, gateway, handler, lambda: should_stop() or machine.supervisor_state.state in AT_REST_STATES
            )
    except DeviceError as error:
        if not lot_name:
            raise
        failure = str(error)
    assert machine is not None
    if (fault := _describe_fault(machine)) and fault not in (failure or ""):
        failure = f"{fault} {failure}" if failure else fault
    return LotResult(lot_name, _summarize_run(machine), failure)


def run_lot(
    profile: AnyProfile,
    recipe: Recipe,
    json_path: Path | None,
    lot: str | None,
    *,
    cleaned: bool = False,
    with_console: bool = False,
) -> str:
    """Sort a lot for a command, until its input ends or a stop signal arrives, and return the lot's name.

    After a fault, the result is still printed and written to `json_path` before `LotFaultError` is raised.
    """
    with open_json_output(json_path) as write_json, catch_stop_signals() as should_stop:
        result = sort_lot(
            profile,
            recipe,
            lot,
            should_stop,
            print_warning,
            cleaned=cleaned,
            with_console=with_console,
            with_display=console.is_terminal,
        )
        write_json(result.to_json())
    console.print(format_run_result(result.run))
    result.raise_if_faulted()
    return result.lot


def apply_saved_good_loss(recipe: Recipe, profile: AnyProfile, warn: WarningCallback) -> Recipe:
    """Return `recipe` with the `good_loss` that was set at the console, and warn if that differs from the file."""
    effective = load_persistent_state(profile.records_directory).apply_good_loss_override(recipe)
    if effective.good_loss != recipe.good_loss:
        warn(f"good_loss is {effective.good_loss:g}, as set at the console. {recipe.path} has {recipe.good_loss:g}.")
    return effective


def _start_lot(
    machine: Machine, handler: RequestHandler, lot: str | None, warn: WarningCallback, *, cleaned: bool
) -> str:
    recorder = machine.lot_recorder
    latched_alarm = machine.supervisor_state.latched_alarm
    if latched_alarm is Alarm.EMERGENCY_STOP:
        raise make_reset_required_error(machine.profile, latched_alarm)
    if latched_alarm:  # a manual start counts as the reset that a recurring fault requires
        machine.execute_command(PackMlCommand.CLEAR)
    recorder.open_lot(lot, machine.recipe, machine.criteria)
    if cleaned:
        recorder.confirm_clean_out()
    elif machine.clean_out_due:
        warn(f"{Alarm.CLEAN_OUT_DUE.cause} The report will include a warning. After cleaning, run with --cleaned.")
        recorder.skip_clean_out()
    machine.poll_inputs()
    reply = handler.handle_request(MachineRequest(MachineAction.START, None, "command line"))
    if not reply.done:
        raise DeviceError(_describe_fault(machine) or reply.text)
    return recorder.lot or ""


def _describe_fault(machine: Machine) -> str | None:
    """Return the message of the latest fault, or None if no fault is active or latched."""
    if Alarm.FEED_MISMATCH in machine.alarms:
        return Alarm.FEED_MISMATCH.format_message(machine.alarms[Alarm.FEED_MISMATCH])
    has_fault = any(alarm.reaction in (AlarmReaction.HOLD, AlarmReaction.ABORT) for alarm in machine.alarms)
    if not (has_fault and machine.last_fault):
        return None
    alarm, detail = machine.last_fault
    return detail if alarm in _DEVICE_MESSAGE_ALARMS else alarm.format_message(detail)


def _summarize_run(machine: AnyMachine) -> BeltRunResult | TrayRunResult:
    return summarize_tray_run(machine) if isinstance(machine, TrayMachine) else summarize_belt_run(machine)


def _open_live_display(machine: AnyMachine) -> contextlib.AbstractContextManager[object]:
    """Show the statistics from a separate thread, so that a slow terminal cannot delay a frame."""
    return Live(
        console=console,
        transient=True,
        refresh_per_second=2,
        get_renderable=lambda: format_run_result(_summarize_run(machine)),
    )
