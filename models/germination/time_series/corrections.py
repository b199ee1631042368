"""Manual corrections of single seeds, which override the model's results."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from seedline.models.errors import InputError
from seedline.models.germination.annotations.label_mapping import parse_standard_label
from seedline.models.germination.detection.boxes import compute_box_sizes
from seedline.models.germination.time_series.tracking import SeedTrack, TrackedDish
from seedline.models.io.tables import TableRow, read_table

CORRECTIONS_HEADER = ("dish", "seed", "state", "hours")
NOT_A_SEED = "not a seed"
SeedPositions = Mapping[tuple[str, int], complex]  # by dish name and seed number


def read_corrections(path: Path, dish_names: Sequence[str]) -> list[TableRow]:
    """Read the corrections at `path`, if it exists, and validate what does not depend on the images."""
    rows = read_table(path, dict.fromkeys(CORRECTIONS_HEADER, ()), ("seed", "state")) if path.exists() else []
    for row in rows:
        _find_dish_index(row, dish_names)
        _parse_state(row)
    return rows


def apply_corrections(
    dishes: Sequence[TrackedDish], corrections: Sequence[TableRow], previous_positions: SeedPositions
) -> None:
    """Apply `corrections` to `dishes` in place.

    `previous_positions` are from the run whose seed numbers the corrections use. If a number now refers to a seed at
    another position, this raises InputError.
    """
    for row in corrections:
        dish = dishes[_find_dish_index(row, [dish.name for dish in dishes])]
        is_germinated = _parse_state(row)
        seed = _find_or_add_seed(row, dish)
        if _is_different_seed(seed, previous_positions.get((dish.name, seed.number), seed.position)):
            raise InputError(
                f"{row.location}: seed {seed.number} of {dish.name} is not the one that had this number in the last "
                "run. For another lot, use another --out. For another model or first image, empty this table and "
                "run again."
            )
        seed.is_seed = is_germinated is not None
        seed.is_corrected = True
        seed.review_reason = ""
        if not is_germinated:
            seed.emergence_index = None
        elif row.cells.get("hours"):
            seed.emergence_index = _find_nearest_image_index(row, dish)
        elif seed.emergence_index is None:
            seed.emergence_index = len(dish.images) - 1


def _is_different_seed(seed: SeedTrack, previous_position: complex) -> bool:
    if not seed.observations:
        return False
    first_box = next(iter(seed.observations.values())).box
    return bool(abs(seed.position - previous_position) > compute_box_sizes(first_box[None]).min() / 2)


def _parse_state(row: TableRow) -> bool | None:
    """Return whether the row's seed has germinated, or None if it is not a seed."""
    text = " ".join(row.cells["state"].casefold().split())
    is_germinated = parse_standard_label(text)
    if text != NOT_A_SEED and is_germinated is None:
        raise InputError(
            f"{row.location}: the state {text!r} is unknown. Write germinated, ungerminated or {NOT_A_SEED}."
        )
    return is_germinated


def _find_dish_index(row: TableRow, dish_names: Sequence[str]) -> int:
    name = row.cells.get("dish", "").removeprefix("'")
    for normalize in (str, str.casefold):
        normalized_names = list(map(normalize, dish_names))
        if normalize(name) in normalized_names:
            return normalized_names.index(normalize(name))
    if name or len(dish_names) > 1:
        raise InputError(f"{row.location}: there is no dish {name!r}. Use one of {', '.join(dish_names[:20])}.")
    return 0


def _find_or_add_seed(row: TableRow, dish: TrackedDish) -> SeedTrack:
    if row.cells["seed"].casefold() == "new" and dish.images:
        dish.tracks.append(SeedTrack(len(dish.tracks) + 1, complex("nan+nanj")))
        return dish.tracks[-1]
    number = row.parse_number("seed")
    if not (number.is_integer() and 1 <= number <= len(dish.tracks)):
        raise InputError(f"{row.location}: {dish.name} has no seed {number:g}. Use a number from the report, or 'new'.")
    return dish.tracks[int(number) - 1]


def _find_nearest_image_index(row: TableRow, dish: TrackedDish) -> int:
    hours = row.parse_number("hours")
    last_h = dish.images[-1].hours
    if not 0 < hours <= last_h + 1:
        raise InputError(f"{row.location}: {hours:g} hours is not between sowing and the last image, at {last_h:g}.")
    indices_after_sowing = [index for index, image in enumerate(dish.images) if image.hours > 0] or [0]
    return min(indices_after_sowing, key=lambda index: abs(dish.images[index].hours - hours))
