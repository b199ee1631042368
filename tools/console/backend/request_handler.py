"""Handling of the console's requests in the sorter process."""

from collections.abc import Callable

from seedline.edge.gateway.actions import TASK_TITLES, MachineAction
from seedline.edge.gateway.messages import MachineReply, MachineRequest
from seedline.edge.gateway.process import GatewayProcess
from seedline.edge.machine import Machine
from seedline.edge.request_handler import RequestHandler
from seedline.edge.service import AnyMachine, run_loop
from seedline.edge.settings.recipe import Recipe
from seedline.edge.supervision.alarms import Alarm
from seedline.edge.tray.machine import TrayMachine
from seedline.models.errors import InputError, WarningCallback
from seedline.tools.console import recipes
from seedline.tools.console.backend.live_view import BeltLiveViewPublisher, TrayLiveViewPublisher
from seedline.tools.console.messages import (
    EMERGENCY_STOP_LATCHED_MESSAGE,
    RecipeOptions,
    SensitivityPreset,
)


class ConsoleRequestHandler(RequestHandler):
    """Adds the live view, the sensitivity control and service tasks to `RequestHandler`."""

    def __init__(
        self, machine: AnyMachine, gateway: GatewayProcess, warn: WarningCallback, *, serviceable: bool = False
    ) -> None:
        super().__init__(machine, warn)
        self._gateway = gateway
        self._serviceable = serviceable
        self.live_view = (
            TrayLiveViewPublisher(machine, gateway)
            if isinstance(machine, TrayMachine)
            else BeltLiveViewPublisher(machine, gateway)
        )
        self.pending_task: MachineRequest | None = None  # the loop ends so that this task can run
        self._handlers[MachineAction.SET_GOOD_LOSS] = self._set_sensitivity
        self._handlers |= dict.fromkeys(TASK_TITLES, self._accept_task)
        self._criteria_by_good_loss = machine.prepare_good_losses(recipes.list_good_losses(machine.recipe))
        self._publish_recipe_options()

    def handle_request(self, request: MachineRequest) -> MachineReply:
        """Execute `request`. Once a service task is pending, reject all but status and live view requests."""
        if request.action is MachineAction.RENEW_LIVE_VIEW:  # it changes nothing, so it is not recorded
            self.live_view.renew_subscription()
            return MachineReply(True, "")
        if self.pending_task and request.action is not MachineAction.STATUS:
            return MachineReply(False, "The machine is being handed to a technician.")
        return super().handle_request(request)

    def _install_recipe(self, recipe: Recipe) -> None:
        super()._install_recipe(recipe)
        self.live_view.close()
        self._criteria_by_good_loss = {self._machine.recipe.good_loss: self._machine.criteria}
        try:
            self._criteria_by_good_loss = self._machine.prepare_good_losses(
                recipes.list_good_losses(self._machine.recipe)
            )
        except InputError as error:  # the recipe is already active, so the request must not be reported as failed
            self._warn(f"The sensitivity cannot be changed. {error}")
        self._publish_recipe_options()

    def _set_sensitivity(self, request: MachineRequest) -> None:
        good_loss = request.get_argument(float)
        if good_loss not in self._criteria_by_good_loss:
            raise InputError(f"The sensitivity is one of {', '.join(map(str, self._criteria_by_good_loss))}.")
        self._machine.set_good_loss(good_loss)
        self._publish_recipe_options()

    def _accept_task(self, request: MachineRequest) -> None:
        if self._machine.profile.STATION == "tray":
            raise InputError("These tasks are a belt's. A tray station has `seedline calibrate speckle` and `doctor`.")
        if not self._serviceable:
            raise InputError("`seedline run` sorts one lot. For service, start the machine with `seedline serve`.")
        self._require_at_rest("servicing it")
        if self._machine.supervisor_state.latched_alarm is Alarm.EMERGENCY_STOP:
            raise InputError(EMERGENCY_STOP_LATCHED_MESSAGE)
        self.pending_task = request

    def _publish_recipe_options(self) -> None:
        recipe = self._machine.recipe
        listed_paths = self._machine.profile.recipes
        presets = [
            SensitivityPreset(good_loss, criteria.expected_loss, criteria.expected_removal)
            for good_loss, criteria in self._criteria_by_good_loss.items()
        ]
        options = RecipeOptions(
            recipe.path, listed_paths, recipe.accepted_classes, recipe.good_loss, presets, self._serviceable
        )
        self._gateway.publish_message(RecipeOptions.TOPIC, options)


def run_loop_with_console(
    machine: Machine, gateway: GatewayProcess, handler: RequestHandler, should_end: Callable[[], bool]
) -> MachineRequest | None:
    """Run the loop, with the live view if `handler` has one. Return the service task that ended it, if any."""
    if not isinstance(handler, ConsoleRequestHandler):
        run_loop(machine, gateway, handler, should_end)
        return None

    run_loop(
        machine,
        gateway,
        handler,
        lambda: should_end() or handler.pending_task is not None,
        after_tick=handler.live_view.publish_if_due,
    )
    return handler.pending_task
