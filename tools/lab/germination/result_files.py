"""The CSV and JSON results of `seedline germination follow`: writing them, and reading them back.

Column names and keys are spelled out here, so that renaming a Python field cannot change them.
"""

import cmath
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from seedline.models.errors import InputError
from seedline.models.germination.detection.boxes import CLASSES, GERMINATED, UNGERMINATED
from seedline.models.germination.statistics import GerminationCount, GerminationIndices
from seedline.models.germination.time_series.corrections import NOT_A_SEED, SeedPositions
from seedline.models.germination.time_series.results import GerminationResult, GerminationStatistics
from seedline.models.germination.time_series.tracking import SeedTrack, TrackedDish
from seedline.models.io.output import CsvRow, escape_csv_formula, open_csv_output
from seedline.models.io.tables import TableRow, read_table
from seedline.tools.lab.germination.emergence import EMERGENCE_COLUMNS, compute_emergence_percent, serialize_emergence

REPORT_FILE = "report.html"
DISHES_FILE = "dishes.csv"
SEEDS_FILE = "seeds.csv"
CURVE_FILE = "curve.csv"
CORRECTIONS_FILE = "corrections.csv"
GENERATED_FILES = (REPORT_FILE, DISHES_FILE, SEEDS_FILE, CURVE_FILE)  # every run overwrites these
_SEEDS_HEADER = ("dish", "seed", "state", "hours", "x_px", "y_px", "doubt", "corrected")
_CURVE_HEADER = ("dish", "hours", "germinated", "percent", "file")


class SeedResult(NamedTuple):
    """A seed as seeds.csv lists it."""

    position: complex
    is_germinated: bool
    is_flagged: bool


def format_seed_state(track: SeedTrack) -> str:
    """Return "germinated", "ungerminated" or "not a seed"."""
    if not track.is_seed:
        return NOT_A_SEED
    return UNGERMINATED if track.emergence_index is None else GERMINATED


def serialize_result(result: GerminationResult) -> dict[str, object]:
    """Return the JSON document of `result`."""
    return {
        **_serialize_statistics(result.total),
        "replicates_agree": result.agreement.is_within_tolerance if result.agreement else None,
        "dishes": {dish.count.name: _serialize_statistics(dish) for dish in result.dishes},
    }


def _serialize_statistics(statistics: GerminationStatistics) -> dict[str, object]:
    return {
        **serialize_emergence(statistics.count),
        **_serialize_indices(statistics.indices),
        "curve": [{"hours": hours, "germinated": count} for hours, count in statistics.curve],
        "concerns": statistics.warnings,
    }


def _serialize_indices(indices: GerminationIndices) -> dict[str, float | None]:
    return {
        "mean_time_days": indices.mean_time_days,
        "t50_days": indices.t50_days,
        "t50_farooq_days": indices.t50_farooq_days,
        "speed_per_day": indices.speed_per_day,
        "synchrony": indices.synchrony,
        "uncertainty_bits": indices.uncertainty_bits,
    }


def write_result_tables(directory: Path, result: GerminationResult) -> None:
    """Write dishes.csv, seeds.csv and curve.csv to `directory`."""
    dishes_header = ("dish", *EMERGENCE_COLUMNS, *_serialize_indices(GerminationIndices()), "note")
    with (
        open_csv_output(directory / DISHES_FILE, dishes_header) as write_dishes,
        open_csv_output(directory / SEEDS_FILE, _SEEDS_HEADER) as write_seeds,
        open_csv_output(directory / CURVE_FILE, _CURVE_HEADER) as write_curve,
    ):
        write_dishes(map(_format_dish_row, result.dishes))
        for dish, statistics in zip(result.tracked_dishes, result.dishes, strict=True):
            name = escape_csv_formula(dish.name)
            write_seeds(_format_seed_row(dish, track) for track in dish.tracks)
            for image, (hours, count) in zip(dish.images, statistics.curve, strict=True):
                percent = compute_emergence_percent(statistics.count._replace(germinated_count=int(count))).estimate
                write_curve([(name, f"{hours:g}", count, percent, escape_csv_formula(str(image.path)))])


def _format_dish_row(dish: GerminationStatistics) -> CsvRow:
    return (
        escape_csv_formula(dish.count.name),
        *serialize_emergence(dish.count).values(),
        *("" if value is None else f"{value:.4f}" for value in _serialize_indices(dish.indices).values()),
        escape_csv_formula(" ".join(dish.warnings)),
    )


