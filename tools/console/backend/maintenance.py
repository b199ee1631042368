"""Request handling while the machine is closed, either because it cannot be opened or for a service task."""

import contextlib
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from seedline.calibration import procedures
from seedline.calibration.technician import CancelledError, Technician
from seedline.edge import systemd
from seedline.edge.devices.process_lock import DeviceInUseError, acquire_process_lock
from seedline.edge.gateway.actions import TASK_TITLES, MachineAction
from seedline.edge.gateway.messages import MachineReply, MachineRequest, TaskAnswer
from seedline.edge.gateway.process import GatewayProcess
from seedline.edge.records.persistent_state import clear_latch, load_persistent_state
from seedline.edge.records.writer import RecordWriter
from seedline.edge.settings.services import PartialProfile
from seedline.edge.supervision.alarms import Alarm
from seedline.hardware.clock import MonotonicClock
from seedline.hardware.errors import DeviceError, RecordingError
from seedline.models.errors import InferenceError, InputError
from seedline.tools.console.backend.web_technician import WebTechnician
from seedline.tools.console.messages import EMERGENCY_STOP_LATCHED_MESSAGE, TaskResult, UnavailableStatus
from seedline.tools.reports.service_report import render_service_report

EXPECTED_ERRORS = (InputError, DeviceError, RecordingError, InferenceError, OSError)
_RETRY_INTERVAL_S = 3.0
_POLL_INTERVAL_S = 0.02
_WATCHDOG_INTERVAL_S = 0.25


def execute_task(task: MachineRequest, profile_path: Path, recipe_path: Path, technician: Technician) -> TaskResult:
    """Run a service task and return its result. Every exception becomes a failed or cancelled result."""
    try:
        if task.action is MachineAction.CALIBRATE:
            step_names = task.get_argument(tuple)
            return _summarize_calibration(
                procedures.calibrate_belt(
                    profile_path,
                    recipe_path,
                    technician,
                    step_names=step_names,
                    requester=task.requester,
                    render_report=render_service_report,
                )
            )
        if task.action is MachineAction.CHECK_DRIFT:
            return _summarize_calibration(
                procedures.check_drift(profile_path, technician, render_report=render_service_report)
            )
        if task.action is MachineAction.ROLL_BACK:
            if procedures.roll_back_profile(profile_path, technician, requester=task.requester):
                return TaskResult("passed", "The earlier profile is active again.")
            return TaskResult("cancelled", "Nothing was changed.")
        procedures.run_valve_test(profile_path, technician, requester=task.requester)
        return TaskResult("passed", "Every valve is off.")
    except CancelledError as error:
        return TaskResult("cancelled", f"{error} Nothing was changed.".strip())
    except EXPECTED_ERRORS as error:
        return TaskResult("failed", str(error))
    except Exception as error:  # the outputs are already off, and the console must stay up
        traceback.print_exc()
        return TaskResult("failed", f"Internal error: {error!r}. The service's log has the details.")


def _summarize_calibration(calibration: procedures.CalibrationResult) -> TaskResult:
    failed_titles = ", ".join(result.step.title for result in calibration.step_results if not result.passed)
    verdict = f"Out of tolerance: {failed_titles}." if failed_titles else "Every check passed."
    save_notice = "The profile was saved." if calibration.saved else "The profile was not changed."
    return TaskResult(
        "passed" if calibration.passed else "failed", f"{verdict} {save_notice}", calibration.report_path.name
    )


