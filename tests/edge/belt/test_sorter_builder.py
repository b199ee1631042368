from contextlib import closing

import numpy as np
import pytest

from seedline.edge.belt import feasibility
from seedline.edge.belt.scene_builder import build_geometry
from seedline.edge.belt.sorter_builder import LiveLink, build_sorter, read_belt_model
from seedline.hardware.cameras.file import FileCamera
from seedline.hardware.clock import VirtualClock
from seedline.hardware.ejectors.ejector import LinkTiming
from seedline.models.errors import InputError
from seedline.tools.bench.belt.synthetic_frames import FrameRenderer, SyntheticFrames, build_seed_sprites
from seedline.tools.config_files import DEMO_MACHINE, DEMO_RECIPE, load_belt_config, override_settings

PROFILE, RECIPE = load_belt_config(DEMO_MACHINE, DEMO_RECIPE)
GEOMETRY = build_geometry(PROFILE, (540, 320, 3))
LINK = LiveLink(LinkTiming(), is_real=True)


def build_sorter_on_empty_belt(profile, link=None):
    return build_sorter(
        profile, RECIPE, SyntheticFrames.from_empty_belt(GEOMETRY, 1550, 100).render_first_frames(3), link, print
    )


def sort_frames(sorter, profile, count):
    """Return each frame's result, with the time at which the frame was delivered."""
    model = read_belt_model(RECIPE)
    clock = VirtualClock()
    recording = FrameRenderer(
        GEOMETRY, 1550, 100, build_seed_sprites(model, np.arange(len(model.samples)) % 2 == 0, GEOMETRY)
    ).render_frames(400)
    with closing(FileCamera(recording, clock, 100, profile.camera.delivery_delay_s, loop=False)) as camera:
        return [(sorter.process_frame(camera.read()), clock.get_time_s()) for _ in range(count)]


def test_pulses_are_on_time_with_camera_latency():
    profile = override_settings(override_settings(PROFILE, "camera", latency_ms=40), "ejector", distance_mm=100)
    steps = sort_frames(build_sorter_on_empty_belt(profile), profile, 30)
    assert steps[0][1] == pytest.approx(0.04)
    assert min(pulse.open_s - now_s for result, now_s in steps[5:] for pulse in result.pulses) > 0


def test_valve_distance_too_short_for_camera_latency_is_refused(monkeypatch):
    monkeypatch.setattr(feasibility, "measure_frame_time_s", lambda *_: 0.001)
    near_profile = override_settings(PROFILE, "ejector", distance_mm=60)
    build_sorter_on_empty_belt(near_profile, LINK)
    with pytest.raises(InputError, match="Move the valve bar"):
        build_sorter_on_empty_belt(override_settings(near_profile, "camera", latency_ms=40), LINK)
