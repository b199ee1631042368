"""The `mixture` step: the real sorter, with the new profile, on a known mixture that is counted afterwards."""

import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from seedline.calibration.estimation.ejection_trial import build_seed_detector
from seedline.calibration.machine_control import CalibrationMachine
from seedline.calibration.plots import CalibrationPlot
from seedline.calibration.technician import EncodedFigure, PromptTopic, StepError, StepOutput, ToleranceCheck
from seedline.edge.belt.pipeline.pulse_planner import PulsePlanner
from seedline.edge.belt.pipeline.verdicts import TrackedSeed
from seedline.edge.belt.sorter_builder import build_sorter
from seedline.edge.settings.recipe import Recipe
from seedline.hardware.cameras.base import Frame
from seedline.hardware.ejectors.pulse_schedule import PulseSchedule
from seedline.models.errors import InputError

_SEEDS_PER_CLASS = 100  # good and marked
_MIN_EJECTED_FRACTION = 0.97
# Added to the recipe's good_loss: the sample is small, and some good seeds are next to a reject.
_GOOD_LOSS_MARGIN = 0.05
_LOW_EJECTION_REMEDY = "Run the `valves` and `timing` steps again, and check the air pressure."


def run_step(machine: CalibrationMachine) -> StepOutput:
    """Sort a known mixture with the recipe. Without a recipe, eject every seed."""
    machine.editor.require_keys("mm_per_px", "speed_mm_s", "distance_mm")
    return _sort_mixture(machine, machine.recipe) if machine.recipe else eject_all_seeds(machine, _SEEDS_PER_CLASS)


def eject_all_seeds(machine: CalibrationMachine, seed_count: int) -> StepOutput:
    """Feed about `seed_count` seeds, treat every one as a reject, and check the fraction that was ejected."""
    valves = machine.profile.ejector
    planner = PulsePlanner(valves, machine.devices.ejector.timing.jitter_s, PulseSchedule(valves.min_gap_ms / 1e3))
    detect_seeds = build_seed_detector(machine, machine.profile.belt.speed_mm_s, planner.lead_time_s)
    rejects: list[tuple[TrackedSeed, bool]] = []

    def process_frame(frame: Frame) -> int:
        for seed in (new_seeds := detect_seeds(frame)):
            machine.schedule_pulses(pulses := planner.plan_seed_pulses(seed))
            rejects.append((seed, bool(pulses)))
        return len(new_seeds)

    machine.feed_sample(PromptTopic.FEED_MARKED, seed_count, f"about {seed_count} test seeds", process_frame)
    return [_check_ejection_rate(machine, machine.count_rejects(2 * len(rejects)), len(rejects), rejects)], [
        _plot_rejects_by_lane(machine, rejects)
    ]


def _sort_mixture(machine: CalibrationMachine, recipe: Recipe) -> StepOutput:
    with tempfile.TemporaryDirectory() as scratch_directory:
        profile = machine.editor.build_scratch_profile(Path(scratch_directory))
        empty_images = machine.get_empty_belt_images()
        try:
            sorter = build_sorter(
                profile, recipe, empty_images, machine.devices.live_link, machine.technician.show_message
            )
        except InputError as error:
            raise StepError("The sorter", "refuses to start", "starts", str(error)) from None
    rejects: list[tuple[TrackedSeed, bool]] = []
    uninspected_s = 0.0

    def process_frame(frame: Frame) -> int:
        nonlocal uninspected_s
        result = sorter.process_frame(frame)
        uninspected_s += result.uninspected_s
        machine.schedule_pulses(result.pulses)
        rejects.extend((verdict.seed, bool(verdict.pulses)) for verdict in result.verdicts if not verdict.is_accepted)
        return len(result.verdicts)

    with closing(sorter.loaded_recipe.runtime):
        description = (
            f"exactly {_SEEDS_PER_CLASS} good seeds mixed with {_SEEDS_PER_CLASS} marked ones "
            "that the recipe clearly rejects"
        )
        machine.feed_sample(PromptTopic.FEED_MIXTURE, 2 * _SEEDS_PER_CLASS, description, process_frame)
    marked_count = machine.ask_count(
        PromptTopic.COUNT_MARKED, "How many marked seeds are in the reject bin?", _SEEDS_PER_CLASS
    )
    good_count = machine.ask_count(
        PromptTopic.COUNT_GOOD, "How many good seeds are in the reject bin?", _SEEDS_PER_CLASS
    )
    ejection_check = _check_ejection_rate(machine, marked_count, _SEEDS_PER_CLASS, rejects)
    if len(rejects) < _MIN_EJECTED_FRACTION * _SEEDS_PER_CLASS:
        ejection_check = ejection_check._replace(
            remedy=f"The model rejected only {len(rejects)} seeds. Check the recipe."
        )
    max_loss = recipe.good_loss + _GOOD_LOSS_MARGIN
    remedy = "The model misclassifies this seed in this lighting, or the seeds were too close together."
    if uninspected_s:
        remedy = f"Frames were dropped, so all valves fired for up to {uninspected_s:.2f} s. Stop other programs."
    loss_check = ToleranceCheck(
        "Good seeds lost",
        f"{good_count} of {_SEEDS_PER_CLASS}",
        f"at most {max_loss:.0%}",
        good_count <= max_loss * _SEEDS_PER_CLASS,
        remedy,
    )
    return [ejection_check, loss_check], [_plot_rejects_by_lane(machine, rejects)]


def _check_ejection_rate(
    machine: CalibrationMachine, ejected_count: int, fed_count: int, rejects: Sequence[tuple[TrackedSeed, bool]]
) -> ToleranceCheck:
    valves = machine.profile.ejector
    unreachable = [
        seed for seed, has_pulse in rejects if not has_pulse and seed.x_mm // valves.pitch_mm in valves.out_of_service
    ]
    # The count can be higher, because a neighbouring valve can eject a seed at the side of a dead lane.
    expected_count = max(fed_count - len(unreachable), ejected_count)
    return ToleranceCheck(
        "Marked seeds ejected, in working lanes",
        f"{ejected_count} of {expected_count}",
        f"at least {_MIN_EJECTED_FRACTION:.0%}",
        ejected_count >= _MIN_EJECTED_FRACTION * expected_count,
        _LOW_EJECTION_REMEDY,
    )


def _plot_rejects_by_lane(machine: CalibrationMachine, rejects: Sequence[tuple[TrackedSeed, bool]]) -> EncodedFigure:
    valves = machine.profile.ejector
    lanes = np.clip([seed.x_mm // valves.pitch_mm for seed, _ in rejects], 0, valves.valves - 1).astype(int)
    counts = np.bincount(lanes, minlength=valves.valves)
    x_limits = np.array([-0.5, valves.valves - 0.5])
    plot = CalibrationPlot("Rejects by lane (red: out of service)", "Nozzle", "Seeds", x_limits, np.append(counts, 0))
    working_lanes = list(valves.nozzles)
    plot.add_points(working_lanes, counts[working_lanes].tolist())
    plot.add_points(valves.out_of_service, counts[valves.out_of_service].tolist(), highlight=True)
    return plot.render_figure()
