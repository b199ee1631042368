"""The commands that create, convert or describe a model file: `export`, `quantize`, `inspect` and `engine`."""

import math
import re
import shlex
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from seedline.models.errors import InputError
from seedline.tools.cli.options import (
    InputScale,
    JsonFile,
    ModelFile,
    ModelOutputFile,
    PrecisionName,
    PrecisionOption,
    TrainingScale,
    parse_size_px,
    require_train_extra,
    validate_positive,
)

if TYPE_CHECKING:
    from seedline.models.training.onnx_import.importer import ImportResult
    from seedline.models.training.post_training_quantization import QuantizationResult
    from seedline.tools.lab.model_info import HeldOutSummary

_MAX_INPUT_SIDE_PX = 2048
_MIN_PLAUSIBLE_ACCURACY = 0.7  # below this, the preprocessing options are probably wrong

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Prepare TensorRT engines.")


class ResizeMode(str, Enum):
    """The values of `seedline export --fit`."""

    STRETCH = "stretch"
    PAD = "pad"
    CROP = "crop"


def export_network(
    network: Annotated[Path, typer.Argument(metavar="NETWORK", help="An image classifier, as an ONNX file.")],
    data: Annotated[
        list[Path],
        typer.Argument(metavar="DATA...", help="Class directories of one-seed images that it was NOT trained on."),
    ],
    output_path: ModelOutputFile,
    classes: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,...", help="The classes, in the order of its outputs. Default: the directory names, sorted."
        ),
    ] = None,
    divisor: Annotated[
        float,
        typer.Option(metavar="X", callback=validate_positive, help="Its input is (pixel / divisor - mean) / std."),
    ] = 255,
    mean: Annotated[
        str, typer.Option(metavar="X[,X,X]", help="Subtracted from its input: one number, or one for each channel.")
    ] = "0",
    std: Annotated[
        str, typer.Option(metavar="X[,X,X]", help="Divides its input: one number, or one for each channel.")
    ] = "1",
    is_bgr: Annotated[bool, typer.Option("--bgr", help="Its channel order is BGR, as in OpenCV, and not RGB.")] = False,
    resize_mode: Annotated[
        ResizeMode, typer.Option("--fit", case_sensitive=False, help="How an image was resized to its input's shape.")
    ] = ResizeMode.STRETCH,
    size: Annotated[
        str | None, typer.Option(metavar="ROWSxCOLUMNS", help="The size that it was trained on, if it takes any size.")
    ] = None,
    mm_per_px: TrainingScale = None,
    json_path: JsonFile = None,
) -> None:
    """Make a model from an ONNX network that you trained.

    The images show how seeds appeared to the network, verify the options, and set the threshold for good_loss.
    """
    from seedline.models.io.output import check_outputs_distinct, open_binary_output, open_json_output
    from seedline.models.model_file import write_model
    from seedline.tools.lab.model_info import summarize_held_out
    from seedline.tools.output.terminal import console, show_progress_bars

    means = _parse_channel_values("--mean", mean, -math.inf)
    deviations = _parse_channel_values("--std", std, 0)
    input_size = None if size is None else parse_size_px("--size", size, 1, _MAX_INPUT_SIDE_PX)
    class_names = [name.strip() for name in classes.split(",") if name.strip()] if classes else None
    check_outputs_distinct([output_path, json_path], [network])
    require_train_extra()
    from seedline.models.training.onnx_import.importer import ImportConfig, import_network
    from seedline.models.training.onnx_import.preprocessing import InputPreprocessing

    preprocessing = InputPreprocessing(means, deviations, divisor, is_bgr, resize_mode.value)
    config = ImportConfig(class_names, input_size, preprocessing, mm_per_px)
    with (
        open_binary_output(output_path) as file,
        open_json_output(json_path) as write_json,
        show_progress_bars() as progress,
    ):
        result = import_network(network, data, config, progress)
        write_model(result.model, file)
        summaries = summarize_held_out(result.model)
        belt_accuracy = sum(summary.recall for summary in summaries.values()) / len(summaries)
        write_json(
            {
                "format": 1,
                "accuracy": {
                    "whole_photographs": result.image_accuracy,
                    "their_crops": result.crop_accuracy,
                    "belts": belt_accuracy,
                },
                "classes": {name: summary.to_json() for name, summary in summaries.items()},
            }
        )
    _print_export_summary(result, summaries, belt_accuracy)
    int8_path = output_path.with_stem(f"{output_path.stem}-int8")
    command = ["seedline", "quantize", str(output_path), *map(str, data), "--out", str(int8_path)]
    console.print(f"\nWrote {output_path}, which runs in FP32. To make it faster: {shlex.join(command)}")


