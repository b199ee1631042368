"""`seedline quantize`: quantizes an existing model on real inputs, and checks the result on other inputs."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seedline.models.arrays import Array
from seedline.models.decision import compute_unknown_log_odds, compute_unknown_threshold
from seedline.models.errors import InputError
from seedline.models.evaluation.inputs import InputSource, open_input_source
from seedline.models.germination.detection import quantization as dish_quantization
from seedline.models.germination.detection.card import DishCard
from seedline.models.io.images import list_images
from seedline.models.io.listing import find_class_index
from seedline.models.model_file import CPU_GRAPH, FLOAT_GRAPH, Model, ModelCard
from seedline.models.runtimes.onnx_runtime import OnnxRuntime
from seedline.models.training.dataset import ProgressCallback
from seedline.models.training.graphs.editor import GraphEditor
from seedline.models.training.graphs.quantization import (
    MAX_DISAGREEMENT_RATE,
    DisagreementMetric,
    make_disagreement_metric,
    quantize_graph,
    run_graph,
)

_MIN_SEED_COUNT = 20
_MAX_SEED_COUNT = 2000
_MAX_INPUT_BYTES = 100 << 20  # a network with large inputs is also slow, so this bounds the time as well
_CALIBRATION_FRACTION = 0.4
_MAX_CALIBRATION_COUNT = 256
_TARGET_FRACTION = 0.7  # of the allowed disagreement, which leaves a margin for the check inputs
_TIMING_BATCH_SIZE = 32
_TIMING_REPEATS = 3


class CalibrationSet(NamedTuple):
    """The inputs and the acceptance criterion for quantizing one model."""

    calibration_inputs: Array
    check_inputs: Array
    metric: DisagreementMetric
    default_max_disagreement: float
    check_labels: Array | None = None  # -1 for a seed outside the class directories; None for a detector
    is_simulated: bool = False
    missing_classes: Sequence[str] = ()  # that the model predicts for none of the inputs


class QuantizationResult(NamedTuple):
    """The size, speed and accuracy of one graph on the check inputs."""

    size_bytes: int
    time_per_input_ms: float | None  # on one core; None for a GPU graph
    accuracy: float | None
    changed_fraction: float | None  # of the labels, compared with the float graph
    disagreement: float
    layer_count: int = 0  # of the quantizable layers
    float_layers: Sequence[str] = ()  # the names of those that stayed in float

    def to_json(self) -> dict[str, object]:
        """Return a value of `graphs` in `seedline quantize --json`."""
        return {
            "size_bytes": self.size_bytes,
            "ms_each": self.time_per_input_ms,
            "accuracy": self.accuracy,
            "changed": self.changed_fraction,
            "drift": self.disagreement,
            "layers": self.layer_count,
            "kept_in_float": self.float_layers,
        }


def read_calibration_set(
    model_path: Path,
    model: Model[ModelCard],
    data_paths: Sequence[Path],
    mm_per_px: float | None,
    progress: ProgressCallback,
) -> CalibrationSet:
    """Read inputs for `model` from `data_paths`, and divide them between calibration and checking."""
    if not GraphEditor(model.graphs[FLOAT_GRAPH]).layers:
        raise InputError(
            f"{model_path}: it has no convolution or large layer, so there is nothing to gain. Use it as it is."
        )
    float_runtime = OnnxRuntime(model.graphs[FLOAT_GRAPH], "FP32", threads=0)
    if isinstance(model.card, DishCard):
        progress("Reading seeds", 0)
        tiles = dish_quantization.collect_calibration_tiles(model.card, float_runtime, list_images(data_paths))
        return CalibrationSet(
            calibration_inputs=np.concatenate([model.samples, tiles[1::2]]),
            check_inputs=tiles[::2],
            metric=dish_quantization.compute_disagreement_rate,
            default_max_disagreement=dish_quantization.MAX_DISAGREEMENT_RATE,
        )

    classes = model.card.classes
    source = open_input_source(model_path, model.card, data_paths, mm_per_px)
    rng = np.random.default_rng(0)
    inputs, labels = _sample_inputs(model, source, rng, progress)
    if len(inputs) < _MIN_SEED_COUNT:
        raise InputError(
            f"{data_paths[0]}: {len(inputs)} seeds were found, and quantizing needs {_MIN_SEED_COUNT} or more."
        )
    order = rng.permutation(len(inputs))
    calibration, check = np.split(order, [min(round(_CALIBRATION_FRACTION * len(order)), _MAX_CALIBRATION_COUNT)])
    logits = float_runtime.compute_logits(inputs[order[:_MAX_CALIBRATION_COUNT]])
    if np.median(compute_unknown_log_odds(logits, len(classes))) > compute_unknown_threshold(
        model.held_out, len(classes)
    ):
        raise InputError(
            f"{data_paths[0]}: most of these seeds are unlike the model's training seeds, so they cannot calibrate it. "
            "Give seeds of its classes, and check --mm-per-px."
        )
    predicted_labels = logits[:, : len(classes)].argmax(axis=1)
    return CalibrationSet(
        # The model's samples cover every class, as the sorter sees it.
        calibration_inputs=np.concatenate([model.samples, inputs[calibration]]),
        check_inputs=inputs[check],
        metric=make_disagreement_metric(len(classes)),
        default_max_disagreement=MAX_DISAGREEMENT_RATE,
        check_labels=labels[check],
        is_simulated=source.simulated,
        missing_classes=[name for label, name in enumerate(classes) if label not in predicted_labels],
    )


def requantize_model(
    model: Model[ModelCard], data: CalibrationSet, max_disagreement: float, progress: ProgressCallback
) -> tuple[Model[ModelCard], dict[str, QuantizationResult]]:
    """Return `model` with newly quantized graphs, and the check result of each graph.

    A graph in which no layer could be quantized is omitted, so that the model reports that it runs in FP32.
    """
    progress("Quantizing", 0)
    target = _TARGET_FRACTION * max_disagreement
    quantized = quantize_graph(model.graphs[FLOAT_GRAPH], data.calibration_inputs, data.metric, max_disagreement=target)
    progress("Quantizing", 1)
    records = {
        name: record for name, record in quantized.metadata.items() if len(record["kept_in_float"]) < record["layers"]
    }
    graphs = {name: quantized.graphs[name] for name in (FLOAT_GRAPH, *records)}
    class_count = len(model.card.classes)
    logits: dict[str, Array] = {}
    results: dict[str, QuantizationResult] = {}
    for name, graph in graphs.items():
        progress("Checking", len(results) / len(graphs))
        logits[name] = run_graph(name, graph, data.check_inputs)
        accuracy = None
        changed_fraction = None
        if data.check_labels is not None:
            predicted = logits[name][:, :class_count].argmax(axis=1)
            is_correct = (predicted == data.check_labels)[data.check_labels >= 0]
            accuracy = float(is_correct.mean()) if len(is_correct) else None
            changed_fraction = float(np.mean(predicted != logits[FLOAT_GRAPH][:, :class_count].argmax(axis=1)))
        time_ms = _measure_time_per_input_ms(graph, data.check_inputs) if name in (FLOAT_GRAPH, CPU_GRAPH) else None
        disagreement = data.metric(logits[FLOAT_GRAPH], logits[name])
        result = QuantizationResult(len(graph), time_ms, accuracy, changed_fraction, disagreement)
        if record := records.get(name):
            record["drift"] = disagreement  # the model stores the value from the independent check
            result = result._replace(layer_count=record["layers"], float_layers=record["kept_in_float"])
        results[name] = result
    progress("Checking", 1)
    card = model.card.model_copy(
        update={
            "provenance": model.card.provenance | {"quantization": records},
            "simulated": model.card.simulated or data.is_simulated,
        }
    )
    return replace(model, card=card, graphs=graphs), results


def find_rejection_reason(
    results: Mapping[str, QuantizationResult], max_disagreement: float, check_count: int
) -> str | None:
    """Return why the quantized model must not be used, or None if its `results` on `check_count` inputs pass."""
    if list(results) == [FLOAT_GRAPH]:
        return (
            f"no layer can be quantized within a drift of {max_disagreement:.2%}. "
            "Use it as it is, or increase --most-drift."
        )
    sampling_margin = 2 * math.sqrt(max_disagreement / check_count)  # two standard errors of `changed_fraction`
    for name, result in results.items():
        changed_fraction = result.changed_fraction or 0
        # The negated comparison also rejects NaN.
        if not result.disagreement <= max_disagreement or changed_fraction > max_disagreement + sampling_margin:
            return (
                f"the verdicts of the {name} graph drift by {max(result.disagreement, changed_fraction):.2%}, and "
                f"{max_disagreement:.2%} is allowed. Calibrate on more seeds, of every class, or increase --most-drift."
            )
    return None


def _sample_inputs(
    model: Model[ModelCard], source: InputSource, rng: np.random.Generator, progress: ProgressCallback
) -> tuple[Array, Array]:
    """Return a bounded random sample of the inputs of `source`, and their labels."""
    max_count = max(min(_MAX_SEED_COUNT, _MAX_INPUT_BYTES // model.samples[0].nbytes), _MIN_SEED_COUNT)
    files = [
        (path, find_class_index(name, model.card.classes)) for name, paths in source.files.items() for path in paths
    ]
    files = [files[index] for index in rng.permutation(len(files))[:max_count]]
    inputs: list[Array] = []
    labels: list[int] = []
    for index, file_inputs in enumerate(source.read_inputs([path for path, _ in files])):
        progress("Reading seeds", (index + 1) / len(files))
        label = files[index][1]
        selected = rng.permutation(file_inputs.crops)[: max_count // len(files)]
        inputs += list(selected)
        labels += [-1 if label is None else label] * len(selected)
    return np.array(inputs), np.array(labels)


def _measure_time_per_input_ms(graph: bytes, inputs: Array) -> float:
    runtime = OnnxRuntime(graph, "timed")
    batch = inputs[:_TIMING_BATCH_SIZE]
    durations_s = []
    for _ in range(_TIMING_REPEATS):
        start_s = time.thread_time()
        runtime.compute_logits(batch)
        durations_s.append(time.thread_time() - start_s)
    return 1e3 * min(durations_s) / len(batch)
