"""The output of `seedline evaluate`: the terminal summary, and a self-contained HTML report."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from rich.console import Group

from seedline.edge.reports.formatting import escape_text, format_count, format_percent
from seedline.models.adaptation.correction import NO_CORRECTION
from seedline.models.arrays import Array
from seedline.models.evaluation.inputs import FusionInputSource, InputSource
from seedline.models.evaluation.metrics import select_typical_seeds, select_worst_errors
from seedline.models.evaluation.predictions import DatasetPredictions
from seedline.models.evaluation.results import EvaluationResult, OperatingPoint
from seedline.models.model_file import FLOAT_GRAPH, Model, ModelCard
from seedline.models.statistics import Proportion
from seedline.tools.lab.sample_composition import MOSTLY_UNKNOWN_WARNING
from seedline.tools.output.charts import Chart, ChartLine, ChartPoint, build_even_ticks
from seedline.tools.output.html import encode_data_url, load_template
from seedline.tools.output.terminal import build_key_value_table, build_table

_THUMBNAIL_PX = 200
_THUMBNAIL_BACKGROUND_BGR = np.array([232, 225, 217])
_AXIS_LIMITS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
_ROC_DECADES = 3  # of false positive rate

ActivationMapFunction = Callable[[bytes, Array, Sequence[int], int], list[Array] | None]
"""Takes a float graph, crops, their labels and the class count. It is passed in, because it needs the train extra."""


class ExampleCrop(NamedTuple):
    """A seed that the report shows."""

    crop: Array
    activation_map: Array | None
    true_class: str
    predicted_class: str
    path: Path


class ReportExamples(NamedTuple):
    """The seeds that the report shows."""

    errors: list[ExampleCrop]  # in the order of `EvaluationResult.worst_errors`
    typical: list[ExampleCrop]


def collect_examples(
    model: Model[ModelCard],
    source: InputSource,
    predictions: DatasetPredictions,
    compute_maps: ActivationMapFunction | None,
) -> ReportExamples:
    """Read the crops of the worst errors and of typical seeds again, with their activation maps if possible."""
    class_count = len(model.card.classes)
    error_indices = select_worst_errors(predictions, class_count)
    indices = error_indices + select_typical_seeds(predictions, class_count)
    rows = predictions.rows[indices]
    paths = [predictions.paths[file_index] for file_index in rows["source"]]
    predicted_labels = rows["logits"][:, :class_count].argmax(axis=1).tolist()
    maps = None
    if isinstance(source, FusionInputSource):  # its inputs are feature rows, not images
        crops = np.array([source.render_thumbnail(path) for path in paths])
    else:
        unique_paths = list(set(paths))
        inputs = dict(zip(unique_paths, source.read_inputs(unique_paths), strict=True))
        crops = np.array(
            [
                inputs[path].crops[predictions.get_index_in_file(index)]
                for path, index in zip(paths, indices, strict=True)
            ]
        )
        if compute_maps and class_count > 1:
            maps = compute_maps(model.graphs[FLOAT_GRAPH], crops, predicted_labels, class_count)
    examples = [
        ExampleCrop(
            crop=crops[index],
            activation_map=maps[index] if maps else None,
            true_class=predictions.label_names[rows["label"][index]],
            predicted_class=predictions.label_names[predicted_labels[index]],
            path=path,
        )
        for index, path in enumerate(paths)
    ]
    return ReportExamples(examples[: len(error_indices)], examples[len(error_indices) :])


def list_warnings(result: EvaluationResult) -> list[str]:
    """Return the caveats that apply to `result`."""
    warnings = []
    overlap = result.training_overlap
    if result.is_simulated:
        warnings.append("The model or the seeds are simulated, so these results say nothing about real seeds.")
    if overlap.seed_count:
        effect = (
            "They are left out" if overlap.is_excluded else "That is nearly all, so these results are too optimistic"
        )
        warnings.append(
            f"Duplicates: the model was trained on {overlap.seed_count:,} of these seeds, such as in "
            f"{overlap.paths[0]}. {effect}."
        )
    elif not overlap.is_checked:
        warnings.append("The model has no fingerprints, so seeds that it was trained on cannot be detected.")
    if all(metrics.unknown_rate.fraction > 0.5 for metrics in result.classes.values() if metrics.unknown_rate):
        warnings.append(MOSTLY_UNKNOWN_WARNING)
    if len(result.classes) == 1:
        warnings.append("With one class, every label is correct. Use the AUC and purity against loss instead.")
    if result.unknown_classes:
        names = ", ".join(result.unknown_classes)
        warnings.append(f"The model has no class for {names}. These count as objects to be rejected.")
    if untested := [name for name, metrics in result.classes.items() if not metrics.seed_count]:
        warnings.append(f"There are no test seeds of {', '.join(untested)}.")
    if empty := result.empty_files:
        warnings.append(f"No seed was found in {format_count(len(empty), 'image')}, such as {empty[0]}.")
    return list(map(escape_text, warnings))


def build_terminal_summary(result: EvaluationResult) -> Group:
    """Return a table with a row per class, followed by the overall accuracy."""
    rows = [
        (
            escape_text(name),
            f"{metrics.seed_count:,}",
            _format_estimate(metrics.precision),
            _format_estimate(metrics.recall),
            "-" if metrics.auc is None else f"{metrics.auc:.4f}",
            _format_estimate(metrics.unknown_rate),
        )
        for name, metrics in result.classes.items()
    ]
    rows += [
        (escape_text(name), f"{metrics.seed_count:,}", "-", "-", "-", _format_estimate(metrics.unknown_rate))
        for name, metrics in result.unknown_classes.items()
    ]
    header = ["Class", "Seeds", "Precision", "Recall", "AUC"]
    if result.has_unknown_score:
        header.append("Unknown")
    accuracy = f"{_format_estimate(result.accuracy)} (95% interval: {_format_interval(result.accuracy)})"
    summary = [("Accuracy", accuracy), ("Runtime", result.runtime_name)]
    if result.correction != NO_CORRECTION:
        summary.append(("Color correction", result.correction.format_summary()))
    return Group(build_table(header, [row[: len(header)] for row in rows]), build_key_value_table(summary))


def render_evaluation_report(title: str, result: EvaluationResult, examples: ReportExamples) -> bytes:
    """Return the HTML report, encoded as UTF-8."""
    filters: dict[str, Callable[..., object]] = {
        "estimate": _format_estimate,
        "interval": _format_interval,
        "thumbnail": _encode_thumbnail,
        "roc_chart": _build_roc_chart,
        "purity_chart": _build_purity_chart,
    }
    template = load_template("evaluation.html", filters)
    html = template.render(title=title, result=result, warnings=list_warnings(result), examples=examples)
    return html.encode(errors="replace")


def _format_estimate(proportion: Proportion | None) -> str:
    return format_percent(proportion.fraction if proportion else None)


def _format_interval(proportion: Proportion | None) -> str:
    return f"{format_percent(proportion.low)} to {format_percent(proportion.high)}" if proportion else ""


def _encode_thumbnail(crop: Array, activation_map: Array | None = None) -> str:
    """Return a JPEG data URL of `crop`, overlaid with `activation_map` if it is given."""
    zoom = _THUMBNAIL_PX / max(crop.shape[:2])
    pixels = cv2.resize(crop, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_LINEAR).astype(np.float32)
    image = pixels[..., :3] + (1 - pixels[..., 3:] / 255) * _THUMBNAIL_BACKGROUND_BGR
    if activation_map is not None:
        levels = cv2.resize(activation_map.astype(np.float32), image.shape[1::-1], interpolation=cv2.INTER_CUBIC).clip(
            0
        )
        heat_map = cv2.applyColorMap((255 * levels / max(levels.max(), 1e-6)).astype(np.uint8), cv2.COLORMAP_INFERNO)
        image = 0.4 * image.mean(axis=2, keepdims=True) + 0.6 * heat_map
    return encode_data_url(cv2.imencode(".jpg", image.clip(0, 255).astype(np.uint8))[1].tobytes(), "image/jpeg")


def _build_roc_chart(roc_points: Sequence[Sequence[float]]) -> Chart:
    """Lay out a ROC curve with a logarithmic x axis."""
    points = [
        ChartPoint(100 + 100 * math.log10(max(false_rate, 10**-_ROC_DECADES)) / _ROC_DECADES, 100 * true_rate)
        for false_rate, true_rate in roc_points
    ]
    return Chart(
        x_ticks=build_even_ticks(["0.1%", "1%", "10%", "100%"]),
        y_ticks=build_even_ticks(["0%", "25%", "50%", "75%", "100%"]),
        lines=[ChartLine(points)],
    )


def _build_purity_chart(operating_points: Sequence[OperatingPoint]) -> Chart:
    """Lay out purity against loss, on the smallest axes of `_AXIS_LIMITS` that contain the points."""
    values = [
        (point.loss.fraction, 1 - point.purity.fraction) for point in operating_points if point.loss and point.purity
    ]
    max_loss = next(limit for limit in _AXIS_LIMITS if all(loss <= limit for loss, _ in values))
    max_impurity = next(limit for limit in _AXIS_LIMITS if all(impurity <= limit for _, impurity in values))
    points = [ChartPoint(100 * loss / max_loss, 100 - 100 * impurity / max_impurity) for loss, impurity in values]
    return Chart(
        x_ticks=build_even_ticks([f"{100 * max_loss * step:g}%" for step in (0, 0.5, 1)]),
        y_ticks=build_even_ticks([f"{100 - 100 * max_impurity * step:g}%" for step in (1, 0.5, 0)]),
        lines=[ChartLine(points, has_markers=True)],
    )