def quantize_model_file(
    model: ModelFile,
    data: Annotated[
        list[Path],
        typer.Argument(metavar="DATA...", help="Real seeds. In class directories, they also give the accuracy."),
    ],
    output_path: ModelOutputFile,
    max_disagreement: Annotated[
        float | None,
        typer.Option(
            "--most-drift",
            metavar="FRACTION",
            min=0,
            max=0.5,
            help="The fraction of probability that may move between classes. Default: 0.01, and 0.04 for a dish model.",
        ),
    ] = None,
    mm_per_px: InputScale = None,
    json_path: JsonFile = None,
) -> None:
    """Make a model faster by quantizing it to INT8 and FP16.

    Nothing is written if its verdicts drift. `seedline train` has done this already.
    """
    from seedline.models.io.output import check_outputs_distinct, open_binary_output, open_json_output
    from seedline.models.model_file import CPU_GRAPH, FLOAT_GRAPH, read_model, write_model
    from seedline.tools.output.terminal import console, print_warning, show_progress_bars

    require_train_extra()
    from seedline.models.training.post_training_quantization import (
        find_rejection_reason,
        read_calibration_set,
        requantize_model,
    )

    loaded_model = read_model(model)
    check_outputs_distinct([output_path, json_path], [model])
    with open_binary_output(output_path) as file, open_json_output(json_path) as write_json:
        with show_progress_bars() as progress:
            inputs = read_calibration_set(model, loaded_model, data, mm_per_px, progress)
            if inputs.missing_classes:
                names = ", ".join(inputs.missing_classes)
                print_warning(f"The model finds no {names} in DATA, so drift in those classes cannot be measured.")
            limit = inputs.default_max_disagreement if max_disagreement is None else max_disagreement
            quantized_model, results = requantize_model(loaded_model, inputs, limit, progress)
        _print_quantization_table(results)
        console.print(
            f"Calibrated on {len(inputs.calibration_inputs):,} inputs, and checked on {len(inputs.check_inputs):,} "
            "others. Times are for one core of this CPU; `seedline bench` times a GPU."
        )
        if reason := find_rejection_reason(results, limit, len(inputs.check_inputs)):
            raise InputError(f"{model}: {reason} Nothing was written.")
        write_model(quantized_model, file)
        write_json({"format": 1, "graphs": {name: result.to_json() for name, result in results.items()}})
    times_ms = {name: result.time_per_input_ms or 0 for name, result in results.items()}
    if times_ms.get(CPU_GRAPH, math.inf) > times_ms[FLOAT_GRAPH]:
        print_warning("On this CPU it is no faster than before.")
    console.print(f"Wrote {output_path}.")


def inspect_model_file(model: ModelFile, json_path: JsonFile = None) -> None:
    """Show the contents of a model file."""
    from seedline.models.io.output import check_outputs_distinct, open_json_output
    from seedline.models.model_file import read_model
    from seedline.tools.lab.model_info import format_model_info, serialize_model_info
    from seedline.tools.output.terminal import console

    check_outputs_distinct([json_path], [model])
    loaded_model = read_model(model)
    with open_json_output(json_path) as write_json:
        write_json(serialize_model_info(loaded_model))
    console.print(format_model_info(loaded_model))


