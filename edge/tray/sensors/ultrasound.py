"""The heat damage sensor: takes an infrared image of one maize kernel, and then laser ultrasound shots."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from seedline.edge.settings.tray_sensors import OscilloscopeSettings, UltrasoundSettings
from seedline.edge.tray.sensors.base import (
    InvalidMeasurementError,
    MappedProbe,
    MeasurementFailure,
    MeasurementGenerator,
    SensorReading,
)
from seedline.hardware.cameras.base import Camera
from seedline.hardware.clock import Clock
from seedline.hardware.errors import DeviceError
from seedline.hardware.oscilloscope import Oscilloscope, OscilloscopeSetup, Waveform
from seedline.models.arrays import Array
from seedline.models.errors import InputError
from seedline.models.heat_damage.card import FusionCard, TraceFormat
from seedline.models.heat_damage.infrared_patch import (
    PATCH_SIDE_PX,
    KernelOutline,
    convert_to_grey,
    extract_patch,
    find_kernels,
    normalize_to_uint8,
)
from seedline.models.heat_damage.options import format_frequency
from seedline.models.heat_damage.shot_averaging import ShotSeries, find_repeatability_problem
from seedline.models.heat_damage.trace import is_same_rate
from seedline.models.heat_damage.trace_features import TraceFeatures, analyze_trace

_TRIGGER_POLL_INTERVAL_S = 0.002
_TRIGGER_TIMEOUT_PULSES = 5  # a single missed trigger only delays the shot by one pulse
_MIN_TRIGGER_TIMEOUT_S = 0.25
# Limits relative to the area of a typical kernel.
_MIN_AREA_RATIO = 0.4
_DOUBLE_AREA_RATIO = 1.5
_MAX_AREA_RATIO = 2.6
_MIN_AMPLITUDE_RATIO = 0.5  # relative to the weakest training trace
_THUMBNAIL_PX = 64


class TimeBase(NamedTuple):
    """The start, sample rate and length of an oscilloscope record."""

    start_s: float  # relative to the trigger; the profile's `start_us` overrides it
    sample_rate_hz: float
    sample_count: int


class MaizeMeasurement(NamedTuple):
    """The infrared image and the ultrasound shots of one kernel."""

    pixels: Array  # the unprocessed camera frame
    outline: KernelOutline
    shots: ShotSeries | None


class UltrasoundProbe:
    """Measures the kernel in one pocket.

    If `time_base` is None, it takes only the image. `typical_area_px` is the expected kernel area, or None.
    """

    def __init__(
        self,
        settings: UltrasoundSettings,
        time_base: TimeBase | None,
        typical_area_px: float | None,
        open_camera: Callable[[], Camera],
        open_scope: Callable[[], Oscilloscope],
        clock: Clock,
    ) -> None:
        self._settings = settings
        self._typical_area_px = typical_area_px
        self._clock = clock
        self._setup = (
            _build_oscilloscope_setup(settings.oscilloscope, time_base) if settings.oscilloscope and time_base else None
        )
        self._open_camera = open_camera
        self._open_scope = open_scope
        self._camera: Camera | None = None
        self._scope: Oscilloscope | None = None

    def open(self) -> None:
        """Open the camera, and open and configure the oscilloscope if traces are needed."""
        self._camera = self._open_camera()
        if self._setup:
            self._scope = self._open_scope()
            self._scope.apply_setup(self._setup)

    def measure_pockets(self, pocket_mask: Sequence[bool]) -> MeasurementGenerator[MaizeMeasurement]:  # noqa: ARG002
        """Take an image and, only if it shows exactly one kernel, fire the laser and record the shots."""
        pixels = yield from self._acquire_image()
        outline = self._select_single_kernel(find_kernels(convert_to_grey(pixels)))
        if isinstance(outline, MeasurementFailure):
            return [outline]
        if not self._setup:
            return [MaizeMeasurement(pixels, outline, None)]
        shots = []
        for _ in range(self._settings.shots):
            shots.append((yield from self._acquire_shot()))  # noqa: PERF401
        yield False
        if len({(len(shot.volts), shot.sample_rate_hz) for shot in shots}) > 1:
            raise DeviceError(
                "The oscilloscope's time base changed between two shots. Do not use its front panel while sorting."
            )
        volts = np.stack([shot.volts for shot in shots])
        return [MaizeMeasurement(pixels, outline, ShotSeries(volts, shots[0].sample_rate_hz, self._setup.start_s))]

    def close(self) -> None:
        """Close the devices that are open."""
        for device in (self._scope, self._camera):
            if device:
                device.close()
        self._scope = None
        self._camera = None

    def _acquire_image(self) -> Generator[bool, None, Array]:
        """Return the first frame that is exposed after this call, when the carrier has settled."""
        assert self._camera
        settled_s = self._clock.get_time_s()
        while frame := self._camera.read():
            if frame.exposed_s >= settled_s:
                return frame.pixels.copy()  # the camera may reuse its buffer
            yield False
        raise DeviceError("ultrasound.camera: the recording has ended. Set `loop: true` to play it again.")

    def _select_single_kernel(self, outlines: Sequence[KernelOutline]) -> KernelOutline | MeasurementFailure:
        if not outlines:
            return MeasurementFailure.EMPTY
        area_ratio = outlines[0].area_px / self._typical_area_px if self._typical_area_px else 1
        if not _MIN_AREA_RATIO < area_ratio < _MAX_AREA_RATIO:
            raise InvalidMeasurementError(
                f"The object in the pocket has {area_ratio:.1f} times the area of the model's kernels. "
                "If it is a kernel, restore the infrared camera's setup from training."
            )
        return (
            MeasurementFailure.DOUBLE
            if len(outlines) > 1 or outlines[0].is_pair or area_ratio > _DOUBLE_AREA_RATIO
            else outlines[0]
        )

    def _acquire_shot(self) -> Generator[bool, None, Waveform]:
        assert self._scope
        timeout_s = max(_TRIGGER_TIMEOUT_PULSES / self._settings.laser_hz, _MIN_TRIGGER_TIMEOUT_S)
        self._scope.arm_trigger()
        yield True
        deadline_s = self._clock.get_time_s() + timeout_s
        while True:
            # Read the clock before polling, so that a stall of this process is not reported as a missed trigger.
            is_timed_out = self._clock.get_time_s() > deadline_s
            if shot := self._scope.poll_waveform():
                break
            if is_timed_out:
                raise InvalidMeasurementError(
                    f"The oscilloscope received no trigger for {timeout_s * 1e3:.0f} ms. "
                    "Check that the laser fires, its sync cable, and ultrasound.oscilloscope.trigger_level_v."
                )
            self._clock.sleep_until(self._clock.get_time_s() + _TRIGGER_POLL_INTERVAL_S)
            yield True
        if shot.clipped:
            raise InvalidMeasurementError("The trace is clipped. Increase ultrasound.oscilloscope.range_v.")
        return shot


def _build_oscilloscope_setup(scope: OscilloscopeSettings, time_base: TimeBase) -> OscilloscopeSetup:
    start_s = time_base.start_s if scope.start_us is None else scope.start_us / 1e6
    return OscilloscopeSetup(
        channel=scope.channel,
        range_v=scope.range_v,
        trigger_channel=scope.trigger_channel,
        trigger_level_v=scope.trigger_level_v,
        start_s=start_s,
        sample_rate_hz=time_base.sample_rate_hz,
        sample_count=time_base.sample_count,
        commands=scope.commands,
    )


class UltrasoundSensor(MappedProbe[MaizeMeasurement, SensorReading]):
    """An ultrasound probe whose readings are inputs for the model of `card`."""

    def __init__(
        self,
        settings: UltrasoundSettings,
        card: FusionCard,
        open_camera: Callable[[], Camera],
        open_scope: Callable[[], Oscilloscope],
        clock: Clock,
    ) -> None:
        _check_model_compatibility(settings, card)
        self._card = card
        trace_format = card.trace
        time_base = (
            TimeBase(trace_format.start_s, trace_format.sample_rate_hz, trace_format.sample_count)
            if trace_format
            else None
        )
        kernel_area_px = card.image.kernel_area_px if card.image else None
        super().__init__(
            UltrasoundProbe(settings, time_base, kernel_area_px, open_camera, open_scope, clock), self._build_reading
        )

    def open(self) -> None:
        """Open the devices, and run the feature code once so that imports and compilation delay no kernel."""
        super().open()
        trace_format = self._card.trace
        features = (
            analyze_trace(np.sin(np.arange(64)), trace_format.sample_rate_hz, trace_format.analysis_config).features
            if trace_format
            else None
        )
        self._card.build_input_row(features, np.eye(PATCH_SIDE_PX))

    def _build_reading(self, measurement: MaizeMeasurement) -> SensorReading:
        trace_format = self._card.trace
        grey = convert_to_grey(measurement.pixels)
        features = (
            _compute_trace_features(measurement.shots, trace_format) if trace_format and measurement.shots else None
        )
        return SensorReading(
            self._card.build_input_row(features, extract_patch(grey, measurement.outline)),
            _create_thumbnail(grey, measurement.outline),
        )


def _check_model_compatibility(settings: UltrasoundSettings, card: FusionCard) -> None:
    if card.trace and not settings.oscilloscope:
        raise InputError("ultrasound.oscilloscope: the model classifies traces, so this section is required.")
    if card.trace and (problem := card.trace.analysis_config.describe_nyquist_violation(card.trace.sample_rate_hz)):
        raise InputError(f"The ultrasound model cannot sort: {problem}. Train it with lower bands.")
    if card.image and not card.image.kernel_area_px:
        raise InputError(
            "The ultrasound model cannot sort: its training images showed no kernel on a plain background. "
            "Train it on uncropped images from the station's camera."
        )


def _compute_trace_features(shots: ShotSeries, trace_format: TraceFormat) -> TraceFeatures:
    sample_count = shots.volts.shape[1]
    if sample_count != trace_format.sample_count or not is_same_rate(shots.sample_rate_hz, trace_format.sample_rate_hz):
        violation = trace_format.analysis_config.describe_nyquist_violation(shots.sample_rate_hz)
        consequence = f", so {violation}" if violation else ""
        sample_rate = format_frequency(shots.sample_rate_hz)
        raise DeviceError(
            f"The oscilloscope gives {sample_count:,} samples at {sample_rate}{consequence}. "
            f"The model needs {trace_format.sample_count:,} at {format_frequency(trace_format.sample_rate_hz)}. "
            "Train it on traces from this oscilloscope."
        )
    if shot_problem := find_repeatability_problem(shots, trace_format.analysis_config):
        raise InvalidMeasurementError(shot_problem)
    features = analyze_trace(shots.mean_trace.volts, trace_format.sample_rate_hz, trace_format.analysis_config).features
    if features.peak_to_peak_v < _MIN_AMPLITUDE_RATIO * trace_format.min_peak_to_peak_v:
        raise InvalidMeasurementError(
            f"The echo is {features.peak_to_peak_v:.3g} V peak to peak, far below the weakest training trace "
            f"({trace_format.min_peak_to_peak_v:.3g} V). Check the probe's coupling and the laser."
        )
    return features


def _create_thumbnail(grey: Array, outline: KernelOutline) -> Array:
    side_px = int(min(1.15 * outline.axes_px[1], max(grey.shape)))
    patch = cv2.getRectSubPix(grey, (side_px, side_px), outline.centre_px)
    resized = cv2.resize(patch, (_THUMBNAIL_PX, _THUMBNAIL_PX), interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(normalize_to_uint8(resized), cv2.COLOR_GRAY2BGR)
