"""Builds the drivers for a profile's ejector, line I/O and carrier, grouped by the link that they share."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from seedline.edge.devices.process_lock import acquire_process_lock
from seedline.edge.settings.belt import BeltProfile
from seedline.edge.settings.devices import (
    CoilEjectorSettings,
    IoModuleSettings,
    LineIoSettings,
    ModbusSettings,
    PluginEjectorSettings,
    RelayEjectorSettings,
    SerialSettings,
    TimedEjectorSettings,
)
from seedline.edge.settings.profile import AnyProfile
from seedline.edge.settings.tray import CarrierSettings, ModbusCarrierSettings
from seedline.hardware.clock import Clock, MonotonicClock
from seedline.hardware.ejectors.controller_timed import ControllerTimedDriver
from seedline.hardware.ejectors.ejector import Ejector, ValveDriver
from seedline.hardware.ejectors.host_timed import HostTimedDriver, OutputBank
from seedline.hardware.ejectors.output_banks import CoilBank, RelayBank
from seedline.hardware.ejectors.plugin import PluginBank
from seedline.hardware.errors import DeviceError, wrap_plugin_error
from seedline.hardware.line_io import DiscreteInput, LineDriver, LineIO, Wiring
from seedline.hardware.links.driver_loop import AnyLinkDriver
from seedline.hardware.links.modbus import ModbusBus, ModbusDevice
from seedline.hardware.links.process_host import ProcessHost, force_safe_state
from seedline.hardware.links.transports import SerialTransport, TcpTransport
from seedline.hardware.tray_io import CarrierMechanics, TrayDriver

_TIMEOUT_MARGIN_S = 0.25


class LinkConfig(NamedTuple):
    """One physical link and the drivers that use it. None of them is connected yet."""

    name: str  # equal for any two profiles that refer to the same link; it names the process lock
    drivers: dict[str, AnyLinkDriver]  # by profile section, in order of priority on the link


@contextmanager
def open_links(profile: BeltProfile, clock: Clock) -> Iterator[tuple[Ejector, LineIO | None]]:
    """Start one process for each link of a belt, and yield the ejector and the line I/O.

    If one link fails to open, the other is still opened and closed, so that its outputs are turned off.
    """
    links = build_link_configs(profile, clock)
    timeout_ms = max(getattr(section, "timeout_ms", 0) for section in (profile.ejector, profile.io))
    timeout_s = timeout_ms / 1e3 + _TIMEOUT_MARGIN_S
    with ExitStack() as stack:
        for link in links:
            stack.enter_context(acquire_process_lock(link.name))
        hosts: list[ProcessHost] = []
        errors: list[DeviceError] = []
        for link in links:
            try:
                hosts.append(stack.enter_context(closing(ProcessHost([*link.drivers.values()], timeout_s))))
            except DeviceError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        host_and_index = {
            section: (host, driver_index)
            for link, host in zip(links, hosts, strict=True)
            for driver_index, section in enumerate(link.drivers)
        }
        line_io = LineIO(*host_and_index["io"], build_wiring(profile.io)) if profile.io else None
        yield Ejector(*host_and_index["ejector"]), line_io


def make_outputs_safe(profile: AnyProfile) -> None:
    """Turn every output of the machine off, without arming any device. Raise `DeviceError` if that is unconfirmed."""
    clock = MonotonicClock()
    links = []
    if isinstance(profile, BeltProfile):
        if not profile.is_simulated:
            links = build_link_configs(profile, clock)
    elif isinstance(profile.carrier, ModbusCarrierSettings):
        links = [build_tray_link_config(profile.carrier, clock)]
    failures = []
    for link in reversed(links):
        with acquire_process_lock(link.name):
            if failure := force_safe_state([*link.drivers.values()]):
                failures.append(failure)
    if failures:
        raise DeviceError(" ".join(failures))


def build_link_configs(profile: BeltProfile, clock: Clock) -> list[LinkConfig]:
    """Return a belt's links, the ejector's first. The line I/O joins that link if it has the same address."""
    ejector_link, ejector_bus = _build_ejector_link(profile, clock)
    io_settings = profile.io
    if io_settings is None:
        return [ejector_link]
    io_link_name = _resolve_link_name(io_settings)
    io_bus = _build_bus(io_settings, clock)
    if io_link_name != ejector_link.name:
        driver = LineDriver(_build_device(io_settings, io_bus), clock, build_wiring(io_settings))
        return [ejector_link, LinkConfig(io_link_name, {"io": driver})]
    if ejector_bus is None or ejector_bus != io_bus:
        raise profile.make_error("io", "it shares the ejector's link, so both need the same link settings.")
    if isinstance(profile.ejector, CoilEjectorSettings) and io_settings.unit == profile.ejector.unit:
        for name, coil in io_settings.coils.items():
            if coil in profile.ejector.valve_coils:
                raise profile.make_error(f"io.{name}", f"coil {coil} belongs to a valve. Choose another coil.")
    ejector_link.drivers["io"] = LineDriver(_build_device(io_settings, ejector_bus), clock, build_wiring(io_settings))
    return [ejector_link]


def build_valve_driver(
    settings: CoilEjectorSettings | TimedEjectorSettings, device: ModbusDevice, clock: Clock
) -> ValveDriver:
    """Return the driver for valves on the Modbus `device`."""
    if isinstance(settings, TimedEjectorSettings):
        return ControllerTimedDriver(device, clock, settings.valves, settings.watchdog_ms, settings.max_on_ms)
    bank = CoilBank(device, settings.valve_coils, active_low=settings.active_low)
    return HostTimedDriver(bank, clock, settings.min_pulse_ms / 1e3)


def build_wiring(settings: LineIoSettings) -> Wiring:
    """Return the Modbus addresses of a belt's line I/O signals."""
    feed_rate = settings.feed_rate
    encoder = settings.encoder
    chute_sensor = settings.chute_sensor
    return Wiring(
        coils=settings.coils,
        switches=_build_discrete_inputs(settings),
        feed_rate=(feed_rate.address, feed_rate.working_value) if feed_rate else None,
        encoder=(encoder.address, encoder.mm_per_count) if encoder else None,
        chute=(chute_sensor.address, chute_sensor.travel_ms / 1e3) if chute_sensor else None,
    )


