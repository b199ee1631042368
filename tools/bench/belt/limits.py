"""The fastest belt and the shortest valve distance: computed with the checks of `seedline run`, and then tested."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from seedline.edge.belt import feasibility
from seedline.edge.belt.pipeline.sorter import Sorter
from seedline.edge.belt.sorter_builder import measure_frame_time_at_priority_s
from seedline.edge.settings.belt import BeltProfile
from seedline.models.arrays import ImageArray
from seedline.models.errors import InputError
from seedline.tools.bench.results import LayoutLimits, RejectedSpeed
from seedline.tools.config_files import override_settings

_MAX_SETTING = 20_000  # the upper bound of the profile's distance in mm, and of its speed in mm/s
_BACKOFF_FACTOR = 1.15  # moves a limit toward the profile's value after a failed trial
_SAFETY_MARGIN = 1.25  # `seedline run` times a frame again, and must still accept the reported limits


@dataclass(frozen=True, slots=True)
class LayoutChecker:
    """Applies the feasibility checks of `seedline run` to other belt speeds and valve distances."""

    profile: BeltProfile
    sorter: Sorter
    measure_frame_s: Callable[[Sorter], float]  # returns the processing time of a busy frame
    stall_s: float = 0.0  # the p99.9 latency minus the median processing time
    slow_frame_s: float = 0.0  # the p99.9 latency, which on a full belt can exceed the time of a busy frame

    def find_rejection_reason(
        self, speed_mm_s: float, distance_mm: float, margin: float = _SAFETY_MARGIN
    ) -> str | None:
        """Return why this layout would be refused if frames took `margin` times as long, or None if it is feasible.

        A line-scan camera's frame rate is scaled with the belt speed.
        """
        sorter = self.sorter
        profile = self.profile
        fps = speed_mm_s / sorter.scene.geometry.length_mm if sorter.scene.line_scan else sorter.scene.fps
        scene = replace(sorter.scene, speed_mm_s=speed_mm_s, distance_mm=distance_mm, fps=fps)
        profile = override_settings(
            override_settings(profile, "belt", speed_mm_s=speed_mm_s), "ejector", distance_mm=distance_mm
        )
        try:
            feasibility.check_geometry(profile, scene)
            if not profile.is_simulated:
                feasibility.check_link_jitter(profile, scene, sorter.timing_budget.link)
            scratch_sorter = Sorter(scene, sorter.loaded_recipe, sorter.valves, sorter.timing_budget)
            # The tracker must match the travel per frame of the frames that are timed.
            scratch_sorter.state.tracker.speed_mm_s = sorter.scene.speed_mm_s / sorter.scene.fps * fps
            lead_s = profile.camera.delivery_delay_s + sorter.lead_time_s
            feasibility.check_time_budget(
                profile, scene, margin * self.measure_frame_s(scratch_sorter), lead_s + self.stall_s
            )
            feasibility.check_time_budget(profile, scene, 0, lead_s + margin * self.slow_frame_s)
        except InputError as error:
            return str(error).removeprefix(str(profile.path)).partition(": ")[2]
        return None

    def find_limits(self, try_layout: Callable[[float, float], bool]) -> LayoutLimits:
        """Return the limit of each setting, with the other at the profile's value.

        `try_layout(speed_mm_s, distance_mm)` runs a trial and returns whether it passed.
        """
        speed_mm_s = self.sorter.scene.speed_mm_s
        distance_mm = self.sorter.scene.distance_mm
        max_speed = _bisect_limit(lambda speed: not self.find_rejection_reason(speed, distance_mm), 1, _MAX_SETTING)
        min_distance = _bisect_limit(
            lambda distance: not self.find_rejection_reason(speed_mm_s, distance), _MAX_SETTING, 1
        )
        rejected_speed = math.ceil(1.1 * (max_speed or 0))
        reason = max_speed and self.find_rejection_reason(rejected_speed, distance_mm)
        while max_speed and max_speed > speed_mm_s and not try_layout(max_speed, distance_mm):
            rejected_speed = max_speed
            reason = "a trial missed deadlines, or had too little time to spare"
            max_speed = int(max(max_speed / _BACKOFF_FACTOR, speed_mm_s))
        while min_distance and min_distance < distance_mm and not try_layout(speed_mm_s, min_distance):
            min_distance = math.ceil(min(min_distance * _BACKOFF_FACTOR, distance_mm))
        # `seedline run` adds no margins.
        startup_checker = LayoutChecker(self.profile, self.sorter, self.measure_frame_s)
        return LayoutLimits(
            rejection_reason=startup_checker.find_rejection_reason(speed_mm_s, distance_mm, margin=1),
            max_speed_mm_s=max_speed,
            rejected_speed=RejectedSpeed(speed_mm_s=rejected_speed, reason=reason.partition(". ")[0])
            if reason
            else None,
            min_distance_mm=min_distance,
            stall_ms=round(1e3 * self.stall_s, 3),
        )


def create_busy_frame_timer(preview: Sequence[ImageArray]) -> Callable[[Sorter], float]:
    """Return a function that times a sorter on `preview`. It caches by belt speed, since the distance adds no work."""
    durations_s: dict[float, float] = {}

    def measure_frame_s(scratch_sorter: Sorter) -> float:
        if (speed_mm_s := scratch_sorter.scene.speed_mm_s) not in durations_s:
            durations_s[speed_mm_s] = measure_frame_time_at_priority_s(scratch_sorter, preview)
        return durations_s[speed_mm_s]

    return measure_frame_s


def _bisect_limit(is_valid: Callable[[int], bool], valid: int, invalid: int) -> int | None:
    """Return the valid integer closest to `invalid`, to within 1%, or None if `valid` itself fails."""
    if not is_valid(valid):
        return None
    while abs(invalid - valid) > max(1, valid / 100):
        midpoint = min(max(round(math.sqrt(valid * invalid)), min(valid, invalid) + 1), max(valid, invalid) - 1)
        if is_valid(midpoint):
            valid = midpoint
        else:
            invalid = midpoint
    return valid
