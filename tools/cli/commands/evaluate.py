"""`seedline evaluate`."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from seedline.tools.cli.options import (
    DataDirectories,
    InputScale,
    JsonFile,
    ModelFile,
    PrecisionName,
    PrecisionOption,
    RuntimeName,
    RuntimeOption,
)

if TYPE_CHECKING:
    from seedline.tools.lab.evaluation_report import ActivationMapFunction


def evaluate_model_file(
    model: ModelFile,
    data: DataDirectories,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the full evaluation as HTML.")] = None,
    json: JsonFile = None,
    mm_per_px: InputScale = None,
    runtime: RuntimeOption = RuntimeName.AUTO,
    precision: PrecisionOption = PrecisionName.INT8,
) -> None:
    """Test a model on labelled seeds that it was not trained on."""
    from contextlib import closing
    from functools import partial

    from seedline.models.evaluation.inputs import open_input_source
    from seedline.models.evaluation.metrics import compute_metrics
    from seedline.models.evaluation.predictions import predict_labelled_inputs
    from seedline.models.io.output import check_outputs_distinct, open_binary_output, open_json_output
    from seedline.models.model_file import read_model
    from seedline.models.runtimes.factory import open_runtime
    from seedline.tools.lab import evaluation_report
    from seedline.tools.output.terminal import console, print_warning, show_progress_bars

    loaded_model = read_model(model)
    source = open_input_source(model, loaded_model.card, data, mm_per_px)
    check_outputs_distinct([html, json], [model, *(path for paths in source.files.values() for path in paths)])
    with (
        open_binary_output(html) as html_file,
        open_json_output(json) as write_json,
        closing(open_runtime(loaded_model, runtime.value, precision.value, print_warning, threads=0)) as inference,
        show_progress_bars() as progress,
    ):
        predictions = predict_labelled_inputs(loaded_model, source, inference, partial(progress, "Scoring seeds"))
        result = compute_metrics(loaded_model, predictions)
        write_json(result.to_json())
        if html:
            examples = evaluation_report.collect_examples(loaded_model, source, predictions, _load_map_function())
            html_file.write(evaluation_report.render_evaluation_report(model.name, result, examples))
    console.print(evaluation_report.build_terminal_summary(result))
    for warning in evaluation_report.list_warnings(result):
        print_warning(warning)
    console.print(f"Wrote {html}." if html else "For curves, errors and activation maps, add --html FILE.")


def _load_map_function() -> "ActivationMapFunction | None":
    """Return the function that computes activation maps, or None if the train extra is not installed."""
    if not find_spec("onnx"):
        return None
    from seedline.models.training.graphs.activation_maps import compute_activation_maps

    return compute_activation_maps
