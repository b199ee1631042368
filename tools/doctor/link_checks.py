"""Checks of serial ports, USB adapter latency, and the links to the valves, line I/O and carrier.

Opening a link turns every output off.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from seedline.hardware.clock import MonotonicClock
from seedline.hardware.errors import DeviceError
from seedline.models.errors import InputError
from seedline.tools.doctor.context import CheckContext, CheckResult, CheckStatus, HostSystem, make_failure_result
from seedline.tools.doctor.library_checks import can_import_libraries

if TYPE_CHECKING:
    from seedline.edge.settings.belt import BeltProfile
    from seedline.edge.settings.tray import TrayProfile
    from seedline.hardware.line_io import LineInputs


def check_serial_port(host: HostSystem, port: str | Path) -> CheckResult:
    """Check that `port` exists, is accessible and has a short latency timer. It may be a /dev/serial/by-id link."""
    title = f"Serial port {port}"
    device = host.resolve_path(port)
    if not device.exists():
        available_ports = sorted(
            f"/dev/serial/by-id/{link.name}" for link in host.resolve_path("/dev/serial/by-id").glob("*")
        )
        remedy = (
            f"Name one of {', '.join(available_ports)}."
            if available_ports
            else "Plug the adapter in, and look in /dev/serial/by-id."
        )
        return CheckResult("fail", title, "There is no such port.", remedy)
    if not host.can_access(device):
        return CheckResult(
            "fail", title, "Permission denied.", "Run `sudo usermod -aG dialout $USER`, and log in again."
        )
    return _check_latency_timer(host, title, device.resolve().name, "fail")


def check_usb_adapters(context: CheckContext) -> Iterator[CheckResult]:
    """Check the latency timer of every USB serial adapter. A slow one is only a note, since it may be unused."""
    for tty in sorted(context.host.resolve_path("/sys/class/tty").glob("ttyUSB*")):
        yield _check_latency_timer(context.host, f"USB serial {tty.name}", tty.name, "note")


def _check_latency_timer(host: HostSystem, title: str, tty: str, slow_status: CheckStatus) -> CheckResult:
    timer_path = f"/sys/class/tty/{tty}/device/latency_timer"
    latency_ms = host.read_text(timer_path)
    if not latency_ms:
        return CheckResult("ok", title, "It has no latency timer.")
    if int(latency_ms) <= 1:
        return CheckResult("ok", title, f"Its latency timer is {latency_ms} ms.")
    remedy = f"Run `echo 1 | sudo tee {timer_path}`. The udev rule in deploy/install-jetson.sh makes that last."
    return CheckResult(slow_status, title, f"The adapter holds each reply for up to {latency_ms} ms.", remedy)


def check_ports(context: CheckContext) -> Iterator[CheckResult]:
    """Check every serial port that the profile names."""
    if context.profile is None:
        return
    from seedline.edge.settings.devices import SerialSettings

    candidates = (getattr(context.profile, name, None) for name in ("ejector", "io", "carrier"))
    sections = [section for section in candidates if isinstance(section, SerialSettings)]  # excludes plugin drivers
    for port in sorted({port for section in sections if (port := getattr(section, "device", None))}):
        yield check_serial_port(context.host, port)


def check_links(context: CheckContext) -> Iterator[CheckResult]:
    """Open the profile's links, and report their timing and inputs."""
    if context.profile is None or not can_import_libraries(context.host):
        return
    from seedline.edge.settings.belt import BeltProfile

    yield from (
        _check_belt_links(context.profile)
        if isinstance(context.profile, BeltProfile)
        else _check_tray_links(context.profile)
    )


def _check_belt_links(profile: "BeltProfile") -> Iterator[CheckResult]:
    if profile.is_simulated:
        return
    from seedline.edge.devices.link_factory import open_links

    try:
        with open_links(profile, MonotonicClock()) as (ejector, io):
            timing = ejector.timing
            inputs = io.inputs if io else None
    except (DeviceError, InputError) as error:
        yield make_failure_result("Valves and line I/O", error)
        return
    detail = (
        f"They need {1e3 * timing.lead_time_s:.2f} ms of lead time, and switch within {1e3 * timing.jitter_s:.2f} ms."
    )
    yield CheckResult("ok", "Valves", detail)
    if inputs is None:
        yield CheckResult(
            "note", "Line I/O", "There is none, so a fault cannot stop the feeder.", "Add an `io` section."
        )
    else:
        yield _check_inputs("Line I/O", inputs)


def _check_tray_links(profile: "TrayProfile") -> Iterator[CheckResult]:
    if (carrier := profile.carrier).driver == "simulated":
        return
    from seedline.edge.tray.factory import open_tray_devices

    try:
        with open_tray_devices(profile, MonotonicClock()) as devices:
            yield _check_inputs("Carrier", devices.io.inputs)
    except DeviceError as error:
        yield make_failure_result("Carrier", error)
    if not carrier.startup_writes and carrier.watchdog_register is None:
        remedy = "Unless the module's own settings do it, turn its watchdog on with carrier.startup_writes."
        yield CheckResult("note", "Laser", "No watchdog is set up, so a cut cable could leave it on.", remedy)


def _check_inputs(title: str, inputs: "LineInputs") -> CheckResult:
    conditions = {
        "the emergency stop is pressed": not inputs.emergency_stop_ok,
        "air is low": not inputs.air_ok,
        "a bin is full": inputs.bin_full,
        "the interlock is open": not inputs.interlock_closed,
        "the gate is not at reject": not inputs.gate_at_reject,
    }
    if faults := [description for description, is_active in conditions.items() if is_active]:
        remedy = "If not, check that input's wire, address and `inverted`."
        return CheckResult("fail", title, f"Its inputs report that {' and '.join(faults)}.", remedy)
    return CheckResult("ok", title, "It responds, and no input reports a fault.")
