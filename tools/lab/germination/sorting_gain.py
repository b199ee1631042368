"""The workflow of `seedline germination gain`: reporting how much sorting improved a lot's germination."""

from collections.abc import Sequence
from pathlib import Path

from seedline.edge.records.reader import open_records_directory
from seedline.edge.reports.formatting import format_percent
from seedline.edge.settings.services import PartialProfile
from seedline.models.errors import InputError
from seedline.models.germination.statistics import GerminationCount, SortingGain, pool_counts
from seedline.models.statistics import Proportion
from seedline.tools.lab.germination.emergence import format_emergence
from seedline.tools.output.terminal import build_key_value_table, console


def resolve_yield(machine_path: Path | None, lot_name: str | None, yield_percent: float | None) -> float | None:
    """Return the lot's accepted fraction, from the machine's records or `yield_percent`, or None without either."""
    if machine_path is None:
        if lot_name:
            raise InputError("--lot names a lot in a machine's records. Add --machine.")
        if yield_percent is None:
            return None
        if not 1 <= yield_percent <= 100:
            raise InputError(f"--yield: {yield_percent:g} is not a percentage from 1 to 100. Write 85 for 85%.")
        return yield_percent / 100
    if yield_percent is not None:
        raise InputError("--machine and --yield both give the yield. Omit one.")
    with open_records_directory(PartialProfile.from_file(machine_path).records_directory, fails_safe=True) as records:
        lot = records.read_lot(lot_name)
    if not lot.seen:
        raise InputError(f"{machine_path}: lot {lot.lot!r} has no seeds. Name another with --lot.")
    console.print(f"The yield is that of {lot.lot!r}.")
    return 1 - lot.ejected / lot.seen  # a missed reject is in the accept bin


def serialize_gain(gain: SortingGain) -> dict[str, object]:
    """Return the JSON document of `gain`."""
    return {
        "accepted": gain.accepted.to_json(),
        "rejected": gain.rejected.to_json(),
        "difference": gain.difference.to_json(),
        "unsorted": gain.unsorted,
        "gain": gain.gain.to_json() if gain.gain else None,
        "germinable_lost": gain.germinable_lost,
    }


def print_gain(
    gain: SortingGain,
    accepted_dishes: Sequence[GerminationCount],
    rejected_dishes: Sequence[GerminationCount],
    accepted_fraction: float | None,
) -> None:
    """Print the emergence of both samples, the gain, and whether the difference is significant."""
    rows = [
        ("Accepted", _format_sample(accepted_dishes)),
        ("Rejected", _format_sample(rejected_dishes)),
        ("Difference", _format_percentage_points(gain.difference)),
    ]
    if gain.gain:
        rows += [
            ("Before sorting", f"{format_percent(gain.unsorted)}, at a yield of {format_percent(accepted_fraction)}"),
            ("Gain", _format_percentage_points(gain.gain)),
        ]
    if gain.germinable_lost is not None:
        rows.append(("Cost", f"{format_percent(gain.germinable_lost)} of the seed that would germinate was rejected"))
    console.print("Radicle emergence, with 95% intervals:", build_key_value_table(rows))
    if gain.difference.low > 0:
        console.print("The accepted seed germinates better.")
    elif gain.difference.high < 0:
        console.print("The rejected seed germinates better. Check the order of the samples, and the recipe.")
    else:
        console.print("These samples show no significant difference.")
    if accepted_fraction is None:
        console.print("For the gain over the unsorted lot, add --machine or --yield.")


def _format_sample(dishes: Sequence[GerminationCount]) -> str:
    total = pool_counts(dishes)
    noun = "dishes" if len(dishes) > 1 else "dish"
    return f"{format_emergence(total)} of {total.seed_count:,} seeds in {len(dishes):,} {noun}"


def _format_percentage_points(difference: Proportion) -> str:
    return "{:+.1f} points ({:+.1f} to {:+.1f})".format(*(100 * value for value in difference))
