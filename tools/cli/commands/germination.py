"""The command group `seedline germination`."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from seedline.models.errors import InputError
from seedline.tools.cli.options import JsonFile, MachineFile, PrecisionName, PrecisionOption, RuntimeName, RuntimeOption
from seedline.tools.cli.training.germination import train_dish_model

if TYPE_CHECKING:
    from seedline.models.germination.detection.detector import DishDetector

DishModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A model from `seedline germination train`.")]
ImagePaths = Annotated[list[Path], typer.Argument(metavar="IMAGES...", help="Image files, or directories of them.")]

app = typer.Typer(help="Count radicle emergence in images of dishes.", no_args_is_help=True, rich_markup_mode=None)
app.command("train")(train_dish_model)


@contextmanager
def _open_detector(
    model_path: Path, runtime: RuntimeName, precision: PrecisionName, image_paths: Sequence[Path]
) -> Iterator["DishDetector"]:
    from seedline.models.germination.detection.card import DishCard
    from seedline.models.germination.detection.detector import DishDetector
    from seedline.models.germination.exif import read_upright_size_px
    from seedline.models.model_file import read_model
    from seedline.models.runtimes.factory import open_runtime
    from seedline.tools.output.terminal import print_warning

    if not model_path.is_file():
        raise InputError(f"{model_path}: there is no such model file. `seedline germination train` makes one.")
    model = read_model(model_path, DishCard)
    for path in image_paths:  # so that a file that is not an image is refused before the work starts
        read_upright_size_px(path)
    with closing(open_runtime(model, runtime.value, precision.value, print_warning)) as opened_runtime:
        yield DishDetector(model.card, opened_runtime)


@app.command("count")
def count_seeds(
    model: DishModelFile,
    images: ImagePaths,
    *,
    csv_path: Annotated[Path | None, typer.Option("--csv", metavar="FILE", help="Write a row for each image.")] = None,
    json: JsonFile = None,
    annotated_directory: Annotated[
        Path | None, typer.Option("--annotate", metavar="DIRECTORY", help="Save annotated images in a new directory.")
    ] = None,
    boxes_path: Annotated[
        Path | None,
        typer.Option("--boxes", metavar="FILE", help="Write each seed's box, in a table that `train` reads."),
    ] = None,
    expected_seed_count: Annotated[
        int | None, typer.Option("--seeds", metavar="N", min=1, help="Warn if a dish does not show N seeds.")
    ] = None,
    runtime: RuntimeOption = RuntimeName.AUTO,
    precision: PrecisionOption = PrecisionName.INT8,
) -> None:
    """Count the germinated and ungerminated seeds in each image."""
    from seedline.models.io.images import list_images
    from seedline.models.io.output import check_outputs_distinct
    from seedline.tools.lab.germination.image_prefetch import prefetch_images

    paths = list(dict.fromkeys(list_images(images)))
    check_outputs_distinct([csv_path, json, boxes_path, annotated_directory], [model, *paths])
    decoded_images = prefetch_images(paths)  # the first image is decoded during the remaining imports

    from seedline.tools.lab.germination.counting import CountOutputs, count_images

    outputs = CountOutputs(
        csv_path=csv_path, json_path=json, boxes_path=boxes_path, annotated_directory=annotated_directory
    )
    with _open_detector(model, runtime, precision, paths) as detector:
        count_images(paths, decoded_images, detector.detect_seeds, outputs, expected_seed_count)


@app.command("follow")
def track_dishes(
    model: DishModelFile,
    images: ImagePaths,
    *,
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIRECTORY", help="For the report, the tables and your corrections.")
    ],
    times_path: Annotated[
        Path | None,
        typer.Option("--times", metavar="FILE", help="A table with the columns image, and hours, days or date."),
    ] = None,
    interval: Annotated[
        str | None, typer.Option("--every", metavar="TIME", help="The time between numbered frames, such as 30min.")
    ] = None,
    sowing_time: Annotated[
        str | None,
        typer.Option("--sown", metavar="DATE", help="When the seeds were sown. Default: the time of the first image."),
    ] = None,
    json: JsonFile = None,
    runtime: RuntimeOption = RuntimeName.AUTO,
    precision: PrecisionOption = PrecisionName.INT8,
) -> None:
    """Track the dishes of one lot over days: the germination curve, its indices, and whether the replicates agree."""
    from seedline.models.germination.time_series.schedule import read_schedule
    from seedline.models.io.images import list_images
    from seedline.models.io.output import check_outputs_distinct, open_json_output
    from seedline.tools.lab.germination import result_files, time_series
    from seedline.tools.output.terminal import console, show_progress_bars

    if times_path and interval:
        raise InputError("--times and --every both give the times. Omit one.")
    paths = list_images(images)
    check_outputs_distinct(
        [*(output_directory / name for name in result_files.GENERATED_FILES), json],
        [times_path, model, output_directory / result_files.CORRECTIONS_FILE, *paths],
    )
    schedule = read_schedule(paths, times_path, interval, sowing_time)
    with _open_detector(model, runtime, precision, paths) as detector, show_progress_bars() as progress:
        corrections = time_series.prepare_results_directory(output_directory, schedule)
        with open_json_output(json) as write_json:
            result = time_series.analyze_time_series(
                schedule, detector.detect_seeds, corrections, output_directory, progress
            )
            write_json(result_files.serialize_result(result))
    time_series.write_results(output_directory, result, schedule, model.name)
    time_series.print_result(result, schedule)
    console.print(f"Report: {output_directory / result_files.REPORT_FILE}")


@app.command("label")
def label_speckle_maps(
    results: Annotated[Path, typer.Argument(metavar="RESULTS", help="The --out directory of `follow`.")],
    machine: MachineFile,
    lot: Annotated[str, typer.Argument(metavar="LOT", help="The lot whose accept bin was sown, in order and in rows.")],
    *,
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIRECTORY", help="The training directory to create or add to.")
    ],
    first_number: Annotated[
        int | None,
        typer.Option("--first", metavar="N", min=1, help="Only part of the bin was sown, starting at its Nth seed."),
    ] = None,
    ignore_order_warnings: Annotated[
        bool, typer.Option("--in-order", help="Continue even if a fault may have disturbed the seeds' order.")
    ] = False,
    json: JsonFile = None,
) -> None:
    """Label a tray lot's speckle maps by which seeds germinated, as training data for the viability model."""
    from seedline.edge.records.reader import read_gate_records, read_order_warnings
    from seedline.edge.settings.services import PartialProfile
    from seedline.models.io.output import check_outputs_distinct, open_json_output
    from seedline.tools.lab.germination.result_files import read_dish_warnings, read_seed_results
    from seedline.tools.lab.germination.speckle_labeling import (
        select_sown_records,
        sort_by_sowing_order,
        write_labelled_maps,
    )
    from seedline.tools.output.terminal import build_table, console, print_warning

    check_outputs_distinct([json], [machine, *results.glob("*.csv")])
    records_directory = PartialProfile.from_file(machine).records_directory
    gate_records = read_gate_records(records_directory, lot)
    if (order_warnings := read_order_warnings(records_directory, lot)) and not ignore_order_warnings:
        raise InputError(
            f"{records_directory}: {order_warnings[0]} Measure a new lot, or add --in-order if you know the order held."
        )
    dishes = read_seed_results(results)
    seeds = sort_by_sowing_order(results, dishes)
    sown_records = select_sown_records(gate_records, first_number, list(map(len, dishes.values())), results)
    if all(record.speckle_map is None for record in sown_records):
        raise InputError(f"{records_directory}: lot {lot!r} has no speckle maps. Measure one with the speckle sensor.")
    for warning in read_dish_warnings(results):
        print_warning(warning)
    with open_json_output(json) as write_json:
        counts = write_labelled_maps(output_directory, lot.strip(), sown_records, seeds)
        write_json(counts.to_json())
    console.print(f"The dishes are assumed to have been sown in this order: {', '.join(dishes)}.")
    rows = [
        ("dead", counts.dead),
        ("viable", counts.viable),
        ("flagged for review", counts.flagged),
        ("without a map", counts.without_map),
    ]
    console.print(build_table(("Seeds", "Count"), rows))
    console.print(f"Next: seedline train {output_directory} --method speckle --out viability.model")


