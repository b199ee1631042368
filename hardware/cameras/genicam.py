"""The driver for GigE Vision, USB3 Vision and other GenICam cameras, through the vendor's GenTL producer."""

import logging
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from genicam import genapi, gentl
from harvesters.core import Callback, Harvester

from seedline.hardware.cameras.base import BUFFERED_FRAMES, Image
from seedline.hardware.cameras.driver import RawFrame, normalize_image
from seedline.hardware.cameras.genicam_features import GenicamConfig, GenicamFeatures
from seedline.hardware.clock import Clock
from seedline.hardware.errors import DeviceError


class _PixelLayout(NamedTuple):
    bytes_per_pixel: int
    bgr_conversion: int | None = None  # an OpenCV color conversion code


# The genicam binding holds the GIL while it waits for a buffer, so the driver polls and sleeps in Python instead.
_FETCH_TIMEOUT_S = 1e-5  # harvesters treats 0 as no timeout
_POLL_INTERVAL_S = 0.001
_GENICAM_ERRORS = (gentl.GenericException, genapi.GenericException)
_8_BIT_FORMATS = {
    "Mono8": _PixelLayout(1),
    "BGR8": _PixelLayout(3),
    "BGR8Packed": _PixelLayout(3),
    "BGRa8": _PixelLayout(4),
    "RGB8": _PixelLayout(3, cv2.COLOR_RGB2BGR),
    "RGB8Packed": _PixelLayout(3, cv2.COLOR_RGB2BGR),
    "RGBa8": _PixelLayout(4, cv2.COLOR_RGBA2BGR),
    # OpenCV's two-letter Bayer codes name another corner of the mosaic than GenICam does. The four-letter codes agree.
    "BayerRG8": _PixelLayout(1, cv2.COLOR_BayerRGGB2BGR),
    "BayerGR8": _PixelLayout(1, cv2.COLOR_BayerGRBG2BGR),
    "BayerGB8": _PixelLayout(1, cv2.COLOR_BayerGBRG2BGR),
    "BayerBG8": _PixelLayout(1, cv2.COLOR_BayerBGGR2BGR),
}
# Each pixel is in the lower bits of two bytes.
_16_BIT_FORMATS = dict.fromkeys(("Mono10", "Mono12", "Mono14", "Mono16"), _PixelLayout(2))
_FORMATS = _8_BIT_FORMATS | _16_BIT_FORMATS


class _EventCounter(Callback):  # type: ignore[misc]
    count = 0

    def emit(self, context: object = None) -> None:  # noqa: ARG002
        self.count += 1


