"""A camera over the simulated belt, with shadows, a lens, motion blur, varying illumination and a noisy sensor."""

import cmath
import math
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from seedline.hardware.cameras.base import Frame, FramePacer, Image
from seedline.hardware.clock import Clock
from seedline.hardware.errors import DeviceError
from seedline.hardware.sim.belt.wear import BeltWear, BeltWearConfig
from seedline.hardware.sim.belt.world import BeltWorld, PrintedTarget

_EXTRA_NOISE_ROWS = 64  # each frame reads one precomputed noise image at a different row offset
_TARGET_SUPERSAMPLING = 4  # samples per pixel in each direction
_UNDISTORT_ITERATIONS = 12
_PENUMBRA_MM = 0.25  # the standard deviation of the blur of a shadow's edge
_MAX_PENUMBRA_PX = 10.0


@dataclass(frozen=True, slots=True)
class SimulatedCameraConfig:
    """The true properties of the simulated camera, its lens and its lamps."""

    fps: float
    across_px: int
    along_px: int
    direction: str  # in which the belt runs in the image
    mono: bool
    belt_bgr: tuple[int, int, int]
    exposure_s: float
    noise: float  # the standard deviation, in gray levels
    vignette: float  # the fraction of the light that is lost at the sides
    distortion: float
    skew_deg: float  # clockwise in the image
    tint_bgr: tuple[float, float, float]  # the lamps' relative intensity in each channel
    black_level: int
    delivery_delay_s: float  # from an exposure to the delivery of its frame
    gamma: float  # the exponent of the response to the scene's pixel values
    bayer: bool
    light_drift: float  # the amplitude of a sinusoid, as a fraction of the light
    light_drift_period_s: float
    flicker: float  # the standard deviation of each frame's light, as a fraction of it
    shadow: float  # the fraction of the light that a seed's shadow removes
    shadow_offset_mm: tuple[float, float]  # from the seed, across and along the belt
    wear: BeltWearConfig


@dataclass(frozen=True, slots=True)
class LensModel:
    """Radial distortion and camera rotation. Points are pixels, as across + along * 1j, with the belt running down."""

    center: complex
    distortion: float
    rotation_rad: float

    def project_point(self, point: complex) -> complex:
        """Return the position at which `point` is imaged."""
        offset = point - self.center
        magnification = 1 + self.distortion * abs(offset / self.center) ** 2
        return self.center + offset * cmath.rect(magnification, self.rotation_rad)

    def compute_local_affine(self, point: complex, columns: int, rows: int) -> Image:
        """Return the affine map that centers a small sprite where `point` is imaged, with the local distortion."""
        center = self.project_point(point)
        across, along = ((self.project_point(point + step) - self.project_point(point - step)) / 2 for step in (1, 1j))
        corner = center - across * (columns - 1) / 2 - along * (rows - 1) / 2 - (0.5 + 0.5j)
        return np.array([[across.real, along.real, corner.real], [across.imag, along.imag, corner.imag]])

    def unproject_points(self, image_points: Image) -> Image:
        """Return the points that are imaged at `image_points`, by fixed-point iteration."""
        offsets = (image_points - self.center) * cmath.rect(1, -self.rotation_rad)
        distorted_offsets = offsets
        for _ in range(_UNDISTORT_ITERATIONS):
            offsets = distorted_offsets / (1 + self.distortion * np.abs(offsets / self.center) ** 2)
        return np.asarray(self.center + offsets)