def _parse_percent(text: str) -> float:
    try:
        return float(text.strip("% ").replace(",", "."))
    except ValueError:
        raise typer.BadParameter("it must be a percentage, such as 85.") from None


@app.command("gain")
def report_sorting_gain(
    accepted: Annotated[
        Path,
        typer.Argument(metavar="ACCEPTED", help="The accept bin's sample: a `follow` directory or a `count` CSV."),
    ],
    rejected: Annotated[Path, typer.Argument(metavar="REJECTED", help="The reject bin's sample, in either form.")],
    *,
    machine: Annotated[
        Path | None, typer.Option("--machine", metavar="MACHINE", help="Read the yield from this machine's records.")
    ] = None,
    lot: Annotated[str | None, typer.Option("--lot", metavar="LOT", help="Default: the machine's latest.")] = None,
    yield_percent: Annotated[
        float | None,
        typer.Option("--yield", metavar="PERCENT", parser=_parse_percent, help="The percentage that was accepted."),
    ] = None,
    json: JsonFile = None,
) -> None:
    """Compare samples of a lot's accepted and rejected seed, to show what sorting gained."""
    from seedline.models.germination.statistics import compute_sorting_gain, pool_counts
    from seedline.models.io.output import check_outputs_distinct, open_json_output
    from seedline.tools.lab.germination.result_files import read_sample_counts
    from seedline.tools.lab.germination.sorting_gain import print_gain, resolve_yield, serialize_gain

    check_outputs_distinct([json], [accepted, rejected, machine, *accepted.glob("*.csv"), *rejected.glob("*.csv")])
    accepted_dishes = read_sample_counts(accepted)
    rejected_dishes = read_sample_counts(rejected)
    accepted_fraction = resolve_yield(machine, lot, yield_percent)
    gain = compute_sorting_gain(pool_counts(accepted_dishes), pool_counts(rejected_dishes), accepted_fraction)
    with open_json_output(json) as write_json:
        write_json(serialize_gain(gain))
    print_gain(gain, accepted_dishes, rejected_dishes, accepted_fraction)
