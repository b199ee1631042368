"""An SCPI driver for Keysight InfiniiVision oscilloscopes.

Every message is a query. After a command without a reply, the next message would wait for TCP's delayed
acknowledgement, which takes most of the interval between two shots.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from seedline.hardware.errors import DeviceError

_RUNNING_BIT = 1 << 3  # in the operation status register
_WORD_FORMAT = 1
# The limits of the ADC. Code 0 marks a missing sample.
_MIN_CODE = 0x0100
_MAX_CODE = 0xFF00
_RESET_TIMEOUT_MS = 10_000
_REPLY_TIMEOUT_MS = 400


class VisaInstrument(Protocol):
    """The subset of a PyVISA resource that the driver uses."""

    timeout: float

    def query(self, message: str) -> str:
        """Send `message` and return the text reply."""

    def query_binary_values(self, message: str, *, datatype: Any, is_big_endian: bool, container: Any) -> Any:
        """Send `message` and decode the reply as an IEEE 488.2 binary block."""

    def close(self) -> None:
        """Close the connection."""


@dataclass(frozen=True, slots=True)
class OscilloscopeSetup:
    """The channel, trigger and time base settings for one acquisition."""

    channel: int
    range_v: float  # the full vertical range
    trigger_channel: int | None  # None for the external input
    trigger_level_v: float
    start_s: float  # the time of the first sample, relative to the trigger
    sample_rate_hz: float
    sample_count: int
    commands: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Waveform:
    """The voltage samples of one triggered acquisition."""

    volts: NDArray[np.float64]
    sample_rate_hz: float
    clipped: bool


def open_visa_instrument(resource: str, library: str) -> VisaInstrument:
    """Open the VISA `resource` with the PyVISA backend `library`. Raise `DeviceError` on failure."""
    import pyvisa

    with _translate_visa_errors(resource):
        manager = pyvisa.ResourceManager(library)
        opened: Any = manager.open_resource(resource, read_termination="\n", write_termination="\n", open_timeout=2000)
    instrument: VisaInstrument = opened
    return instrument


class Oscilloscope:
    """Acquires single triggered waveforms. `name` identifies the instrument in error messages."""

    def __init__(self, name: str, instrument: VisaInstrument) -> None:
        self._name = name
        self._instrument = instrument
        self._triggered = False

    def apply_setup(self, setup: OscilloscopeSetup) -> None:
        """Reset the instrument, which clears any front panel changes, and apply `setup`."""
        with _translate_visa_errors(self._name):
            identity = self._instrument.query("*IDN?").strip()
            if not identity.upper().startswith(("KEYSIGHT", "AGILENT")):
                raise DeviceError(f"{self._name}: it identifies as {identity[:60]!r}. Use a Keysight InfiniiVision.")
            self._instrument.timeout = _RESET_TIMEOUT_MS
            self._instrument.query("*RST;*CLS;*OPC?")
            for command in _build_setup_commands(setup):
                self._instrument.query(f"{command};*OPC?")
                if int((error := self._instrument.query(":SYSTem:ERRor?").strip()).split(",")[0]):
                    raise DeviceError(f"{self._name}: it rejects `{command}`: {error}. Check ultrasound.oscilloscope.")
            self._instrument.timeout = _REPLY_TIMEOUT_MS

    def arm_trigger(self) -> None:
        """Arm a single acquisition on the next trigger. Reading `:TER?` clears the trigger event register."""
        with _translate_visa_errors(self._name):
            self._instrument.query(":STOP;*OPC?")
            self._instrument.query(":TER?")
            self._triggered = bool(int(self._instrument.query(":SINGle;:TER?")))

    def poll_waveform(self) -> Waveform | None:
        """Return the acquired waveform, or None until the instrument has triggered and stopped.

        Until then its memory still holds the previous waveform.
        """
        with _translate_visa_errors(self._name):
            self._triggered = self._triggered or bool(int(self._instrument.query(":TER?")))
            if not self._triggered or int(self._instrument.query(":OPERegister:CONDition?")) & _RUNNING_BIT:
                return None
            preamble = map(float, self._instrument.query(":WAVeform:PREamble?").split(","))
            data_format, _, point_count, _, interval_s, _, _, step_v, origin_v, reference_code = preamble
            codes = self._instrument.query_binary_values(
                ":WAVeform:DATA?", datatype="H", is_big_endian=False, container=np.array
            )
            if data_format != _WORD_FORMAT or len(codes) != point_count or not codes.all():
                raise DeviceError(f"{self._name}: the waveform is incomplete. Do not use the front panel.")
            clipped = codes.min() <= _MIN_CODE or codes.max() >= _MAX_CODE
            return Waveform((codes - np.float64(reference_code)) * step_v + origin_v, 1 / interval_s, bool(clipped))

    def close(self) -> None:
        """Close the connection, ignoring any error."""
        with suppress(DeviceError), _translate_visa_errors(self._name):
            self._instrument.close()


def _build_setup_commands(setup: OscilloscopeSetup) -> list[str]:
    channel = f"CHANnel{setup.channel}"
    span_s = setup.sample_count / setup.sample_rate_hz
    trigger = f"CHANnel{setup.trigger_channel}" if setup.trigger_channel else "EXTernal"
    return [
        ":STOP",
        f":{channel}:DISPlay ON",
        f":{channel}:PROBe 1",
        f":{channel}:RANGe {setup.range_v:g}",
        f":{channel}:OFFSet 0",
        f":TIMebase:RANGe {span_s:.6g}",
        ":TIMebase:REFerence CENTer",
        f":TIMebase:POSition {setup.start_s + span_s / 2:.6g}",
        ":TRIGger:MODE EDGE",
        f":TRIGger:EDGE:SOURce {trigger}",
        ":TRIGger:EDGE:SLOPe POSitive",
        f":TRIGger:EDGE:LEVel {setup.trigger_level_v:g}",
        ":TRIGger:SWEep NORMal",  # AUTO would acquire without a trigger
        ":ACQuire:TYPE NORMal",  # averaging in the instrument would hide a clipped or echo-free shot
        f":WAVeform:SOURce {channel}",
        ":WAVeform:FORMat WORD",
        ":WAVeform:BYTeorder LSBFirst",
        ":WAVeform:UNSigned 1",
        ":WAVeform:POINts:MODE NORMal",
        f":WAVeform:POINts {setup.sample_count}",
        *setup.commands,
    ]


@contextmanager
def _translate_visa_errors(name: str) -> Iterator[None]:
    try:
        yield
    except DeviceError:
        raise
    except Exception as error:  # PyVISA's backends raise arbitrary types, including a bare Exception
        cause = " ".join(str(error).split()).rstrip(".")[:200]
        raise DeviceError(f"{name}: no valid response: {cause}. Check its cable, power and address.") from None