@app.command("build")
def build_engine(
    model: ModelFile,
    precision: PrecisionOption = PrecisionName.INT8,
    force: Annotated[bool, typer.Option("--force", help="Ignore the cached engine and timings.")] = False,
) -> None:
    """Build and check a model's engine now, so that the sorter need not wait for it."""
    from contextlib import closing

    from seedline.models.errors import InferenceError
    from seedline.models.model_file import read_model
    from seedline.models.runtimes.tensorrt.discovery import find_gpu
    from seedline.models.runtimes.tensorrt.runtime import MAX_LOGIT_ERROR, TensorRtRuntime
    from seedline.tools.output.terminal import build_key_value_table, console, print_warning

    loaded_model = read_model(model)
    with closing(
        TensorRtRuntime(find_gpu(), loaded_model, precision.value, print_warning, force_rebuild=force)
    ) as runtime:
        if runtime.cache_warning:
            raise InferenceError(runtime.cache_warning)
        rows = [
            ("Runtime", runtime.name),
            ("Built" if runtime.was_built else "Already built", str(runtime.cache.plan_path)),
            ("Checked", f"scores are within {runtime.logit_error:.3f} of ONNX Runtime's; {MAX_LOGIT_ERROR} is allowed"),
        ]
        console.print(build_key_value_table(rows))


def _parse_channel_values(option: str, text: str, exclusive_minimum: float) -> tuple[float, ...]:
    parts = [part for part in re.split(r"[\s,;\[\]()]+", text) if part]
    try:
        if parts and all(exclusive_minimum < float(part) < math.inf for part in parts):
            return tuple(map(float, parts))
    except ValueError:
        pass
    raise InputError(f"{option}: '{text}' is not valid. Give one number or three, such as 0.229,0.224,0.225.")


def _print_export_summary(
    result: "ImportResult", summaries: "Mapping[str, HeldOutSummary]", belt_accuracy: float
) -> None:
    from seedline.edge.reports.formatting import escape_text, format_percent
    from seedline.models.training.onnx_import.importer import SIGNIFICANT_ACCURACY_DROP
    from seedline.tools.output.terminal import build_key_value_table, build_table, console, print_warning

    rows = [
        (escape_text(name), summary.source_count, format_percent(summary.recall)) for name, summary in summaries.items()
    ]
    console.print(build_table(("Class", "Sources", "Recognised on belts"), rows))
    accuracies = {
        "On full images": result.image_accuracy,
        "On their crops": result.crop_accuracy,
        "On belts": belt_accuracy,
    }
    console.print(build_key_value_table((title, format_percent(accuracy)) for title, accuracy in accuracies.items()))
    if result.image_accuracy < _MIN_PLAUSIBLE_ACCURACY:
        print_warning("It misclassifies many images. Check --classes, --divisor, --mean, --std, --bgr and --fit.")
    elif min(accuracies.values()) < result.image_accuracy - SIGNIFICANT_ACCURACY_DROP:
        print_warning(
            "It relies on something that the sorter's crops lack, such as the background or a seed's exact outline. "
            "`seedline train` on the same images will probably sort better."
        )
    console.print("The threshold for good_loss is valid only if the network was not trained on these images.")


def _print_quantization_table(results: "Mapping[str, QuantizationResult]") -> None:
    from seedline.tools.lab.model_info import GRAPH_TITLES, format_byte_count
    from seedline.tools.output.terminal import build_table, console

    rows = [
        (
            GRAPH_TITLES[name],
            format_byte_count(result.size_bytes),
            "-" if result.time_per_input_ms is None else f"{result.time_per_input_ms:.3g}",
            # Two decimals, because these differences are often below 0.1%.
            *(
                "-" if fraction is None else f"{fraction:.2%}"
                for fraction in (result.accuracy, result.changed_fraction, result.disagreement)
            ),
            f"{len(result.float_layers)} of {result.layer_count}" if result.layer_count else "all",
        )
        for name, result in results.items()
    ]
    console.print(build_table(("Graph", "Size", "ms each", "Accuracy", "Changed", "Drift", "In float"), rows))
