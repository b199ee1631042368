"""A machine's life cycle: opening it with its gateway, resuming its lot and running its loop."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial

from seedline.edge import systemd
from seedline.edge.belt.factory import open_belt_machine
from seedline.edge.belt.machine import BeltMachine
from seedline.edge.gateway.actions import MachineAction
from seedline.edge.gateway.control_socket import serve_control_socket
from seedline.edge.gateway.messages import STATUS_TOPIC, MachineRequest
from seedline.edge.gateway.process import GatewayProcess, ServerStarter
from seedline.edge.machine import Machine
from seedline.edge.records.persistent_state import has_crashed
from seedline.edge.request_handler import RequestHandler
from seedline.edge.settings.profile import AnyProfile
from seedline.edge.settings.recipe import Recipe
from seedline.edge.settings.services import ServiceSettings
from seedline.edge.settings.tray import TrayProfile
from seedline.edge.supervision.state_machine import AT_REST_STATES, ENDING_STATES, PackMlCommand
from seedline.edge.tray.factory import open_tray_machine
from seedline.edge.tray.machine import TrayMachine
from seedline.hardware.clock import Clock, VirtualClock
from seedline.hardware.host.scheduling import LOOP_PRIORITY, use_real_time_priority
from seedline.models.errors import WarningCallback

AnyMachine = BeltMachine | TrayMachine
_STATUS_INTERVAL_S = 0.2
_WATCHDOG_INTERVAL_S = 0.25


def open_machine(
    profile: AnyProfile, recipe: Recipe, clock: Clock, warn: WarningCallback
) -> AbstractContextManager[AnyMachine]:
    """Open the belt or tray station that `profile` describes, at rest and with every output off."""
    if isinstance(profile, TrayProfile):
        return open_tray_machine(profile, recipe, clock, warn)
    return open_belt_machine(profile, recipe, clock, warn)


@contextmanager
def open_gateway(profile: ServiceSettings, extra_servers: Sequence[ServerStarter] = ()) -> Iterator[GatewayProcess]:
    """Start the gateway process with the control socket, `extra_servers` and the servers that `profile` enables."""
    server_starters: list[ServerStarter] = [partial(serve_control_socket, profile.records_directory), *extra_servers]
    if profile.plc:
        from seedline.edge.gateway.modbus_server import serve_plc

        server_starters.append(partial(serve_plc, profile.plc))
    if profile.metrics:
        from seedline.edge.gateway.prometheus import serve_metrics

        server_starters.append(partial(serve_metrics, profile.metrics))
    with closing(GatewayProcess(server_starters)) as gateway:
        gateway.wait_until_ready()
        yield gateway


def resume_lot(machine: Machine, handler: RequestHandler) -> None:
    """Reopen the lot that was open before a restart.

    Sorting resumes only after a crash, and only if `supervisor.resume_after_crash` is set.
    """
    persistent_state = machine.lot_recorder.persistent_state
    if persistent_state.lot:
        handler.handle_request(MachineRequest(MachineAction.OPEN_LOT, persistent_state.lot, "restart"))
    machine.poll_inputs()
    if (
        not machine.supervisor_state.latched_alarm
        and has_crashed(persistent_state)
        and machine.profile.supervisor.resume_after_crash
    ):
        machine.record_crash()
        handler.handle_request(MachineRequest(MachineAction.START, None, "restart after a crash"))


def run_loop(
    machine: Machine,
    gateway: GatewayProcess | None,
    handler: RequestHandler,
    should_end: Callable[[], bool],
    *,
    after_tick: Callable[[], None] | None = None,
) -> None:
    """Run `machine` until `should_end` returns True or the input ends, and then until it has drained and stopped.

    `after_tick` is called after every tick, including those while the machine drains.
    """
    clock = machine.clock
    published_s = -math.inf
    notified_s = -math.inf
    heartbeat_count = 0
    is_ending = False
    gc.collect()
    gc.freeze()  # later collections then traverse only the objects that this run creates
    systemd.send_notification("READY=1")
    with use_real_time_priority(LOOP_PRIORITY, enabled=machine.has_deadlines and not isinstance(clock, VirtualClock)):
        while not (is_ending and machine.supervisor_state.state in AT_REST_STATES):
            machine.run_tick()
            if after_tick:
                after_tick()
            is_ending = is_ending or machine.input_ended or should_end()
            if is_ending and machine.supervisor_state.state not in ENDING_STATES:
                machine.execute_command(PackMlCommand.COMPLETE if machine.input_ended else PackMlCommand.STOP)
            now_s = clock.get_time_s()
            if gateway and (pending := gateway.poll_request()):
                request_id, request = pending
                reply = handler.handle_request(request)
                gateway.publish_message(STATUS_TOPIC, machine.get_status())
                gateway.send_reply(request_id, reply)
            if gateway and now_s > published_s + _STATUS_INTERVAL_S:
                published_s = now_s
                gateway.publish_message(STATUS_TOPIC, machine.get_status())
            if now_s > notified_s + _WATCHDOG_INTERVAL_S and machine.heartbeat_count > heartbeat_count:
                notified_s = now_s
                heartbeat_count = machine.heartbeat_count
                systemd.send_notification(f"WATCHDOG=1\nSTATUS={machine.supervisor_state.state.name.capitalize()}")
    gc.unfreeze()
