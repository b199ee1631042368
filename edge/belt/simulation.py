"""The simulated line that a profile describes, connected to the real drivers."""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing

import numpy as np

from seedline.edge.devices.link_factory import build_valve_driver
from seedline.edge.settings.belt import BeltInspectionProfile, BeltProfile
from seedline.edge.settings.cameras import SimulatedCameraSettings
from seedline.edge.settings.devices import (
    CoilEjectorSettings,
    SimulatedEjectorSettings,
    TimedEjectorSettings,
    validate_lanes,
)
from seedline.edge.settings.recipe import Recipe
from seedline.hardware.clock import Clock, VirtualClock
from seedline.hardware.ejectors.ejector import Ejector, ValveDriver
from seedline.hardware.line_io import LineDriver, LineIO, LineOutputs
from seedline.hardware.links.driver_loop import DriverHost, InlineHost
from seedline.hardware.links.modbus import ModbusBus, ModbusDevice
from seedline.hardware.links.process_host import ProcessHost
from seedline.hardware.links.transports import TcpTransport, Transport
from seedline.hardware.sim import loopback
from seedline.hardware.sim.belt import synthetic_seeds
from seedline.hardware.sim.belt.camera import SimulatedBeltCamera, SimulatedCameraConfig
from seedline.hardware.sim.belt.feeder import FeedConfig
from seedline.hardware.sim.belt.synthetic_seeds import SeedSprite
from seedline.hardware.sim.belt.trajectory import SeedMotionModel
from seedline.hardware.sim.belt.wear import BeltWearConfig
from seedline.hardware.sim.belt.world import BeltFaultInjection, BeltLayout, BeltWorld
from seedline.hardware.sim.modbus_devices import (
    InProcessTransport,
    SimulatedCoilModule,
    SimulatedLineModule,
    SimulatedModbusDevice,
    SimulatedTimedController,
)
from seedline.models.io.images import list_class_images, read_image
from seedline.models.segmentation.cutouts import extract_image_cutouts

_GOOD_SPRITE_COUNT = 300  # the off-types together get a third as many
_IN_PROCESS_TIMEOUT_S = 0.05
_SOCKET_TIMEOUT_S = 0.5