def _format_seed_row(dish: TrackedDish, track: SeedTrack) -> CsvRow:
    hours = ""
    if track.is_seed and track.emergence_index is not None:
        hours = f"{dish.images[track.emergence_index].hours:g}"
    position = track.position
    return (
        escape_csv_formula(dish.name),
        track.number,
        format_seed_state(track),
        hours,
        *(("", "") if cmath.isnan(position) else (f"{position.real:.1f}", f"{position.imag:.1f}")),
        track.review_reason,
        "1" if track.is_corrected else "0",
    )


def read_sample_counts(path: Path) -> list[GerminationCount]:
    """Read the non-empty dishes of a results directory, or of any table with the columns seeds and germinated."""
    table_path = _get_up_to_date_path(path, DISHES_FILE) if path.is_dir() else path
    dishes = []
    for row in read_table(table_path, {"seeds": ("sown",), "germinated": ()}, ("seeds", "germinated")):
        seed_count = row.parse_number("seeds")
        germinated_count = row.parse_number("germinated")
        if not (0 <= germinated_count <= seed_count and seed_count.is_integer() and germinated_count.is_integer()):
            raise InputError(
                f"{row.location}: {germinated_count:g} of {seed_count:g} seeds cannot have germinated. "
                "Give integer counts, with germinated from 0 to seeds."
            )
        if seed_count:
            dishes.append(GerminationCount(row.location, int(seed_count), int(germinated_count)))
    if not dishes:
        raise InputError(f"{path}: this sample has no seeds. Use the counts of another sample.")
    return dishes


def read_seed_results(directory: Path) -> dict[str, list[SeedResult]]:
    """Read the seeds of each dish from a results directory, without the objects that are not seeds."""
    dishes: defaultdict[str, list[SeedResult]] = defaultdict(list)
    for row in _read_seed_rows(_get_up_to_date_path(directory, SEEDS_FILE)):
        state = row.cells["state"]
        if state == NOT_A_SEED:
            continue
        if state not in CLASSES:
            raise InputError(f"{row.location}: the state {state!r} is unknown. Make corrections in {CORRECTIONS_FILE}.")
        if not row.cells["x_px"]:
            raise InputError(
                f"{row.location}: a seed that was added by a correction has no position, so its sowing order is "
                "unknown. Leave its dish out."
            )
        seed = SeedResult(_parse_position(row), is_germinated=state == GERMINATED, is_flagged=bool(row.cells["doubt"]))
        dishes[row.cells["dish"]].append(seed)
    if not dishes:
        raise InputError(f"{directory}: every dish of this test is empty. Use the results of another test.")
    return dishes


def read_seed_positions(directory: Path) -> SeedPositions:
    """Read the seeds' positions from the previous run's results in `directory`, if there are any."""
    path = directory / SEEDS_FILE
    return {
        (row.cells["dish"].removeprefix("'"), int(row.parse_number("seed"))): _parse_position(row)
        for row in (_read_seed_rows(path) if path.is_file() else [])
        if row.cells["x_px"]
    }


def read_dish_warnings(directory: Path) -> list[str]:
    """Read the warnings of each dish that has any from a results directory."""
    rows = read_table(directory / DISHES_FILE, {"note": ()}, ("note",))
    return [row.cells["note"] for row in rows if row.cells["note"]]


def _read_seed_rows(path: Path) -> list[TableRow]:
    return read_table(path, dict.fromkeys(_SEEDS_HEADER, ()), _SEEDS_HEADER)


def _parse_position(row: TableRow) -> complex:
    return complex(row.parse_number("x_px"), row.parse_number("y_px"))


def _get_up_to_date_path(directory: Path, file_name: str) -> Path:
    """Return the path of a result file. Raise InputError if it is missing or older than the corrections."""
    path = directory / file_name
    corrections_path = directory / CORRECTIONS_FILE
    if not path.is_file():
        raise InputError(
            f"{directory}: it holds no {file_name}. Give the --out directory of `seedline germination follow`."
        )
    if corrections_path.is_file() and corrections_path.stat().st_mtime > path.stat().st_mtime + 1:
        raise InputError(f"{corrections_path}: it is newer than the results. Run `seedline germination follow` again.")
    return path
