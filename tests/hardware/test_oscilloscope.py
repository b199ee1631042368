"""The oscilloscope driver, through PyVISA on a loopback socket."""

from contextlib import closing

import numpy as np
import pytest
from ultrasound_harness import create_harness, serve_oscilloscope

from seedline.hardware.errors import DeviceError
from seedline.hardware.oscilloscope import Oscilloscope, OscilloscopeSetup, open_visa_instrument
from seedline.hardware.sim.tray.maize_model import SimulatedMaizeKernel, compute_echo

SETUP = OscilloscopeSetup(2, 2.0, None, 1.5, 4e-6, 1e8, 1000)


@pytest.fixture
def harness(rng):
    return create_harness(rng)


@pytest.fixture
def tcp_harness(harness):
    with serve_oscilloscope(harness):
        yield harness


def acquire_waveform(harness, setup=SETUP):
    with closing(Oscilloscope("scope", open_visa_instrument(harness.resource, "@py"))) as scope:
        scope.apply_setup(setup)
        scope.arm_trigger()
        assert scope.poll_waveform() is None
        harness.window.laser_on = True
        harness.clock.sleep_until(harness.clock.get_time_s() + 0.06)
        return scope.poll_waveform()


def test_waveform_is_transferred_as_binary_block(tcp_harness):
    shot = acquire_waveform(tcp_harness)
    expected = compute_echo(SimulatedMaizeKernel.from_grade(1, 0), 4e-6 + np.arange(1000) / 1e8)
    assert shot.sample_rate_hz == pytest.approx(1e8)
    assert not shot.clipped
    assert np.std(shot.volts - expected) < 0.03 < np.std(expected)


def test_binary_block_may_contain_line_terminator(tcp_harness):
    block = b"#42000" + b"\x0a\x0a\x00\x81" * 500 + b"\n"
    tcp_harness.modify_reply = lambda reply: block if reply[:1] == b"#" else reply
    assert acquire_waveform(tcp_harness).volts == pytest.approx([(0x0A0A - 0x8000) / 25600, 0.01] * 500)


@pytest.mark.parametrize(
    ("prefix", "replacement", "message"),
    [
        (b"KEYSIGHT", b"RIGOL TECHNOLOGIES,DS1054Z,1,1\n", "identifies as 'RIGOL"),
        (b'+0,"No', b'-222,"Data out of range"\n', "rejects `:STOP`: -222"),
        (b"#", b"#42000" + b"\x01\x80" * 600, "no valid response"),
        (b"#", b"#42000" + b"\x00\x00" * 1000 + b"\n", "incomplete"),
        (b"+1,+0,", b"what?\n", "no valid response"),
    ],
    ids=["other vendor", "rejected command", "truncated block", "missing samples", "malformed preamble"],
)
def test_invalid_response_raises_device_error(tcp_harness, prefix, replacement, message):
    tcp_harness.modify_reply = lambda reply: replacement if reply.startswith(prefix) else reply
    with pytest.raises(DeviceError, match=f"scope: .*{message}"):
        acquire_waveform(tcp_harness)


def test_unplugged_oscilloscope_raises_device_error(harness):
    scope = Oscilloscope("scope", harness.instrument)
    harness.window.faults.unplugged = True
    with pytest.raises(DeviceError, match="scope: .*unplugged"):
        scope.arm_trigger()
