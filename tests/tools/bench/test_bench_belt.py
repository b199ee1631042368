"""The parts of the belt benchmark: synthetic frames, the real-time run, the rate search, the limits and the link."""

import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seedline.edge.belt import feasibility
from seedline.edge.belt.scene_builder import build_geometry
from seedline.edge.belt.sorter_builder import LiveLink, build_sorter, read_belt_model
from seedline.edge.settings.cameras import V4l2CameraSettings
from seedline.edge.settings.devices import CoilEjectorSettings, TimedEjectorSettings
from seedline.hardware.cameras.file import FileCamera
from seedline.hardware.clock import VirtualClock
from seedline.hardware.ejectors.ejector import LinkTiming
from seedline.models.errors import InputError
from seedline.tools.bench.belt import harness
from seedline.tools.bench.belt.limits import LayoutChecker
from seedline.tools.bench.belt.loopback_link import open_loopback_link
from seedline.tools.bench.belt.rate_search import search_max_rate
from seedline.tools.bench.belt.realtime_run import run_realtime
from seedline.tools.bench.belt.synthetic_frames import FrameRenderer, SyntheticFrames, build_seed_sprites
from seedline.tools.bench.config import BenchmarkConfig
from seedline.tools.bench.results import SCHEDULING_LATENCY, VALVE_LATENCY, LineUtilization, RateTrial
from seedline.tools.config_files import DEMO_MACHINE, DEMO_RECIPE, load_belt_config, override_settings

PROFILE, RECIPE = load_belt_config(DEMO_MACHINE, DEMO_RECIPE)
MODEL = read_belt_model(RECIPE)
SHAPE = 240, 320, 3


def build_line(profile=PROFILE, shape=SHAPE, speed_mm_s=800, seeds_per_s=200, link=None):
    """Return small synthetic frames and a sorter for them."""
    profile = override_settings(profile, "belt", speed_mm_s=speed_mm_s)
    geometry = build_geometry(profile, shape)
    sprites = build_seed_sprites(MODEL, np.arange(len(MODEL.samples)) % 5 == 3, geometry)
    frames = FrameRenderer(geometry, speed_mm_s, profile.camera.fps, sprites).render_frames(seeds_per_s)
    empty_images = SyntheticFrames.from_empty_belt(geometry, speed_mm_s, profile.camera.fps).render_first_frames(3)
    return frames, build_sorter(profile, RECIPE, empty_images, link and LiveLink(link, is_real=False), print)


class FakeLink:
    """Opens each probe 1 ms after it was sent."""

    def __init__(self, clock):
        self.clock = clock

    def send_pulses(self, pulses, on_open):
        on_open(self.clock.get_time_s() + 0.001)
        return len(pulses)

    def poll_dropped_pulses(self):
        return 0

    drain_pulses = poll_dropped_pulses


def run_in_virtual_time(frames, sorter, duration_s, get_delay_s=lambda _: 0.0):
    """Return the statistics of a run in which each step takes `get_delay_s(frame_number)`."""
    clock = VirtualClock()
    process_frame = sorter.process_frame

    def process_frame_with_delay(frame):
        clock.sleep_until(clock.get_time_s() + get_delay_s(frame.number))
        return process_frame(frame)

    sorter.process_frame = process_frame_with_delay
    with closing(FileCamera(frames, clock, frames.fps, loop=False)) as camera:
        return run_realtime(sorter, iter(camera.read, None), FakeLink(clock), clock, duration_s)


@pytest.mark.parametrize(
    ("direction", "shape"), [("down", SHAPE), ("up", (240, 320, 1)), ("left", (320, 240, 3)), ("right", (320, 240, 1))]
)
def test_synthetic_frames_loop_continuously_at_their_rate_and_speed(direction, shape):
    frames, sorter = build_line(override_settings(PROFILE, "belt", direction=direction), shape)
    run = run_in_virtual_time(frames, sorter, 1)
    assert run.seed_count == pytest.approx(frames.seeds_per_s, rel=0.05)
    assert sorter.belt_speed_mm_s == pytest.approx(800, rel=0.01)
    assert run.missed_deadline_count == 0


