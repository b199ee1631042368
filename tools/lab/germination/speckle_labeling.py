"""The workflow of `seedline germination label`: labelling speckle maps by whether their seeds germinated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from seedline.edge.records.reader import GateRecord
from seedline.edge.reports.formatting import make_file_stem
from seedline.models.errors import InputError
from seedline.models.germination.time_series.row_layout import group_into_rows
from seedline.models.io.output import open_binary_output
from seedline.tools.lab.germination.result_files import SeedResult

_VIABLE_DIRECTORY = "viable"
_DEAD_DIRECTORY = "dead"


@dataclass(frozen=True, slots=True)
class LabelCounts:
    """How many seeds were labelled dead and viable, and how many were skipped for each reason."""

    dead: int
    viable: int
    flagged: int
    without_map: int

    def to_json(self) -> dict[str, int]:
        """Return the JSON document of `seedline germination label`."""
        return {"dead": self.dead, "viable": self.viable, "in_doubt": self.flagged, "without_a_map": self.without_map}


def sort_by_sowing_order(results_directory: Path, dishes: Mapping[str, Sequence[SeedResult]]) -> list[SeedResult]:
    """Return all seeds, dish by dish and row by row.

    One extra or missing seed would shift every later label, so all rows of a dish but the last must be equally long.
    """
    ordered = []
    for name, seeds in dishes.items():
        layout = group_into_rows(np.array([seed.position for seed in seeds]))
        row_lengths = list(map(len, layout.rows))
        if not layout.is_regular:
            raise InputError(
                f"{results_directory}: the seeds of {name} do not lie in rows, so their order is unknown. "
                "Leave that dish out."
            )
        if not _is_filled_in_order(row_lengths):
            raise InputError(
                f"{results_directory}: the rows of {name} have {', '.join(map(str, row_lengths))} seeds, and only the "
                "last may be short. Correct the miscounted seeds, and check that the first image is upright."
            )
        ordered += [seeds[index] for row in layout.rows for index in row]
    return ordered


def select_sown_records(
    gate_records: Sequence[GateRecord], first_number: int | None, dish_sizes: Sequence[int], results_directory: Path
) -> list[GateRecord]:
    """Return the records of the accepted seeds that were sown: all, or those from the 1-based `first_number` on."""
    # With --first there is no total to compare with, so only unequal dishes can reveal a miscount.
    if first_number and not _is_filled_in_order(dish_sizes):
        raise InputError(
            f"{results_directory}: the dishes hold {', '.join(map(str, dish_sizes))} seeds. "
            "With --first, only the last may be short."
        )
    accepted = [record for record in gate_records if record.accepted]
    sown_count = sum(dish_sizes)
    selected = accepted if first_number is None else accepted[first_number - 1 : first_number - 1 + sown_count]
    if len(selected) != sown_count:
        start = f" from number {first_number} on" if first_number else ""
        raise InputError(
            f"{results_directory}: the dishes hold {sown_count} seeds, but the lot's accept bin has {len(selected)}"
            f"{start}. Correct the miscounted seeds. If only part of the bin was sown, give its start with --first."
        )
    return selected


def _is_filled_in_order(sizes: Sequence[int]) -> bool:
    """Return whether all `sizes` are equal, except that the last may be smaller."""
    return len(set(sizes[:-1])) <= 1 and sizes[-1] <= sizes[0]


def write_labelled_maps(
    output_directory: Path, lot_name: str, records: Sequence[GateRecord], seeds: Sequence[SeedResult]
) -> LabelCounts:
    """Write each record's speckle map to the class directory for the corresponding element of `seeds`.

    Maps of other lots are kept. A map that an earlier run gave another label is moved, or removed if it is now flagged.
    """
    written_counts = {_DEAD_DIRECTORY: 0, _VIABLE_DIRECTORY: 0}
    flagged_count = 0
    without_map_count = 0
    for record, seed in zip(records, seeds, strict=True):
        if record.speckle_map is None:
            without_map_count += 1
            continue
        file_name = f"{make_file_stem(lot_name)}-{record.number}.npy"
        class_directory = None
        if seed.is_flagged:
            flagged_count += 1
        else:
            class_directory = _VIABLE_DIRECTORY if seed.is_germinated else _DEAD_DIRECTORY
            with open_binary_output(output_directory / class_directory / file_name) as file:
                np.save(file, record.speckle_map, allow_pickle=False)
            written_counts[class_directory] += 1
        for other_directory in written_counts:
            if other_directory != class_directory:
                (output_directory / other_directory / file_name).unlink(missing_ok=True)
    return LabelCounts(
        dead=written_counts[_DEAD_DIRECTORY],
        viable=written_counts[_VIABLE_DIRECTORY],
        flagged=flagged_count,
        without_map=without_map_count,
    )
