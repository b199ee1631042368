"""`seedline serve`: run a machine as a service.

The gateway process stays up while the machine is being opened, is closed for a service task, or cannot be opened.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from seedline.edge import systemd
from seedline.edge.devices.process_lock import acquire_process_lock
from seedline.edge.gateway.actions import TASK_TITLES, MachineAction
from seedline.edge.gateway.messages import STATUS_TOPIC, MachineReply, MachineRequest
from seedline.edge.gateway.process import GatewayProcess
from seedline.edge.machine import Machine
from seedline.edge.records.persistent_state import load_persistent_state
from seedline.edge.request_handler import RequestHandler
from seedline.edge.service import open_gateway, open_machine, resume_lot
from seedline.edge.settings.profile import load_profile
from seedline.edge.settings.recipe import Recipe
from seedline.edge.settings.services import PartialProfile
from seedline.edge.settings.yaml_loader import load_document
from seedline.hardware.clock import MonotonicClock
from seedline.models.errors import InputError
from seedline.models.model_file import ModelCard, read_model
from seedline.tools.console.backend.maintenance import EXPECTED_ERRORS, MaintenanceController
from seedline.tools.console.backend.request_handler import ConsoleRequestHandler, run_loop_with_console
from seedline.tools.console.listener import open_listener
from seedline.tools.console.messages import UnavailableStatus
from seedline.tools.console.web.startup import serve_console
from seedline.tools.output.terminal import catch_stop_signals, console, print_warning
from seedline.tools.runners.live import apply_saved_good_loss

_MAX_DISTINCT_WARNINGS = 100
_ACTIONS_ALLOWED_EARLY = frozenset({MachineAction.STATUS, MachineAction.STOP, *TASK_TITLES})


def serve_machine(
    profile_path: Path,
    recipe_path: Path,
    on_console: Callable[[str], object] = lambda _: None,
    initial_requests: Sequence[MachineRequest] = (),
) -> None:
    """Open the machine in the Stopped state, execute `initial_requests`, and serve requests until a stop signal.

    `on_console` is called with the console's URL once it is listening.
    """
    profile = PartialProfile.from_file(profile_path)
    load_document(recipe_path, Recipe)  # an invalid argument fails immediately, and is not retried
    with contextlib.ExitStack() as stack:
        should_stop = stack.enter_context(catch_stop_signals())
        with acquire_process_lock(profile.lock_name):  # protects a running machine's control socket
            listener = stack.enter_context(open_listener(profile)) if profile.console.enabled else None
            gateway = stack.enter_context(open_gateway(profile, [partial(serve_console, listener)] if listener else []))
        if listener:
            console.print(f"The console is at {listener.url}")
            on_console(listener.url)
        _MachineDaemon(profile, recipe_path, gateway, should_stop, initial_requests).run_until_stopped()


class _MachineDaemon:
    """Opens and runs the machine, closes it for service tasks, and retries if it cannot be opened."""

    def __init__(
        self,
        profile: PartialProfile,
        recipe_path: Path,
        gateway: GatewayProcess,
        should_stop: Callable[[], bool],
        initial_requests: Sequence[MachineRequest],
    ) -> None:
        self._profile = profile
        self._default_recipe_path = recipe_path
        self._gateway = gateway
        self._should_stop = should_stop
        self._maintenance = MaintenanceController(profile, gateway, should_stop)
        self._initial_requests = list(initial_requests)
        self._active_recipe_path = recipe_path
        self._was_serviced = False
        self._printed_warnings: set[str] = set()  # since the machine was last open

    def run_until_stopped(self) -> None:
        while not self._should_stop():
            with contextlib.ExitStack() as stack:
                try:
                    machine, handler = self._open_machine(stack)
                except EXPECTED_ERRORS as error:
                    if not self._profile.console.enabled:
                        raise
                    stack.close()
                    self._warn_once(f"The machine cannot be opened, and will be tried again. {error}")
                    task = self._maintenance.wait_for_retry(str(error))
                else:
                    if not (task := self._run_machine(machine, handler)):
                        return
            if task and not self._should_stop():
                self._was_serviced = True
                self._maintenance.supervise_task(task, self._active_recipe_path)
                self._gateway.publish_message(UnavailableStatus.TOPIC, UnavailableStatus("opening"))

    def _open_machine(self, stack: contextlib.ExitStack) -> tuple[Machine, RequestHandler]:
        """Open the machine from freshly read files, which a calibration or a person may have corrected."""
        systemd.extend_timeout()
        recipe = self._read_recipe()
        self._active_recipe_path = recipe.path
        profile = load_profile(self._profile.path)
        if profile.lock_name != self._profile.lock_name:
            raise profile.make_error(
                "records.folder", "the directory has changed since the service started. Restart the service."
            )
        recipe = apply_saved_good_loss(recipe, profile, self._warn_once)
        machine = stack.enter_context(open_machine(profile, recipe, MonotonicClock(), self._warn_once))
        if self._profile.console.enabled:
            return machine, ConsoleRequestHandler(machine, self._gateway, print_warning, serviceable=True)
        return machine, RequestHandler(machine, print_warning)

    def _read_recipe(self) -> Recipe:
        """Return the recipe that was last selected if it is still valid, and otherwise the command line's."""
        if selected_path := load_persistent_state(self._profile.records_directory).recipe_path:
            try:
                recipe = load_document(Path(selected_path), Recipe)
                for criterion in recipe.criteria:
                    classes = read_model(criterion.model, ModelCard).card.classes
                    recipe.find_accepted_indices(classes, criterion.model.name, criterion)
                return recipe
            except InputError as error:
                self._warn_once(
                    f"The recipe that was last active cannot be read, so {self._default_recipe_path} is used. {error}"
                )
        return load_document(self._default_recipe_path, Recipe)

    def _warn_once(self, message: str) -> None:
        """Print `message` unless it was already printed. Retries can repeat the same error for days."""
        if message not in self._printed_warnings and len(self._printed_warnings) < _MAX_DISTINCT_WARNINGS:
            self._printed_warnings.add(message)
            print_warning(message)

    def _run_machine(self, machine: Machine, handler: RequestHandler) -> MachineRequest | None:
        """Run the loop. Return the service task that ended it, or None if the service is stopping."""
        self._printed_warnings.clear()
        if self._was_serviced:  # an earlier crash must not restart the belt while a technician is at it
            machine.lot_recorder.persist_state(running_boot_id=None)
        resume_lot(machine, handler)
        while self._initial_requests:
            handler.handle_request(self._initial_requests.pop(0))
        self._answer_early_requests(machine, handler)
        state = machine.supervisor_state.state.name.capitalize()
        runtime = machine.criteria.runtime
        console.print(f"{state}, with {machine.recipe.path.name} on {runtime}.")
        if task := run_loop_with_console(machine, self._gateway, handler, self._should_stop):
            self._active_recipe_path = machine.recipe.path
            self._gateway.publish_message(UnavailableStatus.TOPIC, UnavailableStatus("service"))
            self._gateway.publish_message(STATUS_TOPIC, None)
        return task

    def _answer_early_requests(self, machine: Machine, handler: RequestHandler) -> None:
        """Publish the first status, and reject the requests that arrived before it and could move the machine.

        The sender of an early start may have stopped waiting and be at the machine by now. The queue is drained before
        the status is published, so that a request sent in response to that status is not treated as early.
        """
        early_requests = list(iter(self._gateway.poll_request, None))
        self._gateway.publish_message(STATUS_TOPIC, machine.get_status())
        for request_id, request in early_requests:
            if request.action in _ACTIONS_ALLOWED_EARLY:
                reply = handler.handle_request(request)
            else:
                reply = MachineReply(False, "The machine was not ready. Try again.")
            self._gateway.send_reply(request_id, reply)
