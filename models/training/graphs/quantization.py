"""Mixed-precision quantization: builds a model's graphs, keeping in float the layers that verdicts are sensitive to."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple, TypedDict

import numpy as np
from onnx import NodeProto

from seedline.models.arrays import Array
from seedline.models.decision import compute_unknown_log_odds
from seedline.models.model_file import CPU_GRAPH, FLOAT_GRAPH, GPU_GRAPHS
from seedline.models.runtimes.base import compute_softmax
from seedline.models.runtimes.onnx_runtime import OnnxRuntime, open_session
from seedline.models.training.graphs.editor import (
    CLASS_SCORES,
    EMBEDDING,
    LOGITS,
    SQUARED_DISTANCES,
    GraphEditor,
    TensorRanges,
    add_offsets,
    replace_outputs,
    split_small_batches,
)
from seedline.models.training.graphs.fp16 import convert_to_fp16
from seedline.models.training.graphs.int8 import quantize_for_cpu, quantize_for_tensorrt
from seedline.models.training.graphs.ood_detection import add_embedding_output

MAX_DISAGREEMENT_RATE = 0.01
_CONVERTERS: dict[str, Callable[[GraphEditor, TensorRanges, Sequence[NodeProto]], bytes]] = {
    CPU_GRAPH: quantize_for_cpu,
    GPU_GRAPHS["int8"]: quantize_for_tensorrt,
    GPU_GRAPHS["fp16"]: convert_to_fp16,
}
_MAX_CHECK_INPUTS = 256
_MAX_SENSITIVITY_INPUTS = 16
_MIN_INPUTS_FOR_BIAS_CORRECTION = 16
_MAX_LAYER_GROUPS = 12  # a group of consecutive layers is quantized, or kept in float, together
_DENSITY_AT_THRESHOLD = 0.05  # the assumed fraction of good seed within one unit of log odds of the threshold
_MAX_TYPICAL_MARGIN = 6.0  # in log odds, between the two highest logits
_EXTRACTOR_BATCH_SIZE = 4  # a larger batch would exceed the CPU cache, and the runtime would retain its memory
_MAX_RELATIVE_FEATURE_ERROR = 0.2  # quantization noise, relative to the outputs' variation between seeds

DisagreementMetric = Callable[[Array, Array], float]
"""Estimates the fraction of verdicts that change, from the outputs of the float graph and of a quantized graph."""


class QuantizationRecord(TypedDict):
    """One graph's entry under `quantization` in a model's provenance. The keys are stored, and must not change."""

    drift: float  # the disagreement rate
    layers: int  # how many could be quantized
    kept_in_float: list[str]  # layer names


class QuantizedGraphs(NamedTuple):
    """The result of `quantize_graph`."""

    graphs: dict[str, bytes]  # by graph name, including FLOAT_GRAPH
    metadata: dict[str, QuantizationRecord]  # for each of the other graphs


def make_disagreement_metric(class_count: int | None = None) -> DisagreementMetric:
    """Return a classifier's metric: the mean probability mass that moves between classes.

    A logit after the first `class_count` is the unknown score, and a shift in it also counts.
    """

    def compute_disagreement(expected: Array, actual: Array) -> float:
        # A network is more confident on training seeds than on new ones. That would hide errors, so it is softened.
        margin = np.median(np.ptp(np.sort(expected[:, :class_count], axis=1)[:, -2:], axis=1))
        temperature = max(float(margin) / _MAX_TYPICAL_MARGIN, 1.0)
        before = compute_softmax(expected[:, :class_count] / temperature)
        after = compute_softmax(actual[:, :class_count] / temperature)
        disagreement = float(np.abs(before - after).sum(axis=1).mean() / 2)
        known_count = before.shape[1]
        if expected.shape[1] == known_count:
            return disagreement
        # Few seeds are near even odds of being unknown, but good_loss can put the threshold anywhere.
        shift = np.mean(compute_unknown_log_odds(expected, known_count) - compute_unknown_log_odds(actual, known_count))
        return max(disagreement, float(_DENSITY_AT_THRESHOLD * abs(shift)))

    return compute_disagreement


def quantize_graph(
    graph: bytes,
    inputs: Array,
    metric: DisagreementMetric | None = None,
    *,
    max_disagreement: float = MAX_DISAGREEMENT_RATE,
    corrected_tensors: Sequence[str] | None = None,
    graph_names: Iterable[str] = tuple(_CONVERTERS),
) -> QuantizedGraphs:
    """Build each of `graph_names` from the float `graph`, calibrated on the representative `inputs`.

    Layers stay in float as needed to keep `metric` within `max_disagreement`. A uniform background has the same
    rounding error everywhere, which biases the outputs equally for every seed. That bias is subtracted from
    `corrected_tensors`: by default the logits or, if there is an unknown score, the tensors that it is computed from.
    """
    editor = GraphEditor(graph)
    if corrected_tensors is None:
        corrected_tensors = (CLASS_SCORES, EMBEDDING) if EMBEDDING in editor.producers else (LOGITS,)
    metric = metric or make_disagreement_metric()
    search = _PrecisionSearch(graph, editor, inputs, metric, max_disagreement, corrected_tensors)
    graphs = {FLOAT_GRAPH: graph}
    metadata = {}
    for name in graph_names:
        candidate = search.find_best_candidate(name)
        graphs[name] = candidate.graph
        metadata[name] = QuantizationRecord(
            drift=candidate.disagreement,
            layers=len(editor.layers),
            kept_in_float=[layer.name or layer.output[0] for layer in candidate.float_layers],
        )
    return QuantizedGraphs(graphs, metadata)


def run_graph(graph_name: str, graph: bytes, inputs: Array) -> Array:
    """Run any of a model's graphs on the CPU, and return its logits."""
    return OnnxRuntime(graph, graph_name, disable_optimizations=graph_name in GPU_GRAPHS.values()).compute_logits(
        inputs
    )