class MaintenanceController:
    """Serves the gateway's requests and systemd's watchdog while the machine is closed."""

    def __init__(self, profile: PartialProfile, gateway: GatewayProcess, should_stop: Callable[[], bool]) -> None:
        self._profile = profile
        self._gateway = gateway
        self._should_stop = should_stop
        self._notified_s = 0.0

    def wait_for_retry(self, failure: str) -> MachineRequest | None:
        """Publish `failure` and serve requests until it is time to retry. Return a service task if one is requested."""
        tasks: list[MachineRequest] = []

        def handle_request(request: MachineRequest) -> None:
            if request.action is MachineAction.RESET:
                clear_latch(self._profile.records_directory, request.requester)
                self._gateway.publish_message(UnavailableStatus.TOPIC, UnavailableStatus("down", failure))
            elif request.action not in TASK_TITLES:
                raise InputError(f"The machine cannot be opened. {failure}")
            elif self._is_emergency_stop_latched():
                raise InputError(EMERGENCY_STOP_LATCHED_MESSAGE)
            else:
                self._record_change(request.format_event())
                tasks.append(request)

        self._gateway.publish_message(
            UnavailableStatus.TOPIC, UnavailableStatus("down", failure, self._is_emergency_stop_latched())
        )
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(DeviceInUseError):  # in that case `failure` already reports it
                stack.enter_context(acquire_process_lock(self._profile.lock_name))
            retry_s = time.monotonic() + _RETRY_INTERVAL_S
            while not (tasks or self._should_stop() or time.monotonic() > retry_s):
                self._poll_gateway(handle_request, f"Not ready: {' '.join(failure.split())}")
        return tasks[0] if tasks else None

    def supervise_task(self, task: MachineRequest, recipe_path: Path) -> None:
        """Run `task` in a thread until it ends, and forward the technician's answers and cancellations to it."""
        self._gateway.publish_message(UnavailableStatus.TOPIC, UnavailableStatus("service"))
        title = TASK_TITLES[task.action]
        last_request_s = time.monotonic()
        technician = WebTechnician(title, self._gateway.publish_message)
        if self._is_emergency_stop_latched():  # pressed while the machine was being closed
            technician.finish_task(TaskResult("failed", EMERGENCY_STOP_LATCHED_MESSAGE))
            return

        def handle_request(request: MachineRequest) -> None:
            nonlocal last_request_s
            if request.action in (MachineAction.CANCEL_TASK, MachineAction.STOP, MachineAction.ABORT):
                technician.cancel_task(f"Cancelled by {request.requester}.")
            elif request.action is MachineAction.ANSWER_QUESTION:
                technician.submit_answer(request.get_argument(TaskAnswer))
            elif request.action is not MachineAction.KEEP_TASK_ALIVE:
                raise InputError(f"A technician has the machine: {title.lower()}.")
            last_request_s = time.monotonic()

        with ThreadPoolExecutor(1, "service") as executor:
            future = executor.submit(execute_task, task, self._profile.path, recipe_path, technician)
            try:
                while not (future.done() or self._should_stop()):
                    self._poll_gateway(handle_request, title)
                    if time.monotonic() > last_request_s + self._profile.console.idle_timeout_s:
                        technician.cancel_task("The technician's page was closed.")
            finally:
                technician.cancel_task("The service was shut down.")
        result = future.result()
        self._record_change(f"{task.requester}: {task.action.value} ended. {result.text}")
        technician.finish_task(result)

    def _poll_gateway(self, handle_request: Callable[[MachineRequest], None], status_text: str) -> None:
        """Handle at most one request, and notify systemd's watchdog.

        A restart would not fix anything here and would take the console down, so the service reports itself as
        ready.
        """
        if time.monotonic() > self._notified_s + _WATCHDOG_INTERVAL_S:
            self._notified_s = time.monotonic()
            systemd.send_notification(f"READY=1\nWATCHDOG=1\nSTATUS={status_text}")
        if not (pending := self._gateway.poll_request()):
            time.sleep(_POLL_INTERVAL_S)
            return
        request_id, request = pending
        try:
            handle_request(request)
        except InputError as error:
            self._gateway.send_reply(request_id, MachineReply(False, str(error)))
        else:
            self._gateway.send_reply(request_id, MachineReply(True, ""))

    def _is_emergency_stop_latched(self) -> bool:
        return load_persistent_state(self._profile.records_directory).latched_alarm == Alarm.EMERGENCY_STOP.name

    def _record_change(self, description: str) -> None:
        directory = self._profile.records_directory
        with contextlib.closing(RecordWriter(directory, self._profile.records)) as writer:
            writer.enqueue_event(
                MonotonicClock().get_wall_time_s(), load_persistent_state(directory).lot, "change", description
            )
