"""The columns and rows of the seeds and pulses CSV files."""

from collections.abc import Iterable, Iterator

from seedline.edge.belt.pipeline.verdicts import Verdict
from seedline.hardware.ejectors.ejector import Pulse
from seedline.models.io.output import CsvRow, escape_csv_formula

SEED_COLUMNS = ("x_mm", "arrival_s", "verdict", "reason", "label", "p_accept", "speed_mm_s", "area_mm2", "touching")
PULSE_COLUMNS = ("valve", "open_s", "close_s")


def format_seed_row(verdict: Verdict) -> CsvRow:
    """Return the values of `SEED_COLUMNS` for `verdict`."""
    seed = verdict.seed
    return (
        f"{seed.x_mm:.3f}",
        f"{seed.arrival_s:.6f}",
        "accept" if verdict.is_accepted else "reject",
        verdict.reason.value,
        escape_csv_formula(verdict.label),
        f"{verdict.p_accept:.4f}",
        f"{seed.speed_mm_s:.1f}",
        f"{seed.area_mm2:.2f}",
        int(seed.is_touching),
    )


def format_pulse_rows(pulses: Iterable[Pulse]) -> Iterator[CsvRow]:
    """Return the values of `PULSE_COLUMNS` for each of `pulses`."""
    return ((valve, f"{open_s:.6f}", f"{close_s:.6f}") for valve, open_s, close_s in pulses)
