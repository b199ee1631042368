"""`python -m benchmarks.headline`: the README's results, measured on any directory of class photographs."""

import statistics
import tempfile
from pathlib import Path
from typing import Annotated

import typer
import yaml

import seedline
from benchmarks.accuracy import ClassAccuracy, measure_class_accuracy, split_photographs, write_test_profile
from benchmarks.belt import FRAME_COUNT, compare_sorting_speed
from benchmarks.comparison import format_comparisons
from benchmarks.line_profile import build_dense_line, build_standard_line
from seedline.models.io.output import open_json_output
from seedline.models.model_file import CropCard, read_model
from seedline.tools.bench.results import BeltMeasurement
from seedline.tools.cli.options import JsonFile
from seedline.tools.output.terminal import build_table, console, print_warning

_GOOD_LOSS = 0.02
_ROUND_COUNT = 5


def main(
    photographs: Annotated[Path, typer.Argument(metavar="PHOTOGRAPHS", help="One directory for each class.")],
    mm_per_px: Annotated[float, typer.Option(metavar="X", min=1e-4, help="The scale of the photographs.")],
    test: Annotated[
        Path | None, typer.Option(metavar="DIRECTORY", help="Other photographs to sort. Default: a fifth is held out.")
    ] = None,
    model: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A model of PHOTOGRAPHS, to skip training. It needs --test.")
    ] = None,
    effort: Annotated[float, typer.Option(metavar="X", help="As for `seedline train`.")] = 1.0,
    lots: Annotated[int, typer.Option(metavar="N", min=1, help="Lots of 1,000 seeds for each class.")] = 10,
    live_seconds: Annotated[float, typer.Option(metavar="S", min=1, help="The length of a real-time run.")] = 30,
    json: JsonFile = None,
) -> None:
    """Train a model, and measure its sorting accuracy, speed and latency on a simulated line."""
    try:
        if model and not test:
            raise seedline.InputError("--model needs --test, with photographs that the model was not trained on.")
        with open_json_output(json) as write_json, tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            if not test:
                photographs, test = split_photographs(photographs, directory)
            if not model:
                console.print("Training. This takes several minutes.")
                model = directory / "headline.model"
                seedline.train_model(photographs, model, mm_per_px=mm_per_px, effort=effort)
            card = read_model(model, CropCard).card
            recipes = [_write_recipe(directory, model, card.classes, name) for name in card.classes]
            lines = (build_standard_line(card.crop.mm_per_px), build_dense_line(card.crop.mm_per_px))
            test_path = write_test_profile(lines[0], directory / "test.yaml", test, mm_per_px)
            results = _report_accuracy([measure_class_accuracy(test_path, recipe, lots) for recipe in recipes])
            results |= _report_throughput(recipes[0])
            profile_paths = [line.write_profile(directory / f"{line.seeds_per_s}.yaml") for line in lines]
            write_json(results | _report_latency(profile_paths, recipes[0], live_seconds))
    except seedline.SeedlineError as error:
        print_warning(str(error))
        raise typer.Exit(2 if isinstance(error, seedline.InputError) else 1) from None


def _write_recipe(directory: Path, model_path: Path, classes: tuple[str, ...], class_name: str) -> seedline.Recipe:
    path = directory / f"recipe-{classes.index(class_name)}.yaml"
    recipe = {"model": str(model_path.resolve()), "accept": [class_name], "good_loss": _GOOD_LOSS}
    path.write_text(yaml.safe_dump(recipe), "utf-8")
    return seedline.load_recipe(path)


def _report_accuracy(lots: list[ClassAccuracy]) -> dict[str, object]:
    """Print each lot's accuracy and the mean, and return them for `--json`."""
    off_type_removal = statistics.mean(lot.off_type_removal for lot in lots)
    good_loss = statistics.mean(lot.good_loss for lot in lots)
    mean = ClassAccuracy(
        "Mean", round(statistics.mean(lot.seed_count for lot in lots)), off_type_removal, good_loss, []
    )
    rows = (
        (lot.accepted_class, f"{lot.seed_count:,}", f"{lot.off_type_removal:.1%}", f"{lot.good_loss:.1%}")
        for lot in (*lots, mean)
    )
    console.print(build_table(("Accepted class", "Seeds", "Off-types ejected", "Good seed lost"), rows))
    for lot in lots:
        if lot.alarm_titles:
            print_warning(f"A lot of {lot.accepted_class} ended with alarms: {', '.join(lot.alarm_titles)}.")
    return {"off_type_removal": off_type_removal, "good_loss": good_loss, "lots": [lot._asdict() for lot in lots]}


def _report_throughput(recipe: seedline.Recipe) -> dict[str, object]:
    """Measure and print the dense line's offline throughput against the baseline, and return it for `--json`."""
    comparison, seed_count = compare_sorting_speed(recipe, _ROUND_COUNT)
    console.print(format_comparisons([comparison]))
    seeds_per_s = seed_count / FRAME_COUNT / statistics.median(comparison.seedline_times_s)
    console.print(f"Offline, Seedline sorts {seeds_per_s:,.0f} seeds a second.")
    return {"seeds_per_s": seeds_per_s, "comparison": comparison.to_json()}


def _report_latency(profile_paths: list[Path], recipe: seedline.Recipe, duration_s: float) -> dict[str, object]:
    """Run each line in real time for `duration_s`, print its latency, and return the results for `--json`."""
    results = [seedline.run_benchmark(path, recipe.path, duration_s=duration_s) for path in profile_paths]
    rows = (
        (
            f"{belt.realtime_seeds_per_s:,}",
            f"{belt.scheduling_latency_ms.p99:.1f}",
            f"{belt.missed_deadline_count:,}",
            f"{belt.dropped_frame_count:,}",
        )
        for result in results
        if isinstance(belt := result.measurement, BeltMeasurement)
    )
    header = ("Seeds a second in real time", "Exposure to pulse, p99 ms", "Missed deadlines", "Dropped frames")
    console.print(build_table(header, rows))
    return {"realtime_runs": [result.to_json() for result in results]}


if __name__ == "__main__":
    typer.run(main)
