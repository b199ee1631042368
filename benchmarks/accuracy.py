"""Sorting accuracy: seeds from photographs are fed to a simulated machine, whose bins are then counted."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import seedline
from benchmarks.line_profile import BenchmarkLine
from seedline.edge.belt.factory import open_belt_machine
from seedline.edge.gateway.actions import MachineAction
from seedline.edge.gateway.messages import MachineRequest
from seedline.edge.request_handler import RequestHandler
from seedline.edge.service import run_loop
from seedline.edge.supervision.state_machine import AT_REST_STATES
from seedline.hardware.clock import VirtualClock
from seedline.models.io.images import list_class_images
from seedline.tools.config_files import override_settings, use_temporary_records
from seedline.tools.output.terminal import print_warning
from seedline.tools.runners.run_summary import summarize_belt_run, summarize_bins

_TEST_FRACTION = 0.2
_TOUCHING_FRACTION = 0.05


class ClassAccuracy(NamedTuple):
    """The contents of the bins after the lots in which `accepted_class` was the good seed."""

    accepted_class: str
    seed_count: int
    off_type_removal: float
    good_loss: float
    alarm_titles: list[str]  # active at the end of a lot


def split_photographs(photographs: Path, output_directory: Path) -> tuple[Path, Path]:
    """Link each class's files into a training and a test directory under `output_directory`, and return the two.

    The test set is the last fifth of each class in name order. A contiguous block keeps files that were cut from one
    photograph, or taken one after the other, on the same side.
    """
    training_directory = output_directory / "train"
    test_directory = output_directory / "test"
    for class_name, paths in list_class_images([photographs]).items():
        training_count = len(paths) - max(round(_TEST_FRACTION * len(paths)), 1)
        for index, path in enumerate(paths):
            is_training = index < training_count
            # The original name is kept, because training groups the seeds of one photograph by it.
            link = (training_directory if is_training else test_directory) / class_name / path.name
            link.parent.mkdir(parents=True, exist_ok=True)
            (link.with_stem(f"{link.stem}-{index}") if link.exists() else link).symlink_to(path.resolve())
    return training_directory, test_directory


def write_test_profile(line: BenchmarkLine, path: Path, test_directory: Path, mm_per_px: float) -> Path:
    """Write a profile that feeds the seeds of `test_directory` to `line` for a second, a tenth of them off-type."""
    simulation: dict[str, object] = {
        "photos": str(test_directory.resolve()),
        "photo_mm_per_px": mm_per_px,
        "seconds": 1,
        "touching": _TOUCHING_FRACTION,
        "diverter": False,  # so that only the valves reject seeds
    }
    return line.write_profile(path, simulation=simulation)


def measure_class_accuracy(profile_path: Path, recipe: seedline.Recipe, lot_count: int) -> ClassAccuracy:
    """Sort `lot_count` lots, and add up their bins.

    The simulated feeder reuses a few hundred seeds within a lot. Each lot has its own random seed, so that it draws
    other seeds from the photographs.
    """
    profile = seedline.load_profile(profile_path)
    assert isinstance(profile, seedline.BeltProfile)
    accept_bin: Counter[str] = Counter()
    reject_bin: Counter[str] = Counter()
    alarm_titles: set[str] = set()
    for random_seed in range(lot_count):
        result = _sort_simulated_lot(override_settings(profile, "simulation", random_seed=random_seed), recipe)
        assert result.sorting.bins is not None
        accept_bin.update(result.sorting.bins.accept_bin)
        reject_bin.update(result.sorting.bins.reject_bin)
        alarm_titles.update(result.machine.alarm_titles)
    bins = summarize_bins(accept_bin, reject_bin, recipe.accept)
    if bins.off_type_removal is None or bins.good_loss is None:
        raise seedline.InputError(f"{recipe.accept[0]}: the lots ended before both kinds of seed reached the bins.")
    seed_count = accept_bin.total() + reject_bin.total()
    return ClassAccuracy(recipe.accept[0], seed_count, bins.off_type_removal, bins.good_loss, sorted(alarm_titles))


def _sort_simulated_lot(profile: seedline.BeltProfile, recipe: seedline.Recipe) -> seedline.BeltRunResult:
    """Sort one lot in virtual time, so that the result does not depend on this computer's speed."""
    with (
        use_temporary_records(profile) as scratch_profile,
        open_belt_machine(scratch_profile, recipe, VirtualClock(), print_warning) as machine,
    ):
        handler = RequestHandler(machine, print_warning)
        handler.handle_request(MachineRequest(MachineAction.START, None, "benchmark"))
        run_loop(machine, None, handler, lambda: machine.supervisor_state.state in AT_REST_STATES)
    return summarize_belt_run(machine)
