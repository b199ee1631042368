import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seedline.hardware.cameras.driver import RawFrame
from seedline.hardware.cameras.live import compute_frame_timeout_s, poll_with_timeout
from seedline.hardware.cameras.timestamps import FrameTimestamper
from seedline.hardware.clock import VirtualClock

FPS = 100
DELIVERY_DELAY_S = 0.004
PIXELS = np.zeros((1, 1, 1), np.uint8)
random_seeds = st.integers(0, 2**32 - 1)
drifts = st.floats(-200e-6, 200e-6)


def stamp_frames(exposed_s, timestamps_s, delays_s, is_frame_count=False):
    """Return the frame numbers and the errors of the exposure times. Delayed frames still arrive in order."""
    timestamper = FrameTimestamper(FPS, DELIVERY_DELAY_S)
    arrivals_s = np.maximum.accumulate(exposed_s + DELIVERY_DELAY_S + delays_s)
    frames = [
        timestamper.stamp_frame(RawFrame(PIXELS, timestamp_s, arrival_s, is_frame_count))
        for timestamp_s, arrival_s in zip(timestamps_s, arrivals_s, strict=True)
    ]
    estimated_s = np.array([frame.exposed_s for frame in frames])
    assert (np.diff(estimated_s) > 0).all()
    return np.array([frame.number for frame in frames]), estimated_s - exposed_s


@given(random_seeds, drifts, st.floats(0, 1e7))
def test_exposure_time_error_is_below_250_us_under_drift_and_jitter(random_seed, drift, origin_s):
    exposed_s = 500 + np.arange(3000) / FPS
    delays_s = np.random.default_rng(random_seed).uniform(0, 0.002, 3000)
    numbers, errors_s = stamp_frames(exposed_s, origin_s + exposed_s * (1 + drift), delays_s)
    assert (numbers == np.arange(3000)).all()
    assert abs(errors_s[300:]).max() < 0.25e-3


@given(random_seeds, drifts, st.integers(300, 900), st.floats(0.02, 1))
def test_stall_changes_neither_exposure_times_nor_frame_gaps(random_seed, drift, stall_index, stall_s):
    rng = np.random.default_rng(random_seed)
    delivered = np.flatnonzero(rng.random(1200) > 0.1)
    exposed_s = delivered / FPS
    delays_s = rng.uniform(0, 0.001, len(delivered))
    delays_s[stall_index] += stall_s
    numbers, errors_s = stamp_frames(exposed_s, exposed_s * (1 + drift), delays_s)
    assert (numbers == delivered - delivered[0]).all()
    assert abs(errors_s[250:]).max() < 0.5e-3


@given(random_seeds, drifts, st.sampled_from([-(2**32) / 1e6, -60, -0.05, 0.05, 1e9]), st.integers(0, 5))
def test_camera_clock_jump_adds_no_more_error_than_the_jitter(random_seed, drift, jump_s, lost_count):
    if jump_s == -0.05:  # lost frames would cancel this jump
        lost_count = 0
    delivered = np.delete(np.arange(1000), range(500, 500 + lost_count))
    exposed_s = delivered / FPS
    timestamps_s = 5000 + exposed_s * (1 + drift) + np.where(delivered >= 500, jump_s, 0)
    delays_s = np.random.default_rng(random_seed).uniform(0, 0.002, len(delivered))
    numbers, errors_s = stamp_frames(exposed_s, timestamps_s, delays_s)
    assert (numbers == delivered).all()
    assert abs(errors_s).max() < 2.1e-3
    assert abs(errors_s[-200:]).max() < 0.25e-3


def test_changing_drift_is_tracked(rng):
    exposed_s = np.arange(60_000) / FPS
    timestamps_s = exposed_s + 100e-6 * exposed_s**2 / 1200  # from 0 to 100 ppm in ten minutes
    _, errors_s = stamp_frames(exposed_s, timestamps_s, rng.uniform(0, 0.002, 60_000))
    assert abs(errors_s[300:]).max() < 0.25e-3


@given(random_seeds, st.floats(-0.01, 0.01))
def test_camera_without_clock_is_timed_by_frame_counter(random_seed, rate_error):
    counts = np.delete(np.arange(1500), [700, 701])
    delays_s = np.random.default_rng(random_seed).uniform(0, 0.002, len(counts))
    numbers, errors_s = stamp_frames(counts / FPS * (1 + rate_error), counts / FPS, delays_s, is_frame_count=True)
    assert (numbers == counts).all()
    assert abs(errors_s[500:]).max() < 0.5e-3


def test_frames_without_timestamps_are_timed_by_arrival():
    delivered = np.array([0, 1, 2, 5, 6])
    numbers, errors_s = stamp_frames(delivered / FPS, np.zeros(5), np.zeros(5))
    assert (numbers == delivered).all()
    assert errors_s == pytest.approx(0)


def make_frame_poller(clock, ready_s, stall_start_s=0, stall_end_s=0):
    """Return a poll function that has a frame from `ready_s` on, in a process that stalls for one interval."""

    def poll_frame(timeout_s):
        is_ready = ready_s <= clock.get_time_s() + timeout_s
        clock.sleep_until(min(ready_s, clock.get_time_s() + timeout_s))
        if stall_start_s <= clock.get_time_s() < stall_end_s:
            clock.sleep_until(stall_end_s)
        return "frame" if is_ready else None

    return poll_frame


@pytest.mark.parametrize(("fps", "expected_timeout_s"), [(10, 0.3), (60, 0.05), (500, 0.05)])
def test_frame_timeout_is_three_periods_and_at_least_50_ms(fps, expected_timeout_s):
    clock = VirtualClock()
    assert poll_with_timeout(make_frame_poller(clock, 99), clock, compute_frame_timeout_s(fps)) is None
    assert clock.get_time_s() == pytest.approx(expected_timeout_s)


@given(st.floats(0, 0.029), st.floats(0.05, 5))
def test_process_stall_restarts_the_frame_timeout(start_s, end_s):
    clock = VirtualClock()
    assert poll_with_timeout(make_frame_poller(clock, end_s + 0.004, start_s, end_s), clock, 0.05) == "frame"


def test_frame_timeout_expires_despite_repeated_stalls():
    clock = VirtualClock()
    assert poll_with_timeout(lambda _: clock.sleep_until(clock.get_time_s() + 0.03), clock, 0.05) is None
    assert clock.get_time_s() < 0.2
