"""Execution of the requests that operators, the command line and a PLC send to a running machine."""

from collections.abc import Callable
from pathlib import Path

from seedline.edge import systemd
from seedline.edge.gateway.actions import MachineAction
from seedline.edge.gateway.messages import PLC_REQUESTER, MachineReply, MachineRequest
from seedline.edge.machine import Machine
from seedline.edge.settings.recipe import Recipe
from seedline.edge.settings.yaml_loader import load_document
from seedline.edge.supervision.alarms import Alarm
from seedline.edge.supervision.state_machine import AT_REST_STATES, ENDING_STATES, PackMlCommand, PackMlState
from seedline.hardware.errors import DeviceError
from seedline.models.errors import InferenceError, InputError, WarningCallback

_PACKML_COMMANDS = {
    MachineAction.STOP: PackMlCommand.STOP,
    MachineAction.HOLD: PackMlCommand.HOLD,
    MachineAction.UNHOLD: PackMlCommand.UNHOLD,
    MachineAction.ABORT: PackMlCommand.ABORT,
    MachineAction.RESET: PackMlCommand.CLEAR,
}


class RequestHandler:
    """Executes requests on a machine, and records each successful one that changes something."""

    def __init__(self, machine: Machine, warn: WarningCallback) -> None:
        self._machine = machine
        self._warn = warn
        self._handlers: dict[MachineAction, Callable[[MachineRequest], str | None]] = {
            **dict.fromkeys(_PACKML_COMMANDS, self._execute_mapped_command),
            MachineAction.START: self._start_machine,
            MachineAction.COMPLETE: self._complete_lot,
            MachineAction.PACKML_COMMAND: lambda request: self._execute_command(
                request.get_argument(PackMlCommand), request
            ),
            MachineAction.OPEN_LOT: self._open_lot,
            MachineAction.LOAD_RECIPE: lambda request: self._change_recipe(request.get_argument(Path)),
            MachineAction.LOAD_LISTED_RECIPE: self._change_to_listed_recipe,
            MachineAction.CONFIRM_CLEAN_OUT: self._confirm_clean_out,
            MachineAction.SAVE_FLIGHT_RECORDING: self._save_flight_recording,
        }

    def handle_request(self, request: MachineRequest) -> MachineReply:
        """Execute `request`. An input, device or inference error becomes a failed reply."""
        if request.action is MachineAction.STATUS:
            return MachineReply(True, "")
        if request.action not in self._handlers:
            return MachineReply(False, f"There is no action '{request.action.value}'.")
        try:
            text = self._handlers[request.action](request)
        except (InputError, DeviceError, InferenceError) as error:
            return MachineReply(False, str(error))
        self._machine.lot_recorder.record_event("change", request.format_event())
        return MachineReply(True, text or "")

    def _require_at_rest(self, operation: str) -> None:
        """Raise InputError, naming `operation`, unless the machine is at rest."""
        if self._machine.supervisor_state.state in ENDING_STATES:
            raise InputError(f"The machine is still running empty. Let it stop before {operation}.")
        if self._machine.supervisor_state.state not in AT_REST_STATES:
            raise InputError(f"Stop the machine before {operation}.")

    def _install_recipe(self, recipe: Recipe) -> None:
        """Load `recipe` with its saved `good_loss`. If that fails, the previous recipe stays active."""
        systemd.extend_timeout()
        persistent_state = self._machine.lot_recorder.persistent_state
        self._machine.load_recipe(persistent_state.apply_good_loss_override(recipe), self._warn)

    def _execute_command(self, command: PackMlCommand, request: MachineRequest) -> None:
        is_emergency_stop = self._machine.supervisor_state.latched_alarm is Alarm.EMERGENCY_STOP
        if command is PackMlCommand.CLEAR and request.requester == PLC_REQUESTER and is_emergency_stop:
            raise InputError("A person must reset an emergency stop.")
        if rejection_reason := self._machine.execute_command(command):
            raise InputError(rejection_reason)

    def _execute_mapped_command(self, request: MachineRequest) -> None:
        self._execute_command(_PACKML_COMMANDS[request.action], request)

    def _start_machine(self, request: MachineRequest) -> None:
        if self._machine.supervisor_state.state in (PackMlState.STOPPED, PackMlState.COMPLETED):
            self._execute_command(PackMlCommand.RESET, request)
        self._execute_command(PackMlCommand.START, request)

    def _complete_lot(self, request: MachineRequest) -> None:
        if self._machine.supervisor_state.state in AT_REST_STATES:
            self._machine.lot_recorder.complete_lot()
        else:
            self._execute_command(PackMlCommand.COMPLETE, request)

    def _open_lot(self, request: MachineRequest) -> None:
        self._require_at_rest("changing the lot")
        name = None if request.argument is None else request.get_argument(str)
        self._machine.lot_recorder.open_lot(name, self._machine.recipe, self._machine.criteria)

    def _change_to_listed_recipe(self, request: MachineRequest) -> str | None:
        number = request.get_argument(int)
        paths = self._machine.profile.recipes
        if not 1 <= number <= len(paths):
            raise InputError(f"The profile lists no recipe number {number}.")
        return self._change_recipe(paths[number - 1])

    def _change_recipe(self, path: Path) -> str | None:
        machine = self._machine
        self._require_at_rest("changing the recipe")
        self._install_recipe(load_document(path, Recipe))
        machine.lot_recorder.complete_lot()
        machine.lot_recorder.persist_state(recipe_path=str(path.resolve()))
        return Alarm.CLEAN_OUT_DUE.format_message() if machine.clean_out_due else None

    def _confirm_clean_out(self, _: MachineRequest) -> None:
        self._require_at_rest("cleaning it out")
        self._machine.lot_recorder.confirm_clean_out()

    def _save_flight_recording(self, _: MachineRequest) -> str:
        if not (directory := self._machine.save_flight_recording("asked")):  # the suffix of the directory's name
            raise InputError("There are no sorted frames to save yet.")
        return f"Saving the latest frames to {directory}."