class GenicamDriver:
    """A `CameraDriver` that opens, configures and starts one GenICam camera through harvesters."""

    def __init__(self, config: GenicamConfig, clock: Clock) -> None:
        self.name = f"GenICam camera {config.serial}" if config.serial else "GenICam camera"
        self._config = config
        self._clock = clock
        self._incomplete_counter = _EventCounter()
        logging.getLogger("harvesters.core").setLevel(logging.CRITICAL)  # it logs a traceback for each error
        with ExitStack() as stack:
            harvester = Harvester()
            stack.callback(harvester.reset)
            try:
                self._acquirer = harvester.create(self._find_device_index(harvester))
                stack.callback(self._acquirer.destroy)
                self._start_acquisition()
            except _GENICAM_ERRORS as error:
                raise DeviceError(
                    f"{self.name}: it cannot be opened: {' '.join(str(error).split())}. "
                    "Close any other program that uses it, and check its cable and address."
                ) from None
            self._resources = stack.pop_all()

    @property
    def incomplete_count(self) -> int:
        """The number of incomplete buffers that were discarded."""
        return self._incomplete_counter.count

    def capture_frame(self) -> RawFrame | None:
        """Return the next complete frame. If none is ready, sleep for one poll interval and return None."""
        buffer = self._acquirer.try_fetch(timeout=_FETCH_TIMEOUT_S, is_raw=True)
        if buffer is None:
            self._clock.sleep_until(self._clock.get_time_s() + _POLL_INTERVAL_S)
            return None
        arrival_s = self._clock.get_time_s()
        try:
            pixels = self._unpack_buffer(buffer)
            timestamp_s = _read_info(buffer, "timestamp_ns") / 1e9 or _read_info(buffer, "timestamp") * self._tick_s
            if pixels is None:
                self._incomplete_counter.emit()
                return None
            if timestamp_s:
                return RawFrame(pixels, timestamp_s, arrival_s)
            return RawFrame(pixels, _read_info(buffer, "frame_id") / self._config.fps, arrival_s, is_frame_count=True)
        finally:
            buffer.parent.queue_buffer(buffer)

    def close(self) -> None:
        """Stop acquisition and release the camera and the producer."""
        with suppress(*_GENICAM_ERRORS):  # a disconnected camera cannot be stopped
            self._resources.close()

    def _find_device_index(self, harvester: Any) -> int:
        for producer in self._find_producers():
            harvester.add_file(str(producer))
        harvester.update()
        serials = [
            str(_read_info(device.module, "serial_number") or device.id_) for device in harvester.device_info_list
        ]
        if not serials:
            raise DeviceError(
                f"{self.name}: no camera was found. Check its cable and power, that a GigE camera is on this "
                "computer's subnet, and that camera.producer is its vendor's file for this CPU architecture."
            )
        if self._config.serial in serials:
            return serials.index(self._config.serial)
        if self._config.serial is None and len(serials) == 1:
            return 0
        raise DeviceError(f"{self.name}: the cameras found are {', '.join(serials)}. Set camera.serial to one of them.")

    def _find_producers(self) -> list[Path]:
        if producer := self._config.producer:
            if not producer.is_file():
                raise DeviceError(f"{producer}: there is no such GenTL producer. Check camera.producer.")
            return [producer]
        directories = filter(None, os.environ.get("GENICAM_GENTL64_PATH", "").split(os.pathsep))
        if producers := sorted({file.resolve() for directory in directories for file in Path(directory).glob("*.cti")}):
            return producers
        raise DeviceError(
            f"{self.name}: no GenTL producer was found. Install the vendor's SDK, and set camera.producer "
            "to its .cti file."
        )

    def _start_acquisition(self) -> None:
        acquirer = self._acquirer
        features = GenicamFeatures(self.name, acquirer.remote_device.node_map)
        features.apply_config(self._config)
        self.exposure_s = features.read_exposure_s()
        self._pixel_format = features.read_value("PixelFormat")
        supported_formats = _FORMATS if self._config.keep_bit_depth else _8_BIT_FORMATS
        if self._pixel_format not in supported_formats:
            raise DeviceError(
                f"{self.name}: Seedline cannot read {self._pixel_format}. "
                f"Set camera.pixel_format to one of {', '.join(supported_formats)}."
            )
        self._shape = (features.read_value("Height"), features.read_value("Width"))
        tick_hz = _read_info(acquirer.device.module, "timestamp_frequency")
        tick_hz = tick_hz or features.read_value("GevTimestampTickFrequency")
        self._tick_s = 1 / tick_hz if tick_hz else 0.0
        acquirer.num_buffers = BUFFERED_FRAMES
        acquirer.timeout_period_on_update_event_data_call = 0
        acquirer.add_callback(acquirer.Events.INCOMPLETE_BUFFER, self._incomplete_counter)
        acquirer.start()

    def _unpack_buffer(self, buffer: Any) -> Image | None:
        """Copy the image out of `buffer`, or return None if rows are missing.

        The raw bytes are read here, because the arrays of harvesters include the padding at the end of each row.
        """
        row_count, column_count = self._shape
        bytes_per_pixel, bgr_conversion = _FORMATS[self._pixel_format]
        if 0 < _read_info(buffer, "delivered_image_height") < row_count:
            return None
        shape = (row_count, column_count, bytes_per_pixel)
        strides = (column_count * bytes_per_pixel + _read_info(buffer, "padding_x"), bytes_per_pixel, 1)
        view: Image = np.ndarray(shape, np.uint8, buffer.raw_buffer, _read_info(buffer, "image_offset"), strides)
        image = view.copy() if bgr_conversion is None else cv2.cvtColor(view, bgr_conversion)
        if self._pixel_format in _16_BIT_FORMATS:
            return image.view("<u2")
        return normalize_image(image, mono=self._config.mono)


def _read_info(source: Any, attribute: str) -> Any:
    """Return an attribute of a GenTL object, or 0 if the producer omits it, which GenTL allows for nearly all."""
    try:
        return getattr(source, attribute)
    except gentl.GenericException:
        return 0
