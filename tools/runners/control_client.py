"""`seedline control`: send an action to a machine that runs in another process."""

from pathlib import Path

from seedline.edge.devices.process_lock import acquire_process_lock, is_process_lock_held
from seedline.edge.gateway.actions import MachineAction
from seedline.edge.gateway.control_socket import StatusJson, send_control_request
from seedline.edge.records.persistent_state import clear_latch
from seedline.edge.reports.formatting import format_quantity
from seedline.edge.settings.services import PartialProfile
from seedline.hardware.errors import DeviceError
from seedline.models.errors import InputError
from seedline.models.io.output import open_json_output
from seedline.tools.output.terminal import build_key_value_table, console
from seedline.tools.reports.lot_report import check_report_outputs


def control_machine(profile_path: Path, action: MachineAction, value: str | None, json_path: Path | None) -> None:
    """Send `action` and print the resulting status. A reset also works if the machine is not running."""
    profile = PartialProfile.from_file(profile_path)  # the service also runs on an otherwise invalid profile
    check_report_outputs(profile_path, profile, json_path)
    if not is_process_lock_held(profile.lock_name):
        if action is not MachineAction.RESET:
            raise DeviceError(
                f"{profile_path}: this machine is not running. `seedline serve` or `seedline run` starts it."
            )
        with acquire_process_lock(profile.lock_name):
            console.print(
                "The machine is reset." if clear_latch(profile.records_directory) else "There was nothing to reset."
            )
        return
    if value and action is MachineAction.LOAD_RECIPE:
        value = str(Path(value).resolve())
    with open_json_output(json_path) as write_json:
        response = send_control_request(profile.records_directory, action.value, value)
        if not response["done"]:
            raise InputError(response["text"])
        write_json(response["status"] or {})
    if response["text"]:
        console.print(response["text"])
    if response["status"]:  # None while the machine is closed
        console.print(build_key_value_table(_format_status_rows(response["status"])))


def _format_status_rows(status: StatusJson) -> list[tuple[str, str]]:
    seed_counts = ", ".join(f"{count:,} {disposition}" for disposition, count in status["lot_seeds"].items())
    return [
        ("State", f"{status['state']} ({status['state_number']})"),
        ("Recipe", f"{status['recipe']}, on {status['runtime']}"),
        ("Lot", f"{status['lot']}: {seed_counts}" if status["lot"] else "none; starting opens one"),
        ("Rate", f"{format_quantity(status['seeds_per_s'])} seeds a second, {status['reject_share']:.1%} rejected"),
        *(
            (f"Alarm {alarm['code']}", " ".join(filter(None, (alarm["cause"], alarm["detail"], alarm["remedy"]))))
            for alarm in status["alarms"]
        ),
    ]
