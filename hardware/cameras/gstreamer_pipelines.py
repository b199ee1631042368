"""Builds GStreamer pipeline descriptions. The settings import this module, so it must not import OpenCV."""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

ArgusWhiteBalance = Literal[
    "off", "incandescent", "fluorescent", "warm-fluorescent", "daylight", "cloudy-daylight", "twilight", "shade"
]

_EXPOSURE_UNITS_PER_MS = {"exposure_100us": 10, "exposure_us": 1e3, "exposure_ns": 1e6}
PLACEHOLDERS = {"fps": "fps", "gain": "gain", "white_balance": "white_balance"} | dict.fromkeys(
    _EXPOSURE_UNITS_PER_MS, "exposure_ms"
)
"""Maps each `$name` that a pipeline may contain to the profile key that provides its value."""

_PLACEHOLDER_PATTERN = re.compile(r"\$([a-z]\w*)")


@dataclass(frozen=True, slots=True)
class PipelineConfig:
    """The settings of a GStreamer camera. Fields are filled by name from the profile's `camera` section."""

    fps: float
    exposure_ms: float | None
    gain: float | None
    white_balance: str | None
    mono: bool
    keep_bit_depth: bool

    @property
    def exposure_s(self) -> float:
        """The exposure time, or 0 if the profile does not give it."""
        return (self.exposure_ms or 0) / 1e3


def find_placeholders(source: str) -> list[str]:
    """Return the names of the `$name` placeholders in the pipeline `source`."""
    return _PLACEHOLDER_PATTERN.findall(source)


def build_argus_source(sensor_id: int, sensor_mode: int | None, width_px: int, height_px: int) -> str:
    """Return the pipeline source for a Jetson's CSI camera, with placeholders for the controls.

    Ranges of a single value disable automatic exposure. Noise reduction is off because it blends frames, which smears
    moving seeds, and edge enhancement is off because it adds halos around them.
    """
    mode = "" if sensor_mode is None else f" sensor-mode={sensor_mode}"
    return (
        f'nvarguscamerasrc sensor-id={sensor_id}{mode} exposuretimerange="$exposure_ns $exposure_ns" '
        'gainrange="$gain $gain" ispdigitalgainrange="1 1" aelock=true wbmode=$white_balance awblock=true '
        "aeantibanding=0 tnr-mode=0 ee-mode=0 "
        f"! video/x-raw(memory:NVMM),format=NV12,width={width_px},height={height_px},framerate=$fps "
        "! nvvidconv ! video/x-raw,format=BGRx"
    )


def build_pipeline(source: str, config: PipelineConfig) -> str:
    """Return `source` with its placeholders replaced, a trailing `appsink` removed, and a format conversion added."""
    frame_rate = Fraction(config.fps).limit_denominator(1001)
    values = {"fps": f"{frame_rate.numerator}/{frame_rate.denominator}", "white_balance": str(config.white_balance)}
    if config.gain is not None:
        values["gain"] = f"{config.gain:g}"
    if config.exposure_ms is not None:
        values |= {name: str(round(config.exposure_ms * units)) for name, units in _EXPOSURE_UNITS_PER_MS.items()}
    without_sink = re.sub(r"!\s*appsink\b[^!]*$", "", source.replace("\n", " ")).strip()
    substituted = _PLACEHOLDER_PATTERN.sub(lambda match: values[match[1]], without_sink)
    format_8_bit = "GRAY8" if config.mono else "BGR"
    pixel_format = "GRAY16_LE" if config.keep_bit_depth else format_8_bit
    return f"{substituted} ! videoconvert ! video/x-raw,format={pixel_format}"
