"""The workflow of `seedline germination follow`: from the images of a test to its results directory."""

from collections.abc import Callable
from pathlib import Path

from seedline.models.germination.time_series.corrections import CORRECTIONS_HEADER, apply_corrections, read_corrections
from seedline.models.germination.time_series.results import (
    GerminationResult,
    GerminationStatistics,
    compute_germination_result,
)
from seedline.models.germination.time_series.schedule import CaptureSchedule
from seedline.models.germination.time_series.tracking import track_seeds
from seedline.models.io.output import CsvRow, create_empty_directory, open_binary_output, open_csv_output
from seedline.models.io.tables import TableRow
from seedline.tools.lab.germination.counting import SeedDetector
from seedline.tools.lab.germination.emergence import format_emergence, format_index
from seedline.tools.lab.germination.html_report import describe_agreement, render_germination_html
from seedline.tools.lab.germination.image_prefetch import prefetch_images
from seedline.tools.lab.germination.result_files import (
    CORRECTIONS_FILE,
    CURVE_FILE,
    REPORT_FILE,
    read_seed_positions,
    write_result_tables,
)
from seedline.tools.output.terminal import build_table, console, print_warning


def prepare_results_directory(directory: Path, schedule: CaptureSchedule) -> list[TableRow]:
    """Create `directory`, or reuse that of an earlier run, and return its corrections, which are never overwritten."""
    if not any((directory / name).is_file() for name in (CORRECTIONS_FILE, CURVE_FILE)):
        create_empty_directory(directory)
    corrections_path = directory / CORRECTIONS_FILE
    if not corrections_path.exists():
        with open_csv_output(corrections_path, CORRECTIONS_HEADER):
            pass
    return read_corrections(corrections_path, list(schedule.dishes))


def analyze_time_series(
    schedule: CaptureSchedule,
    detect_seeds: SeedDetector,
    corrections: list[TableRow],
    results_directory: Path,
    progress: Callable[[str, float], None],
) -> GerminationResult:
    """Detect and track the seeds in the images of `schedule`, apply `corrections`, and compute the statistics."""
    previous_positions = read_seed_positions(results_directory) if corrections else {}
    paths = [image.path for images in schedule.dishes.values() for image in images]
    detections = {}
    for path, pixels in zip(paths, prefetch_images(paths), strict=True):
        detections[path] = detect_seeds(pixels)
        progress("Detecting seeds", len(detections) / len(paths))
    dishes = [
        track_seeds(name, images, [detections[image.path] for image in images])
        for name, images in schedule.dishes.items()
    ]
    apply_corrections(dishes, corrections, previous_positions)
    return compute_germination_result(dishes)


def write_results(directory: Path, result: GerminationResult, schedule: CaptureSchedule, model_name: str) -> None:
    """Write the HTML report and the CSV tables to `directory`."""
    with open_binary_output(directory / REPORT_FILE) as file:
        html = render_germination_html(directory.resolve().name, result, schedule, model_name)
        file.write(html.encode(errors="replace"))
        write_result_tables(directory, result)


def print_result(result: GerminationResult, schedule: CaptureSchedule) -> None:
    """Print each dish's statistics, the agreement of the replicates, and the warnings."""
    rows = [*result.dishes, result.total] if len(result.dishes) > 1 else result.dishes
    header = ("Dish", "Seeds", "Radicle emergence", "MGT, d", "t50, d", "Speed", "Synchrony")
    console.print(build_table(header, map(_format_table_row, rows)))
    origin = "each dish's first image" if schedule.is_sowing_assumed else "sowing"
    console.print(f"Times are from {schedule.source}, and count from {origin}.")
    console.print(" ".join(describe_agreement(result)))
    for warning in result.warnings:
        print_warning(warning)
    if flagged_count := sum(dish.flagged_count for dish in result.tracked_dishes):
        console.print(f"Seeds to check in the report: {flagged_count}.")


def _format_table_row(statistics: GerminationStatistics) -> CsvRow:
    count = statistics.count
    indices = statistics.indices
    values = (indices.mean_time_days, indices.t50_days, indices.speed_per_day, indices.synchrony)
    return count.name, count.seed_count, format_emergence(count), *map(format_index, values)