def test_stall_adds_latency_to_every_frame_due_during_it():
    run = run_in_virtual_time(*build_line(), 1, lambda number: 0.3 if number == 30 else 0)
    latency = run.timings.merge_slices(SCHEDULING_LATENCY)
    assert (latency.count, run.frame_count + run.dropped_frame_count) == (100, 100)
    assert run.dropped_frame_count > 20
    assert run.late_seed_count > 0
    assert latency.max_s == pytest.approx(0.3)
    assert run.timings.merge_slices(VALVE_LATENCY).max_s == pytest.approx(0.301)
    assert latency.compute_percentile_s(85) == pytest.approx(0.15, abs=0.015)


def test_short_stall_misses_no_deadline():
    run = run_in_virtual_time(*build_line(), 0.3, lambda number: 0.02 if number == 20 else 0)
    assert run.missed_deadline_count == 0


def test_step_longer_than_frame_period_exceeds_full_utilization():
    assert run_in_virtual_time(*build_line(), 0.3, lambda _: 0.0105).cpu_fraction == pytest.approx(1.05)


def make_trial(seeds_per_s, *, cpu_fraction=0.1, exceeds_max_duty=False, missed_count=0, rejection_reason=None):
    return RateTrial(
        utilization=LineUtilization(cpu_fraction=cpu_fraction, valve_duty=0, exceeds_max_duty=exceeds_max_duty),
        seeds_per_s=seeds_per_s,
        duration_s=1,
        seed_count=round(seeds_per_s),
        missed_deadline_count=missed_count,
        rejection_reason=rejection_reason,
        max_latency_ms=1,
    )


def run_search(run_trial):
    return search_max_rate(run_trial, 5000, speed_mm_s=800, trial_s=1)


@given(st.floats(30, 9000), st.booleans())
def test_search_finds_max_rate_despite_one_stalled_trial(capacity, has_stall):
    tried_rates = []

    def run_trial(rate):
        tried_rates.append(rate)
        is_stalled = has_stall and len(tried_rates) == 2
        missed_count = 1 if rate > capacity or is_stalled else 0
        return make_trial(rate, cpu_fraction=0.7 * rate / capacity, missed_count=missed_count)

    search = run_search(run_trial)
    assert 0.9 * min(capacity, 5000) <= search.seeds_per_s <= capacity
    assert search.limited_by == ("belt" if capacity >= 5000 else "computer")


def test_overloaded_or_rejected_rate_fails_without_missed_deadline():
    search = run_search(lambda rate: make_trial(rate, cpu_fraction=0.93 * rate / 5000))
    assert 3600 < search.seeds_per_s < 4100
    search = run_search(lambda rate: make_trial(rate, rejection_reason="Too slow." if rate > 4000 else None))
    assert 3600 < search.seeds_per_s <= 4000


def test_max_rate_respects_valve_duty_limit():
    frames, sorter = build_line(override_settings(PROFILE, "ejector", pulse_ms=8, max_duty=0.01))
    assert run_in_virtual_time(frames, sorter, 0.5).unpulsed_reject_count > 0
    search = run_search(lambda rate: make_trial(rate, exceeds_max_duty=rate > 700))
    assert (search.limited_by, search.seeds_per_s) == ("valves", pytest.approx(665, abs=35))


def test_min_distance_includes_readout_time_and_slowest_frame():
    _, sorter = build_line()

    def find_min_distance_mm(latency_ms, slow_frame_s):
        profile = override_settings(override_settings(PROFILE, "camera", latency_ms=latency_ms), "belt", speed_mm_s=800)
        checker = LayoutChecker(profile, sorter, lambda _: 0.001, 0, slow_frame_s)
        return checker.find_limits(lambda *_: True).min_distance_mm

    assert find_min_distance_mm(80, 0) - find_min_distance_mm(30, 0) == pytest.approx(40, abs=2)
    assert find_min_distance_mm(0, 0.1) > 80


