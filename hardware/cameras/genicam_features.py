"""Configures a GenICam camera by the standard feature names, or by the older names of early GigE cameras."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from genicam import genapi

from seedline.hardware.cameras.driver import verify_setting
from seedline.hardware.errors import DeviceError

_EXPOSURE_FEATURES = ("ExposureTime", "ExposureTimeAbs")  # in microseconds


@dataclass(frozen=True, slots=True)
class GenicamConfig:
    """The settings of a GenICam camera. Fields are filled by name from the profile's `camera` section."""

    producer: Path | None
    serial: str | None
    fps: float
    line_scan: bool
    width_px: int | None
    height_px: int | None
    pixel_format: str | None
    exposure_ms: float | None
    gain: float | None
    white_balance: tuple[float, float] | None
    features: list[str]  # each is Name=value
    mono: bool
    keep_bit_depth: bool


class GenicamFeatures:
    """Reads and writes the features in a camera's node map, and verifies each write."""

    def __init__(self, camera_name: str, node_map: Any) -> None:
        self._camera_name = camera_name
        self._node_map = node_map

    def apply_config(self, config: GenicamConfig) -> None:
        """Turn automatic modes off and apply `config`. The frame rate is last, because format and exposure limit it."""
        for name, value in (("AcquisitionMode", "Continuous"), ("TriggerMode", "Off")):
            self._set_if_present(name, value)
        for name in ("ExposureAuto", "GainAuto", "BalanceWhiteAuto"):
            self._set_if_present(name, "Off")
        if config.pixel_format:
            self._set_text("pixel_format", "PixelFormat", config.pixel_format)
        self._set_number("width_px", ("Width",), config.width_px)
        self._set_number("height_px", ("Height",), config.height_px)
        self._set_number("exposure_ms", _EXPOSURE_FEATURES, config.exposure_ms, tolerance=0.05, scale=1e3)
        self._set_number("gain", ("Gain", "GainAbs", "GainRaw"), config.gain, tolerance=0.05)
        for channel, ratio in zip(("Red", "Blue"), config.white_balance or (), strict=False):
            self._set_text("white_balance", "BalanceRatioSelector", channel)
            self._set_number("white_balance", ("BalanceRatio", "BalanceRatioAbs"), ratio, tolerance=0.02)
        for feature in config.features:
            name, _, text = feature.partition("=")
            self._set_text("features", name.strip(), text.strip())
        if self.read_value("TriggerMode") != "On":
            self._set_frame_rate(config)

    def read_value(self, *names: str) -> Any:
        """Return the value of the first feature in `names` that the camera has, or None if it has none of them."""
        node = self._find_node(*names)
        return None if node is None else node.value

    def read_exposure_s(self) -> float:
        """Return the exposure time, or 0 if the camera does not report it."""
        return float(self.read_value(*_EXPOSURE_FEATURES) or 0) / 1e6

    def _set_frame_rate(self, config: GenicamConfig) -> None:
        line_rate_features = ("AcquisitionLineRate", "AcquisitionLineRateAbs")
        if config.line_scan and self._find_node(*line_rate_features) is not None:
            self._set_if_present("AcquisitionLineRateEnable", "1")
            self._set_number("fps", line_rate_features, config.fps, tolerance=0.002, scale=self.read_value("Height"))
            return
        self._set_if_present("AcquisitionFrameRateEnable", "1")
        self._set_number("fps", ("AcquisitionFrameRate", "AcquisitionFrameRateAbs"), config.fps, tolerance=0.01)
        # Some cameras accept any rate, and report only in these features what the link and the sensor allow.
        resulting_fps = self.read_value("ResultingFrameRate", "ResultingFrameRateAbs", "AcquisitionResultingFrameRate")
        verify_setting(self._camera_name, "fps", config.fps, resulting_fps or config.fps, 0.01)

    def _set_if_present(self, name: str, text: str) -> None:
        if (node := self._find_node(name)) is not None and node.to_string() != text:
            self._set_text("driver", name, text)

    def _set_text(self, key: str, name: str, text: str) -> None:
        """Set the feature `name` from a string. `key` is the profile key that an error names."""
        node = self._require_node(key, name)
        is_enumeration = isinstance(node, genapi.IEnumeration)
        try:
            node.from_string(text)
        except genapi.GenericException:
            is_applied = False
        else:
            is_applied = not is_enumeration or node.value == text
        if not is_applied:
            choices = f" It supports {', '.join(node.symbolics)}." if is_enumeration else ""
            raise DeviceError(
                f"{self._camera_name}: the camera rejects {name}={text}, for camera.{key}.{choices} "
                "Look up the valid values in the vendor's viewer."
            )

    def _set_number(
        self, key: str, names: tuple[str, ...], requested: float | None, tolerance: float = 0, scale: float = 1
    ) -> None:
        """Set the first available feature in `names` to `requested * scale`, unless `requested` is None."""
        if requested is None:
            return
        node = self._require_node(key, *names)
        is_integer = isinstance(node, genapi.IInteger)
        try:
            node.value = round(requested * scale) if is_integer else float(requested * scale)
        except genapi.GenericException:
            steps = f" in steps of {node.inc / scale:g}" if is_integer else ""
            raise DeviceError(
                f"{self._camera_name}: the camera rejects {requested:g} for camera.{key}. "
                f"Choose from {node.min / scale:g} to {node.max / scale:g}{steps}."
            ) from None
        verify_setting(self._camera_name, key, requested, node.value / scale, tolerance)

    def _require_node(self, key: str, *names: str) -> Any:
        if (node := self._find_node(*names)) is None:
            raise DeviceError(
                f"{self._camera_name}: the camera has no feature {names[0]}, which camera.{key} needs. "
                "Look up its name in the vendor's viewer, and set it under camera.features instead."
            )
        return node

    def _find_node(self, *names: str) -> Any:
        for name in names:
            try:
                node = self._node_map.get_node(name)
            except genapi.LogicalErrorException:
                continue
            if node is not None and genapi.is_available(node):
                return node
        return None