class SimulatedBeltCamera:
    """Renders frames of a `BeltWorld`. The stream ends when the hopper and the belt are empty.

    `before_frame` is called with the current time before each frame, so that other devices can advance to it.
    """

    def __init__(
        self,
        world: BeltWorld,
        config: SimulatedCameraConfig,
        clock: Clock,
        rng: np.random.Generator,
        before_frame: Callable[[float], None],
    ) -> None:
        self._world = world
        self._config = config
        self._clock = clock
        self._rng = rng
        self._before_frame = before_frame
        self._check_connected()
        self._pacer = FramePacer(clock, config.fps, config.delivery_delay_s)
        self.incomplete_count = 0
        shape = (config.along_px, config.across_px, 3)
        self._belt_image = np.full(shape, config.belt_bgr, np.uint8)
        noise = rng.normal(config.black_level, config.noise, (shape[0] + _EXTRA_NOISE_ROWS, *shape[1:]))
        self._noise = noise.round().clip(-128, 127).astype(np.int8)
        self._noise_row = 0
        # Frames are rendered with the belt running down. Reorienting them to run up or right also mirrors them.
        self._handedness = -1 if config.direction in ("up", "right") else 1
        center = complex(config.across_px, config.along_px) / 2
        self._lens = LensModel(center, config.distortion, self._handedness * math.radians(config.skew_deg))
        self._has_ideal_lens = not (config.distortion or config.skew_deg)
        self._rendered_target: tuple[PrintedTarget, Image] | None = None
        self._illumination_key: tuple[float, float] | None = None
        self._illumination = self._belt_image
        self._last_image = self._belt_image
        self._response_table = (255 * np.linspace(0, 1, 256) ** config.gamma).round().astype(np.uint8)
        is_worn = config.wear.opacity or config.wear.glare
        self._wear = BeltWear(config.wear, config.across_px, world.layout.mm_per_px) if is_worn else None

    def capture_preview(self, count: int) -> list[Image]:
        """Return `count` images of the belt without seeds."""
        return [self._simulate_sensor(self._render_background()) for _ in range(count)]

    def read(self) -> Frame | None:
        """Wait for the next frame and return it, or return None at the end of the stream."""
        world = self._world
        deadline_s = self._clock.get_time_s() + max(3 / self._config.fps, 0.05)
        number, exposed_s = self._pacer.schedule_next_exposure()
        while world.faults.frame_loss_probability and self._rng.random() < world.faults.frame_loss_probability:
            number, exposed_s = self._pacer.schedule_next_exposure()
        if world.faults.camera_unplugged:
            self._clock.sleep_until(deadline_s)
            self._check_connected()
        self._before_frame(self._clock.get_time_s())
        world.advance_time(exposed_s)
        if world.feeder.remaining_s <= 0 and not world.seeds_on_belt:
            return None
        if not world.faults.camera_frozen:
            self._last_image = self._simulate_sensor(self._render_scene())
        self._pacer.wait_for_readout(exposed_s)
        return Frame(number, exposed_s, self._last_image)

    def close(self) -> None:
        """Do nothing, because there is no device to release."""

    def _check_connected(self) -> None:
        if self._world.faults.camera_unplugged:
            raise DeviceError("The simulated camera sends no frames. Check its cable.")

    def _render_scene(self) -> Image:
        world = self._world
        scene = self._render_background()
        view_length_mm = self._config.along_px * world.layout.mm_per_px
        placements = []
        for seed in reversed(world.seeds_on_belt):
            if (along_mm := seed.compute_along_mm(world.travel_mm)) > 1.2 * view_length_mm + 30:
                break
            placements.append((seed.pose.pixels, seed.compute_x_mm(along_mm), along_mm))
        if self._config.shadow:  # before every seed, because shadows fall only on the belt
            across_offset_mm, along_offset_mm = self._config.shadow_offset_mm
            penumbra_px = min(_PENUMBRA_MM / world.layout.mm_per_px, _MAX_PENUMBRA_PX)
            for sprite, x_mm, along_mm in placements:
                shadow = _render_shadow(sprite, self._config.shadow, penumbra_px)
                self._composite_sprite(scene, shadow, x_mm + across_offset_mm, along_mm + along_offset_mm)
        for placement in placements:
            self._composite_sprite(scene, *placement)
        return scene

    def _render_background(self) -> Image:
        """Return a new image of the printed target, or else of the belt at its current position."""
        world = self._world
        if (target := world.printed_target) is not None:
            if not self._rendered_target or self._rendered_target[0] is not target:
                self._rendered_target = target, self._render_target(target)
            return self._rendered_target[1].copy()
        scene = self._belt_image.copy()
        if self._wear:
            for placement in self._wear.iterate_visible_marks(world.travel_mm, len(scene) * world.layout.mm_per_px):
                self._composite_sprite(scene, *placement)
        return scene

    def _render_target(self, target: PrintedTarget) -> Image:
        rows, columns = self._belt_image.shape[:2]
        belt_points = self._lens.unproject_points(np.arange(columns) + 0.5 + 1j * (np.arange(rows)[:, None] + 0.5))
        transform = cmath.rect(self._world.layout.mm_per_px / target.mm_per_px, target.rotation_rad)
        points = (belt_points - self._lens.center) * transform + complex(*target.pixels.shape[::-1]) / 2 - (0.5 + 0.5j)
        size = columns * _TARGET_SUPERSAMPLING, rows * _TARGET_SUPERSAMPLING
        x, y = (cv2.resize(part.astype(np.float32), size) for part in (points.real, points.imag))
        source = cv2.cvtColor(np.ascontiguousarray(target.pixels[:: self._handedness]), cv2.COLOR_GRAY2BGR)
        supersampled = cv2.remap(source, x, y, cv2.INTER_NEAREST, borderValue=self._config.belt_bgr)
        return cv2.resize(supersampled, (columns, rows), interpolation=cv2.INTER_AREA)

    def _composite_sprite(self, scene: Image, sprite: Image, x_mm: float, along_mm: float) -> None:
        """Draw `sprite`, which moves with the belt, centered on (`x_mm`, `along_mm`)."""
        mm_per_px = self._world.layout.mm_per_px
        blur_px = self._world.speed_mm_s * self._config.exposure_s / mm_per_px
        blur_radius = math.ceil(blur_px / 2)
        rows, columns = sprite.shape[:2]
        left = x_mm / mm_per_px - columns / 2
        top = along_mm / mm_per_px - rows / 2
        if self._has_ideal_lens:
            affine = np.array([[1, 0, left], [0, 1, top]])
        else:
            point = complex(left + columns / 2, top + rows / 2)
            if abs(point - self._lens.center) > 1.2 * abs(self._lens.center) + max(rows, columns) / 2:
                return  # the distortion polynomial would map a point this far outside back into the image
            affine = self._lens.compute_local_affine(point, columns, rows)
            corners = affine @ [[-1, columns, -1, columns], [-1, -1, rows, rows], [1, 1, 1, 1]]
            left, top = corners.min(axis=1)
            columns, rows = np.ptp(corners, axis=1)
        x0 = max(math.floor(left), 0)
        x1 = min(math.ceil(left + columns), scene.shape[1])
        y0 = max(math.floor(top) - blur_radius, 0)
        y1 = min(math.ceil(top + rows) + blur_radius, scene.shape[0])
        if x1 <= x0 or y1 <= y0:
            return
        affine[0, 2] -= x0
        affine[1, 2] -= y0
        warped = cv2.warpAffine(sprite, affine, (x1 - x0, y1 - y0))
        if blur_px > 1:
            blur_kernel = np.clip(blur_px / 2 + 0.5 - np.abs(np.arange(-blur_radius, blur_radius + 1)), 0, 1)
            warped = cv2.filter2D(warped, -1, blur_kernel[:, None] / blur_kernel.sum())
        patch = scene[y0:y1, x0:x1]
        transparency = cv2.cvtColor(255 - warped[..., 3], cv2.COLOR_GRAY2BGR)
        patch[:] = cv2.add(cv2.multiply(patch, transparency, scale=1 / 255), cv2.cvtColor(warped, cv2.COLOR_BGRA2BGR))

    def _sample_light_level(self) -> float:
        """Return the lamps' relative intensity for one frame, with drift and flicker."""
        config = self._config
        drift = config.light_drift * math.sin(math.tau * self._world.uptime_s / config.light_drift_period_s)
        flicker = self._rng.normal(0, config.flicker) if config.flicker else 0.0
        return self._world.faults.light_level * (1 + drift) * max(1 + flicker, 0)

    def _simulate_sensor(self, scene: Image) -> Image:
        """Apply defocus, gamma, illumination, noise, the color filter and orientation. This may overwrite `scene`."""
        config = self._config
        faults = self._world.faults
        if self._illumination_key != (faults.light_level, faults.window_dirt):
            self._illumination_key = faults.light_level, faults.window_dirt
            across = np.linspace(-1, 1, config.across_px)[:, None]
            dirt_transmission = 1 - faults.window_dirt * np.exp(-((6 * across - 2) ** 4))
            light = (1 - config.vignette * across**2) * dirt_transmission
            self._illumination = np.broadcast_to(255 * light * config.tint_bgr, scene.shape).astype(np.uint8, order="C")
        if faults.defocus_px:
            scene = cv2.GaussianBlur(scene, (0, 0), faults.defocus_px)
        if config.gamma != 1:
            cv2.LUT(scene, self._response_table, scene)
        self._noise_row = (self._noise_row + int(self._rng.integers(1, _EXTRA_NOISE_ROWS))) % _EXTRA_NOISE_ROWS
        cv2.multiply(scene, self._illumination, scene, scale=self._sample_light_level() / 255)
        cv2.add(scene, self._noise[self._noise_row : self._noise_row + len(scene)], scene, dtype=cv2.CV_8U)
        if config.mono:
            scene = cv2.cvtColor(scene, cv2.COLOR_BGR2GRAY)
        elif config.bayer:
            scene = _apply_bayer_filter(scene)
        if config.direction in ("up", "left"):
            scene = cv2.flip(scene, 0)
        if config.direction in ("left", "right"):
            scene = cv2.transpose(scene)
        return scene.reshape(*scene.shape[:2], -1)


def _render_shadow(sprite: Image, opacity: float, penumbra_px: float) -> Image:
    """Return a black sprite whose alpha is the silhouette of `sprite`, blurred by `penumbra_px`, times `opacity`."""
    silhouette = np.pad(sprite[..., 3], math.ceil(3 * penumbra_px))
    shadow = np.zeros((*silhouette.shape, 4), np.uint8)
    shadow[..., 3] = cv2.convertScaleAbs(cv2.GaussianBlur(silhouette, (0, 0), penumbra_px), alpha=opacity)
    return shadow


def _apply_bayer_filter(image: Image) -> Image:
    """Sample one channel of each pixel in an RGGB pattern, and interpolate the other two bilinearly."""
    mosaic = image[..., 1].copy()
    mosaic[::2, ::2] = image[::2, ::2, 2]
    mosaic[1::2, 1::2] = image[1::2, 1::2, 0]
    return cv2.cvtColor(mosaic, cv2.COLOR_BayerBG2BGR)