def build_tray_link_config(carrier: ModbusCarrierSettings, clock: Clock) -> LinkConfig:
    """Return the link to the I/O module of a tray station's carrier."""
    device = _build_device(carrier, _build_bus(carrier, clock))
    driver = TrayDriver(device, clock, build_tray_wiring(carrier), build_carrier_mechanics(carrier, carrier.step))
    return LinkConfig(_resolve_link_name(carrier), {"carrier": driver})


def build_tray_wiring(carrier: ModbusCarrierSettings) -> Wiring:
    """Return the Modbus addresses of a carrier's signals, except the step coil, which `TrayDriver` writes itself."""
    coils = {name: coil for name, coil in carrier.coils.items() if name != "step"}
    return Wiring(coils, _build_discrete_inputs(carrier), step_count=carrier.step_count)


def build_carrier_mechanics(carrier: CarrierSettings, step_coil: int) -> CarrierMechanics:
    """Return the step coil and the timing of a carrier, in seconds."""
    return CarrierMechanics(
        step_coil=step_coil,
        pulse_s=carrier.pulse_ms / 1e3,
        gate_s=carrier.gate_ms / 1e3,
        fall_s=carrier.fall_ms / 1e3,
        timeout_s=carrier.motion_timeout_s,
    )


def _build_ejector_link(profile: BeltProfile, clock: Clock) -> tuple[LinkConfig, ModbusBus | None]:
    """Return the ejector's link, and its Modbus bus if it has one that the line I/O could share."""
    settings = profile.ejector
    if isinstance(settings, CoilEjectorSettings | TimedEjectorSettings):
        bus = _build_bus(settings, clock)
        driver = build_valve_driver(settings, _build_device(settings, bus), clock)
        return LinkConfig(_resolve_link_name(settings), {"ejector": driver}), bus
    bank: OutputBank
    if isinstance(settings, RelayEjectorSettings):
        name = _resolve_link_name(settings)
        transport = _build_serial_transport(settings.device, settings)
        bank = RelayBank(transport, clock, settings.valves, active_low=settings.active_low)
    elif isinstance(settings, PluginEjectorSettings):
        driver_name = f"Ejector driver `{settings.driver}`"
        try:
            name = str(settings.link_name)
        except Exception as error:  # a plugin may override the property
            raise wrap_plugin_error(driver_name, error) from error
        bank = PluginBank(driver_name, settings.open_outputs)
    else:
        raise profile.make_error("ejector.driver", "simulated valves need the simulated camera.")
    return LinkConfig(name, {"ejector": HostTimedDriver(bank, clock, settings.min_pulse_ms / 1e3)}), None


def _build_discrete_inputs(settings: IoModuleSettings) -> dict[str, DiscreteInput]:
    return {name: DiscreteInput(signal.address, signal.inverted) for name, signal in settings.switches.items()}


def _resolve_link_name(settings: ModbusSettings | RelayEjectorSettings) -> str:
    """Return the resolved serial port or `address:port`, so that two spellings of one link compare equal."""
    if isinstance(settings, RelayEjectorSettings) or settings.device:
        return str(Path(settings.device or "").resolve())
    with suppress(OSError, UnicodeError):
        return f"{socket.gethostbyname(settings.host)}:{settings.port}"
    return f"{settings.host}:{settings.port}"


def _build_serial_transport(device: str, settings: SerialSettings) -> SerialTransport:
    parity = settings.parity[0].upper()
    return SerialTransport(device, settings.baud, parity, settings.stop_bits, settings.timeout_ms / 1e3)


def _build_bus(settings: ModbusSettings, clock: Clock) -> ModbusBus:
    serial_transport = _build_serial_transport(settings.device or "", settings)
    if settings.transport == "rtu":
        return ModbusBus(serial_transport, clock, rtu=True)
    is_bridge = settings.transport == "rtu-over-tcp"
    byte_time_s = serial_transport.byte_time_s if is_bridge else 0.0
    timeout_s = settings.timeout_ms / 1e3 + 32 * byte_time_s
    return ModbusBus(TcpTransport(settings.host, settings.port, timeout_s, byte_time_s), clock, rtu=is_bridge)


def _build_device(settings: ModbusSettings, bus: ModbusBus) -> ModbusDevice:
    startup_writes = [(write.address, write.value) for write in settings.startup_writes]
    return ModbusDevice(bus, settings.unit, startup_writes, settings.watchdog_register)