class BeltSimulation:
    """A simulated belt, and the simulated devices that observe and control it."""

    def __init__(
        self, profile: BeltInspectionProfile, recipe: Recipe | None, camera: SimulatedCameraSettings, clock: Clock
    ) -> None:
        profile = profile.require_ejector("A simulated line needs it, with `driver: simulated`.")
        self._profile = profile
        self._clock = clock
        settings = profile.simulation
        self._rng = np.random.default_rng(settings.random_seed)
        try:
            validate_lanes(
                profile.ejector.valves, settings.delays_ms, settings.wired_to, dead=settings.dead, stuck=settings.stuck
            )
        except ValueError as error:
            raise profile.make_error("simulation", f"{error}.") from None
        layout = _build_layout(profile, camera)
        self.view_length_mm = camera.along_px * layout.mm_per_px
        feed = _build_feed(profile, recipe, _build_motion_model(profile, layout, self.view_length_mm), self._rng)
        self.world = BeltWorld(layout, feed, self._rng, diverter=settings.diverter and settings.line_io)
        self.world.faults = BeltFaultInjection(
            light_level=settings.brightness,
            defocus_px=settings.defocus_px,
            dead_lanes=frozenset(settings.dead),
            stuck_lanes=frozenset(settings.stuck),
        )
        self._camera_config = _build_camera_config(profile, camera)
        self._advance_callbacks: list[Callable[[float], None]] = []

    def open_camera(self) -> SimulatedBeltCamera:
        """Open a camera over the simulated belt."""
        rng = np.random.default_rng(self._profile.simulation.random_seed)
        return SimulatedBeltCamera(self.world, self._camera_config, self._clock, rng, self.advance_devices)

    def advance_devices(self, time_s: float) -> None:
        """Run the devices that act autonomously, such as a timed controller, up to `time_s`."""
        for advance in self._advance_callbacks:
            advance(time_s)

    def open_ejector(self, stack: ExitStack) -> Ejector:
        """Open the real valve driver on a simulated device. In real time, they communicate over a loopback socket."""
        valves = self._profile.ejector
        if not isinstance(valves, SimulatedEjectorSettings):
            raise self._profile.make_error(
                "ejector.driver", "simulated seeds do not fire real valves. Use `simulated`."
            )
        if isinstance(self._clock, VirtualClock):
            host = self._create_inline_host(valves, self._clock)
        else:
            host = self._create_process_host(valves, stack)
        stack.callback(self._bin_remaining_seeds)
        return Ejector(stack.enter_context(closing(host)))

    def open_io(self, stack: ExitStack) -> LineIO | None:
        """Open the simulated line I/O. With `simulation.line_io: false`, start the belt and feeder and return None."""
        if self._profile.io:
            raise self._profile.make_error("io", "a simulated line has line I/O of its own. Remove this section.")
        settings = self._profile.simulation
        clock = self._clock
        if not settings.line_io:
            self.world.outputs = LineOutputs(feeder=True, belt=True)
            return None
        module = SimulatedLineModule(
            self.world, diverter=settings.diverter, encoder=settings.encoder, chute=settings.chute_sensor
        )
        self._advance_callbacks.append(module.run_until)
        transport = InProcessTransport(
            module, clock, _IN_PROCESS_TIMEOUT_S, lambda: self.world.faults.io_link_disconnected
        )
        driver = LineDriver(ModbusDevice(ModbusBus(transport, clock, rtu=False), 1), clock, module.wiring)
        return LineIO(stack.enter_context(closing(InlineHost([driver], clock))), 0, module.wiring)

    def _create_inline_host(self, valves: SimulatedEjectorSettings, clock: VirtualClock) -> DriverHost:
        settings = self._profile.simulation
        world = self.world
        device: SimulatedModbusDevice = SimulatedCoilModule(world.switch_valve)
        if valves.emulated_driver == "modbus-timed":
            drift = settings.clock_drift_ppm / 1e6
            device = SimulatedTimedController(world.switch_valve, valves.valves, clock.get_time_s(), drift)
            controller = device
            self._advance_callbacks.append(controller.run_until)
        transport = InProcessTransport(
            device, clock, _IN_PROCESS_TIMEOUT_S, lambda: world.faults.valve_link_disconnected
        )
        jitter_s = settings.link_jitter_ms / 1e3
        transport.sample_delay_s = lambda: self._rng.uniform(0, jitter_s) if jitter_s else 0.0
        return InlineHost([_build_driver(valves, transport, clock)], clock)

    def _create_process_host(self, valves: SimulatedEjectorSettings, stack: ExitStack) -> DriverHost:
        settings = self._profile.simulation
        if valves.emulated_driver == "modbus-timed":
            drift = settings.clock_drift_ppm / 1e6
            jitter_s = settings.link_jitter_ms / 1e3
            server = loopback.LoopbackServer(loopback.serve_timed_controller, valves.valves, drift, jitter_s)
        else:
            server = loopback.LoopbackServer(loopback.serve_coils, valves.valves)
        stack.callback(server.close)
        self._advance_callbacks.append(lambda _: server.forward_edges(self.world.switch_valve))
        transport = TcpTransport(loopback.HOST, server.port, _SOCKET_TIMEOUT_S)
        return ProcessHost([_build_driver(valves, transport, self._clock)], _SOCKET_TIMEOUT_S)

    def _bin_remaining_seeds(self) -> None:
        self.advance_devices(self._clock.get_time_s())
        self._advance_callbacks.clear()
        self.world.bin_arrived_seeds(math.inf)


def _build_layout(profile: BeltProfile, camera: SimulatedCameraSettings) -> BeltLayout:
    settings = profile.simulation
    valves = profile.ejector
    mm_per_px = settings.mm_per_px or profile.belt.mm_per_px
    scanned_mm_s = camera.along_px * mm_per_px * camera.fps
    return BeltLayout(
        width_mm=camera.across_px * mm_per_px,
        speed_mm_s=scanned_mm_s if camera.line_scan else settings.speed_mm_s or profile.belt.speed_mm_s,
        valve_count=valves.valves,
        pitch_mm=valves.pitch_mm,
        distance_mm=settings.distance_mm or valves.distance_mm,
        response_s=(valves.response_ms if settings.response_ms is None else settings.response_ms) / 1e3,
        mm_per_px=mm_per_px,
        offset_mm=settings.offset_mm,
        delays_s=[delay_ms / 1e3 for delay_ms in settings.delays_ms],
        wired_to=settings.wired_to,
    )


