"""The results of `seedline speckle`, as typed records, JSON and terminal text."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from seedline.models.speckle.map_types import MapKind
from seedline.tools.lab.speckle.analysis import RecordingAnalysis
from seedline.tools.output.terminal import build_table, console, print_warning

CSV_COLUMNS = (
    *("seed", "x_px", "y_px", "length_px", "width_px", "angle_deg", "area_px", "brightness", "saturated"),
    *(kind.value for kind in MapKind),
    "fault",
)


@dataclass(frozen=True, slots=True)
class SeedSummary:
    """The geometry and activity of one seed. Brightness and activity are in the recording's own grey levels."""

    number: int  # from 1, in row-major order
    x_px: float
    y_px: float
    length_px: float
    width_px: float
    angle_deg: float
    area_px: int
    brightness: float
    saturated_fraction: float
    mean_activity: Mapping[MapKind, float]  # the mean of each unfiltered map
    fault: str  # "" for none

    def to_row(self) -> list[object]:
        """Return the values in the order of `CSV_COLUMNS`."""
        geometry = self.x_px, self.y_px, self.length_px, self.width_px, self.angle_deg, self.area_px
        activity = (self.mean_activity[kind] for kind in MapKind)
        return [self.number, *geometry, self.brightness, self.saturated_fraction, *activity, self.fault]


@dataclass(frozen=True, slots=True)
class RecordingSummary:
    """The size, faults, full-frame activity and seeds of one recording."""

    path: Path
    frame_count: int
    width_px: int
    height_px: int
    white_level: int
    faults: list[str]
    map_kind: MapKind | None  # None unless a full-frame map was computed
    map_mean: float | None
    seeds: list[SeedSummary] | None  # None unless they were requested

    def to_json(self) -> dict[str, object]:
        """Return the document that `--json` writes."""
        seeds = None
        if self.seeds is not None:
            seeds = [dict(zip(CSV_COLUMNS, seed.to_row(), strict=True)) for seed in self.seeds]
        return {
            "file": str(self.path),
            "frames": self.frame_count,
            "width_px": self.width_px,
            "height_px": self.height_px,
            "white": self.white_level,
            "faults": self.faults,
            "map": self.map_kind.value if self.map_kind else None,
            "map_mean": self.map_mean,
            "seeds": seeds,
        }


def summarize_analysis(analysis: RecordingAnalysis, *, with_seeds: bool) -> RecordingSummary:
    """Summarize `analysis`. With `with_seeds`, this computes every kind of map for every seed."""
    measurement = analysis.measurement
    return RecordingSummary(
        path=analysis.path,
        frame_count=len(measurement),
        width_px=measurement.last_frame.shape[1],
        height_px=measurement.last_frame.shape[0],
        white_level=measurement.white_level,
        faults=analysis.faults,
        map_kind=analysis.map_kind,
        map_mean=None if analysis.full_frame_map is None else float(analysis.full_frame_map.mean()),
        seeds=list(_summarize_seeds(analysis)) if with_seeds else None,
    )


def print_summary(summary: RecordingSummary, *, with_table: bool) -> None:
    """Print `summary` and warn of its faults. The seeds are listed if `with_table` is True, and else counted."""
    for fault in summary.faults:
        print_warning(f"{summary.path}: {fault}")
    size = f"{summary.width_px}x{summary.height_px}"
    console.print(f"{summary.frame_count} frames of {size}, in levels from 0 to {summary.white_level}.")
    if summary.map_kind:
        console.print(f"Mean {summary.map_kind.label} of the full frame: {summary.map_mean:.6g}")
    if (seeds := summary.seeds) is None:
        return
    if not seeds:
        remedy = "Seeds must be twice as bright as the tray. --out maps the full frame."
        print_warning(f"{summary.path}: no seed was found. {remedy}")
    elif with_table:
        header = ("Seed", "x", "y", "Level", *(kind.label for kind in MapKind), "Fault")
        rows = [
            [seed.number, seed.x_px, seed.y_px, seed.brightness, *seed.mean_activity.values(), seed.fault]
            for seed in seeds
        ]
        console.print(build_table(header, rows))
    else:
        console.print(f"Seeds found: {len(seeds)}. With a fault: {sum(1 for seed in seeds if seed.fault)}.")


def _summarize_seeds(analysis: RecordingAnalysis) -> Iterator[SeedSummary]:
    measurement = analysis.measurement
    brightness = measurement.mean_levels.mean(axis=0) * measurement.white_level / 255
    saturated_fractions = measurement.saturated_fractions
    for index, (region, fault) in enumerate(zip(measurement.regions, analysis.seed_faults, strict=True)):
        x_px, y_px = region.centre
        _, (length_px, width_px), angle_deg = region.rectangle
        yield SeedSummary(
            number=index + 1,
            x_px=round(x_px, 1),
            y_px=round(y_px, 1),
            length_px=round(length_px, 1),
            width_px=round(width_px, 1),
            angle_deg=round(angle_deg, 1),
            area_px=region.area_px,
            brightness=_round_to_5_digits(brightness[index]),
            saturated_fraction=_round_to_5_digits(saturated_fractions[index]),
            mean_activity={
                kind: _round_to_5_digits(measurement.compute_activity(index, (kind, len(measurement))).mean())
                for kind in MapKind
            },
            fault=fault,
        )


def _round_to_5_digits(value: float) -> float:
    return float(f"{value:.5g}")
