"""Construction of a tray station from its profile. Only this module and the sensor factories select simulators."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from seedline.edge.devices.link_factory import build_carrier_mechanics, build_tray_link_config, build_tray_wiring
from seedline.edge.devices.process_lock import acquire_process_lock
from seedline.edge.records.writer import open_record_writer
from seedline.edge.settings.cameras import FileCameraSettings
from seedline.edge.settings.recipe import Recipe
from seedline.edge.settings.tray import SimulatedCarrierSettings, TrayProfile
from seedline.edge.tray.classifiers import SelectedModel, read_tray_models
from seedline.edge.tray.devices import TrayDevices
from seedline.edge.tray.machine import TrayMachine
from seedline.edge.tray.sensor_factory import SensorFactory
from seedline.hardware.clock import Clock, VirtualClock
from seedline.hardware.errors import DeviceError
from seedline.hardware.links.driver_loop import InlineHost
from seedline.hardware.links.modbus import ModbusBus, ModbusDevice
from seedline.hardware.links.process_host import ProcessHost
from seedline.hardware.sim.modbus_devices import InProcessTransport
from seedline.hardware.sim.tray.world import STEP_COIL, WIRING, SimulatedHopper, TrayWorld
from seedline.hardware.tray_io import TrayDriver, TrayIO
from seedline.models.errors import WarningCallback

_SIMULATED_LINK_TIMEOUT_S = 0.05
_SIMULATED_DURATION_RATIO = 0.8  # the simulated gate and fall take this fraction of the time that the profile allows


@contextmanager
def open_tray_machine(
    profile: TrayProfile, recipe: Recipe, clock: Clock, warn: WarningCallback
) -> Iterator[TrayMachine]:
    """Open a tray station and yield it at rest, with every output off."""
    with ExitStack() as stack:
        stack.enter_context(acquire_process_lock(profile.lock_name))
        try:
            devices = stack.enter_context(open_tray_devices(profile, clock))
        except DeviceError:
            check_tray_recipe(profile, recipe)  # reports input errors first, so files can be checked without devices
            raise
        for key, camera in profile.cameras.items():
            if isinstance(camera, FileCameraSettings):
                warn(f"{key} plays a recording, so the verdicts do not describe the seeds on the carrier.")
        record_writer = stack.enter_context(open_record_writer(profile, warn))
        yield stack.enter_context(closing(TrayMachine(profile, recipe, devices, record_writer, warn)))


@contextmanager
def open_tray_devices(profile: TrayProfile, clock: Clock, world: TrayWorld | None = None) -> Iterator[TrayDevices]:
    """Open the carrier's I/O module, and switch every output off on entry and on every exit path.

    Pass the `world` of an earlier run to continue its simulation.
    """
    carrier = profile.carrier
    with ExitStack() as stack:
        if isinstance(carrier, SimulatedCarrierSettings):
            world = world or create_tray_world(profile, carrier, clock)
            transport = InProcessTransport(world, clock, _SIMULATED_LINK_TIMEOUT_S, world.is_disconnected)
            device = ModbusDevice(ModbusBus(transport, clock, rtu=False), 1)
            driver = TrayDriver(device, clock, WIRING, build_carrier_mechanics(carrier, STEP_COIL))
            io = TrayIO(stack.enter_context(closing(InlineHost([driver], clock))), WIRING)
        else:
            link = build_tray_link_config(carrier, clock)
            stack.enter_context(acquire_process_lock(link.name))
            host = stack.enter_context(closing(ProcessHost([*link.drivers.values()], carrier.timeout_ms / 1e3 + 0.25)))
            io = TrayIO(host, build_tray_wiring(carrier))
        yield TrayDevices(clock, io, SensorFactory(profile, clock, world), world)


def check_tray_recipe(profile: TrayProfile, recipe: Recipe) -> dict[str, SelectedModel]:
    """Check that the recipe's models match the profile's sensors, and return the models by sensor.

    It opens no device.
    """
    models = read_tray_models(profile, recipe)
    for sensor_name, selected in models.items():
        SensorFactory(profile, VirtualClock()).create_sensor(sensor_name, selected.model.card)
    return models


def create_tray_world(profile: TrayProfile, carrier: SimulatedCarrierSettings, clock: Clock) -> TrayWorld:
    """Create the simulated hopper, carrier and gate that `profile` describes."""
    simulation = profile.simulation
    hopper = SimulatedHopper(
        np.random.default_rng(simulation.random_seed),
        dead_fraction=simulation.dead_fraction,
        damaged_fraction=simulation.damaged_fraction,
        empty_fraction=simulation.empty_fraction,
        double_fraction=simulation.double_fraction,
        seed_count=simulation.seeds or math.inf,
        duration_s=simulation.seconds or math.inf,
    )
    return TrayWorld(
        clock,
        hopper,
        carrier.gate_at,
        step_s=carrier.step_ms / 1e3,
        gate_s=_SIMULATED_DURATION_RATIO * carrier.gate_ms / 1e3,
        fall_s=_SIMULATED_DURATION_RATIO * carrier.fall_ms / 1e3,
    )