@pytest.mark.parametrize(("distance_mm", "frame_s"), [(140, 0.002), (30, 0.006)])
def test_run_accepts_reported_limits_and_rejects_layouts_far_beyond_them(monkeypatch, distance_mm, frame_s):
    monkeypatch.setattr(feasibility, "measure_frame_time_s", lambda *_: frame_s)
    profile = override_settings(override_settings(PROFILE, "ejector", distance_mm=distance_mm), "belt", speed_mm_s=800)
    checker = LayoutChecker(profile, build_line(profile)[1], lambda _: frame_s, 0.001, frame_s + 0.001)
    limits = checker.find_limits(lambda *_: True)
    build_line(profile, speed_mm_s=limits.max_speed_mm_s, link=LinkTiming())
    build_line(override_settings(profile, "ejector", distance_mm=limits.min_distance_mm), link=LinkTiming())
    with pytest.raises(InputError):
        build_line(profile, speed_mm_s=1.25 * limits.max_speed_mm_s, link=LinkTiming())
    with pytest.raises(InputError):
        build_line(override_settings(profile, "ejector", distance_mm=0.8 * limits.min_distance_mm), link=LinkTiming())


def test_limits_exclude_layouts_that_fail_their_trial():
    profile = override_settings(PROFILE, "belt", speed_mm_s=800)
    checker = LayoutChecker(profile, build_line()[1], lambda _: 0.001, 0, 0.001)
    limits = checker.find_limits(lambda speed_mm_s, distance_mm: speed_mm_s <= 1000 and distance_mm >= 90)
    assert 850 < limits.max_speed_mm_s <= 1000 < limits.rejected_speed.speed_mm_s
    assert 90 <= limits.min_distance_mm < 105
    limits = checker.find_limits(lambda *_: False)
    assert (limits.max_speed_mm_s, limits.min_distance_mm) == (800, 140)


def test_no_layout_is_feasible_when_step_exceeds_frame_period():
    limits = LayoutChecker(PROFILE, build_line()[1], lambda _: 0.02, 0, 0.02).find_limits(lambda *_: True)
    assert (limits.max_speed_mm_s, limits.min_distance_mm) == (None, None)
    assert "this computer needs 20 ms" in limits.rejection_reason


@pytest.mark.parametrize(
    ("settings_type", "driver"), [(CoilEjectorSettings, "modbus-coils"), (TimedEjectorSettings, "modbus-timed")]
)
def test_loopback_link_has_serial_line_latency(settings_type, driver):
    keys = {"transport": "rtu", "device": "/nowhere", "baud": 38_400, "valves": 8, "pitch_mm": 4, "distance_mm": 100}
    opened_s = []
    with open_loopback_link(settings_type(driver=driver, **keys), 0) as link:
        sent_s = time.monotonic()
        link.send_pulses([], opened_s.append)
        link.drain_pulses()
    assert min(link.ejector.timing.lead_time_s, opened_s[0] - sent_s) > 25 * 10 / 38_400  # 25 bytes of ten bits


def test_synthetic_frames_use_size_and_timing_of_live_camera(monkeypatch):
    images = [np.full((200, 320, 3), (90, 200, 30), np.uint8)]
    monkeypatch.setattr(harness, "open_camera", lambda _, clock: FileCamera(images, clock, 50, loop=True))
    profile = override_settings(PROFILE, "belt", speed_mm_s=200, empty_image=Path("of-the-real-belt.png"))
    profile = profile.model_copy(update={"camera": V4l2CameraSettings(driver="v4l2", fps=50)})
    with ExitStack() as stack:
        belt_harness = harness.BenchmarkHarness(profile, RECIPE, BenchmarkConfig(0.4), stack)
        frames = belt_harness.create_renderer(200).render_frames(40)
        run = belt_harness.run_realtime(frames, 0.4)
    assert frames.geometry.shape == images[0].shape
    assert run.seed_count > 0


@pytest.mark.training
def test_peer_script_detects_same_seed_count(monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath)  # `benchmarks` is not part of the installed package
    from benchmarks.baseline_sorter import sort_frames
    from benchmarks.mobilenet import export_mobilenet

    frames, _ = build_line(seeds_per_s=100)
    empty_image = SyntheticFrames.from_empty_belt(frames.geometry, 800, 100).render_frame(0)
    _, seed_count = sort_frames(frames.render_first_frames(100), empty_image, export_mobilenet(32, 32, 2), 80)
    assert seed_count == pytest.approx(frames.seeds_per_s, rel=0.1)
