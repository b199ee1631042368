"""A simulated InfiniiVision oscilloscope on the simulated tray. It implements SCPI, so the real driver controls it."""

import math
import re
from typing import Any

import numpy as np

from seedline.hardware.clock import Clock
from seedline.hardware.sim.tray.infrared_camera import get_visible_kernels
from seedline.hardware.sim.tray.maize_model import compute_echo, simulate_shot
from seedline.hardware.sim.tray.sensor_window import SensorWindow

_ARM_DELAY_S = 0.002
_STORE_DELAY_S = 0.001
_CODES_ON_SCREEN = 200  # of 256
_DEFAULT_SETTINGS = {
    "CHAN:DISP": "1", "CHAN:PROB": "1", "CHAN:RANG": "40", "CHAN:OFFS": "0", "CHAN:IMP": "ONEM", "CHAN:BWL": "0",
    "TIM:RANG": "1e-3", "TIM:REF": "CENT", "TIM:POS": "0", "ACQ:TYPE": "NORM",
    "TRIG:MODE": "EDGE", "TRIG:SWE": "AUTO", "TRIG:EDGE:SOUR": "CHAN", "TRIG:EDGE:SLOP": "POS", "TRIG:EDGE:LEV": "0",
    "WAV:SOUR": "CHAN", "WAV:FORM": "BYTE", "WAV:BYT": "MSBF", "WAV:UNS": "1",
    "WAV:POIN:MODE": "NORM", "WAV:POIN": "1000",
}  # fmt: skip


class SimulatedOscilloscope:
    """An SCPI oscilloscope in virtual time, which also implements the `VisaInstrument` interface."""

    timeout = 0.0

    def __init__(self, window: SensorWindow, clock: Clock, rng: np.random.Generator, laser_hz: float) -> None:
        self._window = window
        self._clock = clock
        self._rng = rng
        self._laser_hz = laser_hz
        self._settings = dict(_DEFAULT_SETTINGS)
        self._errors = list[str]()
        self._next_pulse: int | None = None  # the index of the next laser pulse; None unless armed
        self._triggered = False
        self._busy_until_s = -math.inf
        self._volts = np.zeros(0)

    def handle_message(self, message: bytes) -> bytes:
        """Execute the commands in one SCPI `message`, and return the reply bytes."""
        if self._window.faults.unplugged:
            raise ConnectionError("the simulated oscilloscope is unplugged")
        self._process_due_pulses()
        replies = [
            self._execute_command(*command.strip().partition(" ")[::2]) for command in message.decode().split(";")
        ]
        encoded = [reply.encode() if isinstance(reply, str) else reply for reply in replies if reply is not None]
        return b";".join(encoded) + b"\n" if encoded else b""

    def query(self, message: str) -> str:
        """Execute `message` and return the text reply."""
        return self.handle_message(message.encode()).decode()

    def query_binary_values(self, message: str, **options: Any) -> Any:
        """Execute `message` and decode the reply as an IEEE 488.2 binary block."""
        from pyvisa.util import from_ieee_block

        return from_ieee_block(self.handle_message(message.encode()), **options)

    def close(self) -> None:
        """Do nothing, because the simulator holds no resource."""

    def _execute_command(self, header: str, value: str) -> str | bytes | None:
        match key := re.sub(r"[a-z\d]|^:", "", header):  # the SCPI short form, without the channel number
            case "*IDN?":
                return "KEYSIGHT TECHNOLOGIES,Simulated InfiniiVision,0,0"
            case "*OPC?":
                return "1"
            case "SYST:ERR?":
                return self._errors.pop(0) if self._errors else '+0,"No error"'
            case "TER?":
                triggered = self._triggered
                self._triggered = False
                return "+1" if triggered else "+0"
            case "OPER:COND?":
                return "+8" if self._next_pulse is not None or self._clock.get_time_s() < self._busy_until_s else "+0"
            case "WAV:PRE?":
                return self._format_preamble()
            case "WAV:DATA?":
                return self._encode_data_block()
            case "*RST":
                self._settings = dict(_DEFAULT_SETTINGS)
            case "*CLS":
                self._errors.clear()
            case "STOP":
                self._next_pulse = None
            case "SING":
                self._next_pulse = math.ceil((self._clock.get_time_s() + _ARM_DELAY_S) * self._laser_hz)
            case _ if key in self._settings:
                self._settings[key] = value if value[:1] in "+-.0123456789" else re.sub(r"[a-z\d]", "", value)
            case _:
                self._errors.append('-113,"Undefined header"')
        return None

    def _process_due_pulses(self) -> None:
        faults = self._window.faults
        while (
            self._next_pulse is not None and (fired_s := self._next_pulse / self._laser_hz) <= self._clock.get_time_s()
        ):
            self._next_pulse += 1
            if self._window.is_laser_on(fired_s) and self._rng.random() >= faults.frame_loss_fraction:
                times_s = self._compute_sample_times_s()
                echo_v = sum(
                    (compute_echo(kernel, times_s) for kernel in get_visible_kernels(self._window)),
                    np.zeros(len(times_s)),
                )
                self._volts = simulate_shot(echo_v * faults.laser_power * faults.coupling, times_s, self._rng)
                self._next_pulse = None
                self._triggered = True
                self._busy_until_s = fired_s + _STORE_DELAY_S

    def _compute_sample_times_s(self) -> Any:
        span_s = float(self._settings["TIM:RANG"])
        point_count = int(self._settings["WAV:POIN"])
        return float(self._settings["TIM:POS"]) + span_s * (np.arange(point_count) / point_count - 0.5)

    def _format_preamble(self) -> str:
        is_word = self._settings["WAV:FORM"] == "WORD"
        times_s = self._compute_sample_times_s()
        scale = 256 if is_word else 1
        step_v = float(self._settings["CHAN:RANG"]) / _CODES_ON_SCREEN / scale
        time_fields = f"{times_s[1] - times_s[0]:+.8E},{times_s[0]:+.8E},+0"
        format_code = 1 if is_word else 0
        return f"+{format_code},+0,+{len(self._volts)},+1,{time_fields},{step_v:+.8E},+0.0E+00,+{128 * scale}"

    def _encode_data_block(self) -> bytes:
        """Encode the waveform as an IEEE 488.2 block of 8-bit codes. The WORD format has them in the upper byte."""
        codes = np.clip(np.round(self._volts * _CODES_ON_SCREEN / float(self._settings["CHAN:RANG"])) + 128, 1, 255)
        if self._settings["WAV:FORM"] == "WORD":
            data = (codes * 256).astype("<u2" if self._settings["WAV:BYT"] == "LSBF" else ">u2").tobytes()
        else:
            data = codes.astype(np.uint8).tobytes()
        return b"#8%08d%b" % (len(data), data)