def _build_camera_config(profile: BeltProfile, camera: SimulatedCameraSettings) -> SimulatedCameraConfig:
    settings = profile.simulation
    return SimulatedCameraConfig(
        fps=camera.fps,
        across_px=camera.across_px,
        along_px=camera.along_px,
        direction=settings.direction or profile.belt.direction,
        mono=camera.mono,
        belt_bgr=settings.belt_bgr,
        exposure_s=camera.exposure_ms / 1e3,
        noise=settings.noise,
        vignette=settings.vignette,
        distortion=settings.distortion,
        skew_deg=settings.skew_deg,
        tint_bgr=settings.tint_bgr,
        black_level=settings.black_level,
        delivery_delay_s=camera.delivery_delay_s,
        gamma=settings.gamma,
        bayer=settings.bayer,
        light_drift=settings.light_drift,
        light_drift_period_s=settings.light_drift_period_s,
        flicker=settings.flicker,
        shadow=settings.shadow,
        shadow_offset_mm=settings.shadow_offset_mm,
        wear=BeltWearConfig(settings.wear, settings.glare, settings.loop_length_mm, settings.random_seed),
    )


def _build_motion_model(profile: BeltProfile, layout: BeltLayout, view_length_mm: float) -> SeedMotionModel | None:
    """Return the model of the seeds' motion on the belt, or None if they move in straight lines."""
    settings = profile.simulation
    has_motion = settings.lateral_speed or settings.lateral_walk_mm or settings.longitudinal_walk_mm
    if not has_motion or profile.camera.line_scan:
        return None
    return SeedMotionModel(
        lateral_speed=settings.lateral_speed,
        lateral_walk_mm=settings.lateral_walk_mm,
        longitudinal_walk_mm=settings.longitudinal_walk_mm,
        length_mm=max(layout.distance_mm, view_length_mm),
        rng=np.random.default_rng([settings.random_seed, 1]),  # a separate stream, so the lot does not depend on it
    )


def _build_driver(valves: SimulatedEjectorSettings, transport: Transport, clock: Clock) -> ValveDriver:
    settings_class = TimedEjectorSettings if valves.emulated_driver == "modbus-timed" else CoilEjectorSettings
    values = valves.model_dump(by_alias=True, include=set(settings_class.model_fields)) | {
        "driver": valves.emulated_driver
    }
    device = ModbusDevice(ModbusBus(transport, clock, rtu=False), 1)
    return build_valve_driver(settings_class.model_validate(values), device, clock)


def _build_feed(
    profile: BeltProfile, recipe: Recipe | None, motion: SeedMotionModel | None, rng: np.random.Generator
) -> FeedConfig:
    """Fill the hopper with seeds cut out of `simulation.photos`, or with synthetic seeds."""
    settings = profile.simulation
    paths_by_label = list_class_images([settings.photos]) if settings.photos else {}
    if paths_by_label and not settings.photo_mm_per_px:
        raise profile.make_error("simulation.photo_mm_per_px", "give the scale of the images in simulation.photos.")
    labels = list(paths_by_label or synthetic_seeds.SEED_CLASSES)
    good_indices = recipe.find_accepted_indices(labels, "the simulated line") if recipe else [0]
    sprites: list[SeedSprite] = []
    weights: list[float] = []
    for index, label in enumerate(labels):
        # The good classes are one group and the off-types another. A group's classes are fed equally often.
        if index in good_indices:
            group_size = len(good_indices)
            group_fraction = 1 - settings.off_type_fraction
            sprite_count = _GOOD_SPRITE_COUNT // group_size + 1
        else:
            group_size = len(labels) - len(good_indices)
            group_fraction = settings.off_type_fraction
            sprite_count = _GOOD_SPRITE_COUNT // group_size // 3 + 1
        if settings.photo_mm_per_px and paths_by_label:
            paths = paths_by_label[label]
            class_sprites = [
                SeedSprite(label, cutout.pixels, cutout.step_px * settings.photo_mm_per_px)
                for path_index in rng.permutation(len(paths))[:sprite_count]
                for cutout in extract_image_cutouts(read_image(paths[path_index]))
            ]
            if not class_sprites:
                raise profile.make_error("simulation.photos", f"no seed was found in the images of class '{label}'.")
        else:
            class_sprites = [synthetic_seeds.render_seed(label, rng) for _ in range(sprite_count)]
        sprites += class_sprites
        weights += [group_fraction / group_size / len(class_sprites) + 1e-12] * len(class_sprites)
    return FeedConfig(
        sprites=sprites,
        weights=weights,
        good_labels=frozenset(labels[index] for index in good_indices),
        seeds_per_s=settings.seeds_per_s,
        duration_s=settings.seconds or math.inf,
        slip=0.0 if profile.camera.line_scan else settings.slip,
        touching_fraction=settings.touching,
        motion=motion,
    )
