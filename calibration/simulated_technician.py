"""A technician that acts on a simulated machine. No calibration step has access to the simulation's ground truth."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from seedline.calibration.charuco_target import CELLS_PER_SQUARE, CharucoTarget
from seedline.calibration.steps import timing, valves
from seedline.calibration.technician import (
    CONTINUE_CALIBRATION,
    REPEAT_STEP,
    CalibrationStep,
    EncodedFigure,
    PromptTopic,
    StepResult,
    Technician,
    TechnicianPrompt,
)
from seedline.edge.belt.simulation import BeltSimulation
from seedline.edge.settings.belt import BeltProfile
from seedline.hardware.clock import Clock
from seedline.hardware.line_io import LineOutputs
from seedline.hardware.sim.belt.synthetic_seeds import SeedSprite
from seedline.hardware.sim.belt.world import PrintedTarget
from seedline.models.segmentation.background import WHITE_LEVEL

MARKED_LABEL = "vetch"  # dark and round, so it is easy to count among wheat
_INK_LEVEL = 25
# Standard deviations of the errors of manual work.
_PRINT_SCALE_STD = 0.004
_RULER_STD_MM = 0.05
_PLACEMENT_STD_RAD = 0.005
_TAPE_STD_MM = 3.0
_SPEED_FACTOR_STD = 0.02


class SimulatedTechnician:
    """Forwards every call to `delegate`, performs each confirmed action, and suggests the answer to each question."""

    def __init__(self, delegate: Technician, profile: BeltProfile, simulation: BeltSimulation, clock: Clock) -> None:
        self._delegate = delegate
        self._profile = profile
        self._simulation = simulation
        self._clock = clock
        self._world = simulation.world
        self._target = CharucoTarget.from_valve_settings(profile.ejector)
        self._rng = np.random.default_rng([profile.simulation.random_seed, 1])
        self._print_scale = self._rng.normal(1, _PRINT_SCALE_STD)
        self._light_level = self._world.faults.light_level
        self._should_adjust_lens = False
        self._marked_labels: set[str] = set()
        self._pulsed_lanes: list[int] = []
        self._world.on_air_pulse = self._pulsed_lanes.append
        self._world.feeder.feed_manually([], 0)

    def get_ground_truth_overrides(self, new_profile: BeltProfile) -> dict[str, Any]:
        """Return the `simulation` keys that keep the simulated machine unchanged once `new_profile` is saved."""
        old_profile = self._profile
        faults = self._world.faults
        inherited_keys = {"belt": ("direction", "mm_per_px", "speed_mm_s"), "ejector": ("distance_mm", "response_ms")}
        pinned_values = {
            key: old_value
            for section, keys in inherited_keys.items()
            for key in keys
            if getattr(old_profile.simulation, key) is None
            and (old_value := getattr(getattr(old_profile, section), key))
            != getattr(getattr(new_profile, section), key)
        }
        valve_faults = (
            {"dead": sorted(faults.dead_lanes), "stuck": sorted(faults.stuck_lanes)}
            if faults.dead_lanes != set(old_profile.simulation.dead)
            else {}
        )
        return pinned_values | valve_faults | {"brightness": self._light_level, "defocus_px": faults.defocus_px}

    def begin_step(self, step: CalibrationStep) -> None:
        """Forward the start of `step`."""
        self._delegate.begin_step(step)

    def show_message(self, text: str, figure: EncodedFigure | None = None, *, live: bool = False) -> None:
        """Forward the message."""
        self._delegate.show_message(text, figure, live=live)

    def end_step(self, result: StepResult) -> None:
        """Forward `result`. After a failed `focus` step, adjust the lens on the next attempt."""
        self._should_adjust_lens = result.step.name == "focus" and not result.passed and not self._should_adjust_lens
        self._delegate.end_step(result)

    def raise_if_cancelled(self) -> None:
        """Raise `CancelledError` if the delegate has cancelled."""
        self._delegate.raise_if_cancelled()

    def request_action(self, prompt: TechnicianPrompt) -> None:
        """Wait for the delegate's confirmation, and then perform the action in the simulation."""
        self._delegate.request_action(prompt)
        self._perform_action(prompt)

    def ask_number(self, prompt: TechnicianPrompt, minimum: float, maximum: float, *, is_integer: bool) -> float:
        """Ask the delegate, with the simulated measurement as the suggestion."""
        suggestion = min(max(self._observe_answer(prompt), minimum), maximum)
        return self._delegate.ask_number(
            replace(prompt, suggestion=suggestion), minimum, maximum, is_integer=is_integer
        )

    def choose_option(self, prompt: TechnicianPrompt, options: Sequence[str]) -> int:
        """Ask the delegate, with the option that matches the simulation as the suggestion."""
        choice = self._delegate.choose_option(replace(prompt, suggestion=self._observe_answer(prompt)), options)
        if prompt.topic is PromptTopic.SLOW_BELT and choice == timing.BELT_SLOWED:
            self._perform_action(prompt)
        return choice

    def _advance_simulation(self) -> None:
        self._simulation.advance_devices(self._clock.get_time_s())
        self._world.advance_time(self._clock.get_time_s())

    def _perform_action(self, prompt: TechnicianPrompt) -> None:
        self._advance_simulation()
        world = self._world
        faults = self._world.faults
        match prompt.topic:
            case PromptTopic.COVER_LENS:
                faults.light_level = 0.0
            case PromptTopic.PLACE_WHITE_CARD:
                self._place_target(PrintedTarget(np.full((2, 2), WHITE_LEVEL, np.uint8), 10_000))
            case PromptTopic.PLACE_TARGET:
                cells = np.where(self._target.render_cells(), WHITE_LEVEL, _INK_LEVEL).astype(np.uint8)
                cell_mm = self._print_scale * self._target.square_mm / CELLS_PER_SQUARE
                self._place_target(PrintedTarget(cells, cell_mm, self._rng.normal(0, _PLACEMENT_STD_RAD)))
            case PromptTopic.CLEAR_BELT:
                self._place_target(None)
            case PromptTopic.ADJUST_LENS if self._should_adjust_lens:
                faults.light_level = 1.0
                self._light_level = 1.0
                faults.defocus_px = min(faults.defocus_px, 0.5)
            case PromptTopic.START_BELT | PromptTopic.STOP_BELT:
                is_running = prompt.topic is PromptTopic.START_BELT
                world.outputs = LineOutputs(feeder=is_running, belt=is_running)
            case PromptTopic.SLOW_BELT:
                faults.belt_speed_factor = self._rng.normal(0.4, _SPEED_FACTOR_STD)
            case PromptTopic.WORKING_SPEED:
                faults.belt_speed_factor = 1.0
            case PromptTopic.WATCH_NOZZLES:
                self._pulsed_lanes.clear()
            case PromptTopic.SHUT_OFF_NOZZLE:
                faults.stuck_lanes = faults.stuck_lanes.difference(prompt.lanes)
                faults.dead_lanes = faults.dead_lanes.union(prompt.lanes)
            case PromptTopic.FEED_MARKED | PromptTopic.FEED_MIXTURE:
                world.reject_bin.clear()
                world.feeder.feed_manually(self._draw_sample(prompt), prompt.seeds_per_s)

    def _place_target(self, target: PrintedTarget | None) -> None:
        self._world.printed_target = target
        self._world.faults.light_level = self._light_level

    def _draw_sample(self, prompt: TechnicianPrompt) -> list[SeedSprite]:
        """Return a shuffled sample: half marked seeds for the mixture step, and otherwise only good seeds."""
        feed = self._world.feeder.config
        good_seeds = [seed for seed in feed.sprites if seed.label in feed.good_labels]
        off_types = [seed for seed in feed.sprites if seed.label not in feed.good_labels]
        distinctive = [seed for seed in off_types if seed.label == MARKED_LABEL] or off_types or good_seeds
        marked = distinctive if prompt.topic is PromptTopic.FEED_MIXTURE else good_seeds
        self._marked_labels = {seed.label for seed in marked}
        pools = (marked if index % 2 else good_seeds for index in self._rng.permutation(prompt.seed_count))
        return [pool[self._rng.integers(len(pool))] for pool in pools]

    def _observe_answer(self, prompt: TechnicianPrompt) -> float:
        self._advance_simulation()
        world = self._world
        pulsed_lanes = self._pulsed_lanes.copy()
        self._pulsed_lanes[:] = []
        match prompt.topic:
            case PromptTopic.TARGET_LENGTH:
                return round(self._rng.normal(self._print_scale * self._target.length_mm, _RULER_STD_MM), 1)
            case PromptTopic.NOZZLES_IN_ORDER:
                return valves.IN_ORDER if pulsed_lanes == list(prompt.lanes) else valves.NOT_IN_ORDER
            case PromptTopic.WHICH_NOZZLE:
                return pulsed_lanes[-1] if pulsed_lanes else -1
            case PromptTopic.STUCK_NOZZLE:
                return min(world.faults.stuck_lanes, default=-1)
            case PromptTopic.APPROXIMATE_DISTANCE:
                return round(
                    self._rng.normal(world.layout.distance_mm - self._simulation.view_length_mm / 2, _TAPE_STD_MM), -1
                )
            case PromptTopic.COUNT_MARKED | PromptTopic.COUNT_GOOD:
                world.bin_arrived_seeds(self._clock.get_time_s())
                counts_marked = prompt.topic is PromptTopic.COUNT_MARKED
                return sum(
                    count
                    for label, count in world.reject_bin.items()
                    if (label in self._marked_labels) == counts_marked
                )
            case PromptTopic.SLOW_BELT:
                return timing.BELT_SLOWED
            case PromptTopic.AFTER_FAILURE:
                return REPEAT_STEP if self._should_adjust_lens else CONTINUE_CALIBRATION
        return prompt.suggestion or 0