def compute_tensors(tensors: Sequence[str], graph_name: str, graph: bytes, inputs: Array) -> dict[str, Array]:
    """Run a graph like `run_graph`, and return the values of its internal `tensors`."""
    session = open_session(replace_outputs(graph, tensors), disable_optimizations=graph_name in GPU_GRAPHS.values())
    batches = [session.run(tensors, {"crops": batch}) for batch in split_small_batches(inputs)]
    return dict(zip(tensors, map(np.concatenate, zip(*batches, strict=True)), strict=True))


class Int8Extractor:
    """Runs a large float graph quickly, in INT8 as the sorter does. It is thread-safe.

    Quantization biases each output equally for every seed. A model's graphs are all corrected to match the float graph,
    so anything that is fitted on these outputs must account for `output_offsets`.
    """

    def __init__(self, graph: bytes, calibration_inputs: Array) -> None:
        float_graph = add_embedding_output(graph)
        int8_graph = quantize_graph(
            float_graph,
            calibration_inputs,
            _compute_excess_error,
            max_disagreement=0,
            corrected_tensors=(),
            graph_names=[CPU_GRAPH],
        ).graphs[CPU_GRAPH]
        self._runtime = OnnxRuntime(int8_graph, "INT8")
        expected = compute_tensors((EMBEDDING, CLASS_SCORES), FLOAT_GRAPH, float_graph, calibration_inputs)
        actual = compute_tensors((EMBEDDING, CLASS_SCORES), CPU_GRAPH, int8_graph, calibration_inputs)
        self._embedding_offsets = (expected[EMBEDDING] - actual[EMBEDDING]).mean(axis=0)
        self.output_offsets = (expected[CLASS_SCORES] - actual[CLASS_SCORES]).mean(axis=0)

    def __call__(self, crops: Array) -> tuple[Array, Array]:
        """Return the bias-corrected embeddings of `crops`, and the graph's outputs without `output_offsets`."""
        batches = (
            crops[start : start + _EXTRACTOR_BATCH_SIZE] for start in range(0, len(crops), _EXTRACTOR_BATCH_SIZE)
        )
        rows = np.concatenate([self._runtime.compute_logits(batch) for batch in batches])
        embeddings, outputs = np.split(rows, [len(self._embedding_offsets)], axis=1)
        return embeddings + self._embedding_offsets, outputs


class _QuantizationCandidate(NamedTuple):
    graph: bytes
    disagreement: float
    float_layers: Sequence[NodeProto]


