"""Checks that refuse a machine which cannot work, because of its geometry or because this computer is too slow."""

import math
import time
from collections.abc import Sequence

import numpy as np

from seedline.edge.belt.pipeline.scene import BeltScene
from seedline.edge.belt.pipeline.sorter import Sorter, TimingBudget
from seedline.edge.belt.pipeline.tracker import SPEED_SEARCH_FRACTION
from seedline.edge.settings.belt import BeltInspectionProfile, BeltProfile
from seedline.hardware.cameras.base import Frame
from seedline.hardware.ejectors.ejector import LinkTiming
from seedline.models.arrays import ImageArray

_TIMED_FRAME_COVERAGE = 0.08  # the fraction of the belt that seeds cover in the frame that is timed
_MAX_TIMED_SEED_COUNT = 1000
_HEADROOM_FACTOR = 2.0  # the ratio of a slow frame's processing time to a typical one's
_MIN_LINE_IO_FPS = 2


def check_line_io(profile: BeltProfile) -> None:
    """Raise InputError if the rest of `profile` does not meet the requirements of its `io` section."""
    if profile.io and profile.io.belt is not None and profile.belt.empty_image is None:
        raise profile.make_error(
            "belt.empty_image",
            "this machine starts with its belt at rest, possibly with seed on it, so it needs an image of the empty "
            "belt. `seedline calibrate` captures one.",
        )
    if profile.io and profile.camera.fps < _MIN_LINE_IO_FPS:
        raise profile.make_error(
            "camera.fps",
            f"line I/O needs {_MIN_LINE_IO_FPS} frames a second or more to stay synchronized, "
            f"but fps is {profile.camera.fps:g}.",
        )


def check_geometry(profile: BeltInspectionProfile, scene: BeltScene) -> None:
    """Raise InputError unless every seed is seen completely, and can be reached in time by any valves."""
    if not isinstance(profile, BeltProfile):
        _check_frame_coverage(profile, scene)
        return
    _check_valve_bar(profile, scene)
    _check_frame_coverage(profile, scene)
    valves = profile.ejector
    pulse_ms = max(valves.pulse_ms, valves.min_pulse_ms)
    lead_time_s = (valves.response_ms + max(valves.delays_ms, default=0) + pulse_ms / 2) / 1e3
    _check_transit_time(profile, scene, lead_time_s, "the valves")


def measure_frame_time_s(scratch_sorter: Sorter, preview: Sequence[ImageArray]) -> float:
    """Measure this computer's processing time for a crowded frame. This changes the state of `scratch_sorter`."""
    scene = scratch_sorter.scene
    loaded_recipe = scratch_sorter.loaded_recipe
    new_belt_area_mm2 = scene.geometry.width_mm * scene.speed_mm_s / scene.fps
    seed_area_mm2 = scene.seed_area_mm2 or scene.seed_length_mm**2 / 4
    seed_count = min(math.ceil(_TIMED_FRAME_COVERAGE * new_belt_area_mm2 / seed_area_mm2), _MAX_TIMED_SEED_COUNT)
    crops = np.zeros((seed_count, *loaded_recipe.crop_format.shape), np.uint8)
    durations_s = []
    for frame_number, image in enumerate(preview):
        started_s = time.perf_counter()
        scratch_sorter.extract_seeds(Frame(frame_number, frame_number / scene.fps, image))
        loaded_recipe.runtime.compute_logits(crops)
        durations_s.append(time.perf_counter() - started_s)
    if len(durations_s) <= 1:  # the first duration includes the warm-up
        return 0.0
    return sorted(durations_s)[len(durations_s) // 4]


def check_time_budget(profile: BeltProfile, scene: BeltScene, frame_time_s: float, lead_time_s: float) -> None:
    """Raise InputError unless `frame_time_s` fits the frame period and, with `lead_time_s`, a seed's transit time."""
    if frame_time_s > 1 / scene.fps:
        max_fps = 1 / (_HEADROOM_FACTOR * frame_time_s)
        raise profile.make_error(
            "camera.fps",
            f"a frame comes every {1e3 / scene.fps:.3g} ms, but this computer needs {1e3 * frame_time_s:.3g} ms "
            f"to process one. Set fps to {max_fps:.0f} and slow the belt to match, or use a smaller image.",
        )
    required_s = _HEADROOM_FACTOR * frame_time_s + lead_time_s
    _check_transit_time(profile, scene, required_s, "this computer and the valves")


def check_link_jitter(profile: BeltProfile, scene: BeltScene, link: LinkTiming) -> None:
    """Raise InputError if the jitter of `link` exceeds both the time in which a seed passes and the pulse length.

    With that much jitter, a pulse hits the wrong seeds.
    """
    max_jitter_s = max(scene.seed_length_mm / scene.speed_mm_s, profile.ejector.pulse_ms / 1e3)
    if link.jitter_s > max_jitter_s:
        raise profile.make_error(
            "ejector",
            f"the link is too slow for this belt: its jitter is {1e3 * link.jitter_s:.1f} ms, but a "
            f"seed passes in {1e3 * max_jitter_s:.1f} ms. Use a faster link or `driver: modbus-timed`, "
            f"or slow the belt to {math.floor(scene.seed_length_mm / link.jitter_s)} mm/s.",
        )


def compute_timing_budget(frame_time_s: float, link: LinkTiming) -> TimingBudget:
    """Return a budget whose reserve covers `frame_time_s` with headroom, so a slow computer emits seeds earlier."""
    return TimingBudget(link, max(TimingBudget().reserve_s, _HEADROOM_FACTOR * frame_time_s))


def _check_valve_bar(profile: BeltProfile, scene: BeltScene) -> None:
    geometry = scene.geometry
    valves = profile.ejector
    if valves.distance_mm < geometry.length_mm - geometry.mm_per_px:
        raise profile.make_error(
            "ejector.distance_mm",
            f"{valves.distance_mm:g} mm puts the valve bar inside the image, which is {geometry.length_mm:.0f} mm "
            "long. Measure it from the image's upstream edge, "
            f"or move the bar beyond {math.ceil(geometry.length_mm)} mm.",
        )
    bar_end_mm = valves.offset_mm + valves.valves * valves.pitch_mm
    tolerance_mm = valves.pitch_mm / 4 + scene.seed_length_mm / 8
    start_mm, end_mm = (bound_px * geometry.mm_per_px for bound_px in geometry.region_bounds_px)
    if valves.offset_mm > start_mm + tolerance_mm or bar_end_mm + tolerance_mm < end_mm:
        raise profile.make_error(
            "ejector.valves",
            f"{valves.valves} valves at {valves.pitch_mm:g} mm cover {valves.offset_mm:g} to {bar_end_mm:g} mm, "
            f"but the camera sees {start_mm:.0f} to {end_mm:.0f} mm, so some seeds could not be ejected. "
            f"Use {math.ceil((end_mm - start_mm) / valves.pitch_mm)} valves, or narrow the image with belt.region_px.",
        )


def _check_frame_coverage(profile: BeltInspectionProfile, scene: BeltScene) -> None:
    length_mm = scene.geometry.length_mm
    speed_mm_s = profile.belt.speed_mm_s
    if scene.line_scan:
        if abs(scene.speed_mm_s / speed_mm_s - 1) > SPEED_SEARCH_FRACTION:
            raise profile.make_error(
                "camera.fps",
                f"line-scan frames of {length_mm:.0f} mm at {scene.fps:g} fps cover {scene.speed_mm_s:.0f} mm/s, "
                f"but belt.speed_mm_s is {speed_mm_s:g}. "
                f"Set fps to {speed_mm_s / length_mm:.4g}, or correct the speed.",
            )
        return
    max_travel_mm = length_mm - scene.seed_length_mm
    if max_travel_mm <= 0:
        raise profile.make_error(
            "belt.mm_per_px",
            f"the image is {length_mm:.1f} mm long, too short for seeds of {scene.seed_length_mm:.1f} mm. "
            "Correct the scale, or set camera.line_scan if consecutive frames adjoin.",
        )
    if speed_mm_s / scene.fps > max_travel_mm:
        raise profile.make_error(
            "camera.fps",
            f"the belt moves {speed_mm_s / scene.fps:.0f} mm between frames and the image is {length_mm:.0f} mm "
            f"long, so some seeds are never seen whole. Set fps to {math.ceil(speed_mm_s / max_travel_mm)}, "
            f"slow the belt to {math.floor(max_travel_mm * scene.fps)} mm/s, "
            "or set camera.line_scan if consecutive frames adjoin.",
        )


def _check_transit_time(profile: BeltProfile, scene: BeltScene, required_s: float, required_by: str) -> None:
    """Raise InputError if a seed can reach the valves less than `required_s` after it is first seen completely.

    In the worst case, that is one frame period after the seed has completely entered the image.
    """
    speed_mm_s = scene.speed_mm_s
    remaining_mm = scene.distance_mm - scene.seed_length_mm / 2
    available_s = remaining_mm / speed_mm_s - 1 / scene.fps
    if available_s < required_s:
        remedy = f"Move the valve bar {math.ceil((required_s - available_s) * speed_mm_s)} mm downstream"
        if remaining_mm > 0:
            remedy += f", or slow the belt to {math.floor(remaining_mm / (required_s + 1 / scene.fps))} mm/s"
        raise profile.make_error(
            "ejector.distance_mm",
            f"a seed reaches the valves {1e3 * max(available_s, 0):.1f} ms after it is seen, "
            f"but {required_by} need {1e3 * required_s:.1f} ms. {remedy}.",
        )