class _PrecisionSearch:
    """A binary search for the fewest layers that must stay in float."""

    def __init__(
        self,
        graph: bytes,
        editor: GraphEditor,
        inputs: Array,
        metric: DisagreementMetric,
        max_disagreement: float,
        corrected_tensors: Sequence[str],
    ) -> None:
        self._graph = graph
        self._editor = editor
        self._metric = metric
        self._max_disagreement = max_disagreement
        self._ranges = editor.measure_ranges(inputs)
        self._check_inputs = _subsample_rows(inputs, _MAX_CHECK_INPUTS)
        self._corrected_tensors = (
            corrected_tensors if len(self._check_inputs) >= _MIN_INPUTS_FOR_BIAS_CORRECTION else ()
        )
        distance_tensors = {SQUARED_DISTANCES} & editor.producers.keys()
        self._observed_tensors = list(dict.fromkeys([LOGITS, *self._corrected_tensors, *distance_tensors]))
        self._expected = compute_tensors(self._observed_tensors, FLOAT_GRAPH, graph, self._check_inputs)

    def find_best_candidate(self, graph_name: str) -> _QuantizationCandidate:
        """Return the graph with the fewest float layers that meets the limit. At worst, that is the float graph."""
        fully_quantized = self._build_candidate(graph_name, [])
        if fully_quantized.disagreement <= self._max_disagreement:
            return fully_quantized
        groups = self._groups_by_sensitivity
        best = _QuantizationCandidate(self._graph, 0.0, list(chain(*groups)))
        failing_count = 0
        passing_count = len(groups)
        while passing_count - failing_count > 1:
            count = (failing_count + passing_count) // 2
            candidate = self._build_candidate(graph_name, list(chain(*groups[:count])))
            if candidate.disagreement <= self._max_disagreement:
                best = candidate
                passing_count = count
            else:
                failing_count = count
        return best

    @cached_property
    def _groups_by_sensitivity(self) -> list[list[NodeProto]]:
        """Groups of consecutive layers, in descending order of the error that quantizing each alone causes."""
        layers = self._editor.layers
        index_groups = np.array_split(np.arange(len(layers)), min(len(layers), _MAX_LAYER_GROUPS))
        groups = [[layers[index] for index in indices] for indices in index_groups]
        inputs = _subsample_rows(self._check_inputs, _MAX_SENSITIVITY_INPUTS)
        expected = _subsample_rows(self._expected[LOGITS], _MAX_SENSITIVITY_INPUTS)
        outputs = (
            run_graph(CPU_GRAPH, quantize_for_cpu(self._editor, self._ranges, group), inputs) for group in groups
        )
        errors = [np.var(logits - expected, axis=0).mean() for logits in outputs]  # a constant bias is correctable
        return [groups[index] for index in np.argsort(errors)[::-1]]

    def _build_candidate(self, graph_name: str, float_layers: Sequence[NodeProto]) -> _QuantizationCandidate:
        """Quantize all but `float_layers`. Bias correction is added only if it clearly reduces the disagreement."""
        layers = [layer for layer in self._editor.layers if layer not in float_layers]
        if not layers:
            return _QuantizationCandidate(self._graph, 0.0, float_layers)
        graph = _CONVERTERS[graph_name](self._editor, self._ranges, layers)
        expected = self._expected
        actual = compute_tensors(self._observed_tensors, graph_name, graph, self._check_inputs)
        uncorrected = _QuantizationCandidate(graph, self._metric(expected[LOGITS], actual[LOGITS]), float_layers)
        if not self._corrected_tensors or uncorrected.disagreement <= self._max_disagreement / 4:
            return uncorrected
        offsets = {tensor: (expected[tensor] - actual[tensor]).mean(axis=0) for tensor in self._corrected_tensors}
        if EMBEDDING in offsets and SQUARED_DISTANCES in expected:
            # Quantization noise adds its variance to every squared distance, whether small or large.
            tensors = compute_tensors([SQUARED_DISTANCES], graph_name, add_offsets(graph, offsets), self._check_inputs)
            errors = expected[SQUARED_DISTANCES] - tensors[SQUARED_DISTANCES]
            nearest = expected[SQUARED_DISTANCES].argmin(axis=1, keepdims=True)
            offsets[SQUARED_DISTANCES] = np.take_along_axis(errors, nearest, axis=1).mean(axis=0)
        graph = add_offsets(graph, offsets)
        logits = (
            actual[LOGITS] + offsets[LOGITS] if LOGITS in offsets else run_graph(graph_name, graph, self._check_inputs)
        )
        corrected = _QuantizationCandidate(graph, self._metric(expected[LOGITS], logits), float_layers)
        return corrected if corrected.disagreement < 0.8 * uncorrected.disagreement else uncorrected


def _subsample_rows(rows: Array, max_count: int) -> Array:
    return rows.take(np.linspace(0, len(rows) - 1, min(max_count, len(rows))).astype(int), axis=0)


def _compute_excess_error(expected: Array, actual: Array) -> float:
    """Return how far the relative noise exceeds `_MAX_RELATIVE_FEATURE_ERROR`. A constant bias does not count."""
    error = np.sqrt((actual - expected).var(axis=0).mean() / max(expected.var(axis=0).mean(), 1e-12))
    return max(float(error) - _MAX_RELATIVE_FEATURE_ERROR, 0.0)
