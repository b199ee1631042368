"""Out-of-distribution (OOD) detection: the score for an object that belongs to no trained class.

A softmax only ranks the classes, and confidently assigns a stone to one of them. The network's intermediate layers
still show that the object is unusual. Their mean activations, the embedding, are therefore modelled as one Gaussian per
class. An object's OOD score is its log Mahalanobis distance from the class that it is assigned to.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper
from scipy.special import logsumexp

from seedline.models.arrays import Array
from seedline.models.runtimes.onnx_runtime import OnnxRuntime
from seedline.models.training.graphs.editor import (
    CLASS_SCORES,
    EMBEDDING,
    FLOAT32_PREFIX,
    LOGITS,
    SQUARED_DISTANCES,
    NodeBuilder,
)

_EMBEDDING_LAYER_COUNT = 4
_FEATURE_MAP_CONSUMERS = frozenset({"Conv", "MaxPool", "AveragePool", "GlobalAveragePool"})  # take channels-first maps
_SQRT_EPSILON = 1e-3
_MAX_DIMENSIONS = 384
_VARIANCE_FLOOR = 0.02  # added in every direction, relative to a feature's variance; it exceeds the INT8 noise
# With fewer seeds than this, the views show how belts vary but not how seeds vary, so the floor rises to the maximum.
_SMALL_DATASET_SEEDS = 280
_MAX_VARIANCE_FLOOR = 1.0
_LOGIT_GAP_PENALTY = 0.5  # in log distance, per unit by which a class's logit is below the highest
_CAMERA_MISMATCH_PENALTY = 1e3  # in log odds

# The OOD score is mapped linearly to the log odds of being unknown. These fix the map, for held-out known seeds.
_MEDIAN_LOG_ODDS = -6.0  # a higher value would use up the good_loss budget that known off-types need
_SMALL_DATASET_MEDIAN_LOG_ODDS = -4.0  # the threshold of such a model is at even odds
_LOG_ODDS_PER_STD = 1.2
_MIN_SCORE_STD = 0.05
_SMALL_DATASET_MAX_SCORE_STD = 0.25  # the scores of few seeds scatter so widely that nothing would be unknown


@dataclass(frozen=True, slots=True)
class MahalanobisModel:
    """Class-conditional Gaussians with a shared covariance, and separate centres for colour and mono cameras.

    A colour crop is compared only with the colour centres. Otherwise a seed that has faded to grey would pass.
    """

    whitening: Array  # (features, dimensions)
    origin: Array  # (dimensions,)
    centres: Array  # (cameras, classes, dimensions)
    offsets: Array  # (cameras, classes); they make the median score of each group 0
    is_small_dataset: bool

    def compute_ood_scores(self, embeddings: Array, logits: Array, is_grey: Array) -> Array:
        """Return each view's smallest log distance to a centre, with a penalty for classes that have a lower logit."""
        logit_gaps = logits.max(axis=1, keepdims=True) - logits
        scores = self.compute_log_distances(embeddings) + _LOGIT_GAP_PENALTY * logit_gaps[:, None] + self.offsets
        scores[~is_grey, 1:] += _CAMERA_MISMATCH_PENALTY
        return np.asarray(scores.min(axis=(1, 2)))

    def compute_log_distances(self, embeddings: Array) -> Array:
        """Return log(1 + squared Mahalanobis distance), with the shape (views, cameras, classes)."""
        points = embeddings @ self.whitening - self.origin
        partial_squares = np.square(points).sum(axis=1)[:, None, None] - 2 * np.tensordot(points, self.centres, (1, 2))
        return np.asarray(np.log(partial_squares + np.square(self.centres).sum(axis=2) + 1))


def add_embedding_output(graph: bytes) -> bytes:
    """Return `graph` with the embedding placed before the logits in each output row."""
    head = _HeadBuilder(graph)
    return head.serialize_graph(head.add_embedding(), CLASS_SCORES)


def compute_embeddings(graph: bytes, crops: Array) -> tuple[Array, Array]:
    """Run the float `graph` on `crops`, and return their embeddings and logits."""
    class_count = OnnxRuntime(graph, "float").compute_logits(crops[:1]).shape[1]
    rows = OnnxRuntime(add_embedding_output(graph), "float", threads=0).compute_logits(crops)
    return rows[:, :-class_count], rows[:, -class_count:]


def fit_mahalanobis_model(embeddings: Array, labels: Array, is_grey: Array, seed_count: int) -> MahalanobisModel:
    """Fit the Gaussians on views of every class. `seed_count` is the number of distinct seeds in the data set."""
    class_count = labels.max() + 1
    feature_std = embeddings.std(axis=0)
    feature_std += 0.1 * feature_std.mean() + 1e-9  # otherwise a rarely active channel would dominate the distance
    standardized = (embeddings - embeddings.mean(axis=0)) / feature_std
    group_masks = [
        mask if (mask := (labels == label) & (is_grey == camera)).any() else labels == label
        for camera in np.unique(is_grey)
        for label in range(class_count)
    ]
    means = np.array([standardized[mask].mean(axis=0) for mask in group_masks])
    residuals = np.concatenate([standardized[mask] - mean for mask, mean in zip(group_masks, means, strict=True)])
    variances, eigenvectors = np.linalg.eigh((residuals.T @ residuals).astype(float) / len(residuals))
    floor = np.clip(_VARIANCE_FLOOR * (_SMALL_DATASET_SEEDS / seed_count) ** 2, _VARIANCE_FLOOR, _MAX_VARIANCE_FLOOR)
    projection = (eigenvectors / np.sqrt(variances + floor))[:, -_MAX_DIMENSIONS:]
    whitening = projection / feature_std[:, None]
    centres = (means @ projection).reshape(-1, class_count, projection.shape[1])
    origin = embeddings.mean(axis=0) @ whitening
    model = MahalanobisModel(whitening, origin, centres, np.zeros(centres.shape[:2]), seed_count < _SMALL_DATASET_SEEDS)
    distances = model.compute_log_distances(embeddings).reshape(len(embeddings), -1)
    medians = [np.median(distances[mask, index]) for index, mask in enumerate(group_masks)]
    return replace(model, offsets=-np.reshape(medians, centres.shape[:2]))


def compute_ood_scores_by_fold(
    embeddings: Array, logits: Array, labels: Array, is_grey: Array, folds: Array, seed_count: int
) -> Array:
    """Score each fold with Gaussians fitted on the other folds. The network must not be trained on any of the views."""
    scores = np.empty(len(labels))
    for fold in np.unique(folds):
        in_fold = folds == fold
        is_reference = ~in_fold | ~np.isin(labels, labels[~in_fold])  # a class only in this fold is its own reference
        model = fit_mahalanobis_model(embeddings[is_reference], labels[is_reference], is_grey[is_reference], seed_count)
        scores[in_fold] = model.compute_ood_scores(embeddings[in_fold], logits[in_fold], is_grey[in_fold])
    return scores


def add_unknown_score(graph: bytes, model: MahalanobisModel, held_out: Array) -> tuple[bytes, Array]:
    """Return `graph` and `held_out`, each with a last logit for an unknown object.

    The last logit of `held_out` must be the raw OOD score. Those scores calibrate the new logit, because unseen seeds
    are farther from the centres than the seeds that `model` was fitted on, and much farther if those were few.
    """
    singles = held_out[~held_out["clump"]]
    median, upper = np.percentile(singles["logits"][singles["grey"] == singles["grey"].min(), -1], (50, 84))
    max_std = _SMALL_DATASET_MAX_SCORE_STD if model.is_small_dataset else None
    slope = _LOG_ODDS_PER_STD / np.clip(upper - median, _MIN_SCORE_STD, max_std)
    intercept = (_SMALL_DATASET_MEDIAN_LOG_ODDS if model.is_small_dataset else _MEDIAN_LOG_ODDS) - slope * median
    rows = held_out.copy()
    rows["logits"][:, -1] = logsumexp(rows["logits"][:, :-1], axis=1) + slope * rows["logits"][:, -1] + intercept
    return _append_unknown_head(graph, model, slope, intercept), rows


def _append_unknown_head(graph: bytes, model: MahalanobisModel, slope: float, intercept: float) -> bytes:
    """Append `MahalanobisModel.compute_ood_scores` as nodes. `slope` and `intercept` convert it to log odds."""
    head = _HeadBuilder(graph)
    centres = model.centres.reshape(-1, model.centres.shape[2])
    points = head("Gemm", head.add_embedding(), model.whitening, -model.origin)
    cross_terms = head("Gemm", points, -2 * centres.T, np.square(centres).sum(axis=1))
    squares = head("Add", cross_terms, head.reduce_rows("SumSquare", points), result=SQUARED_DISTANCES)
    distances = head("Log", head("Add", head("Relu", squares), 1.0))  # bias correction can make a square negative
    penalties = head("Mul", head("Sub", head.reduce_rows("Max", CLASS_SCORES), CLASS_SCORES), _LOGIT_GAP_PENALTY)
    distances = head("Add", distances, head("Concat", *[penalties] * len(model.centres), axis=1))
    log_odds = head("Add", head("Mul", distances, slope), slope * model.offsets.ravel() + intercept)
    if len(model.centres) > 1:
        camera_penalties = np.repeat([0, _CAMERA_MISMATCH_PENALTY], len(centres) // 2)
        log_odds = head("Add", log_odds, head("Mul", head.add_color_indicator(), camera_penalties))
    unknown_logit = head("Add", head.reduce_rows("LogSumExp", CLASS_SCORES), head.reduce_rows("Min", log_odds))
    return head.serialize_graph(CLASS_SCORES, unknown_logit)


class _HeadBuilder(NodeBuilder):
    """Appends nodes to a graph of opset 13 or later. The original logits are renamed to `CLASS_SCORES`."""

    def __init__(self, graph: bytes) -> None:
        super().__init__(FLOAT32_PREFIX)
        self._model = onnx.load_from_string(graph)
        self._graph = self._model.graph
        for node in self._graph.node:
            for names in (node.input, node.output):
                names[:] = [CLASS_SCORES if name == LOGITS else name for name in names]

    def add_embedding(self) -> str:
        """Pool feature maps from the network's second half. A signed square root makes the means more Gaussian."""
        maps = list(dict.fromkeys(node.input[0] for node in self._graph.node if node.op_type in _FEATURE_MAP_CONSUMERS))
        count = min(_EMBEDDING_LAYER_COUNT, len(maps))
        indices = np.linspace(min(len(maps) // 2, len(maps) - count), len(maps) - 1, count).round().astype(int)
        pooled = [self("Flatten", self("GlobalAveragePool", maps[index])) for index in indices]
        means = self("Concat", *pooled, axis=1) if pooled else CLASS_SCORES
        roots = self("Sqrt", self("Add", self("Abs", means), _SQRT_EPSILON))
        return self("Div", means, roots, result=EMBEDDING)

    def add_color_indicator(self) -> str:
        """Add a value that is 0 if the colour channels of a crop's middle row are equal, and otherwise at least 1."""
        middle_index = self._graph.input[0].type.tensor_type.shape.dim[1].dim_value // 2
        row = self("Gather", self("Cast", "crops", to=onnx.TensorProto.FLOAT), np.array(middle_index), axis=1)
        differences = self("MatMul", row, np.array([[1.0, 0], [-1, 1], [0, -1], [0, 0]]))
        return self.reduce_rows("SumSquare", self("Flatten", differences))

    def reduce_rows(self, reduction: str, tensor: str) -> str:
        """Add the node `Reduce<reduction>` over axis 1 of `tensor`."""
        opset = next(entry.version for entry in self._model.opset_import if entry.domain in ("", "ai.onnx"))
        if opset >= 18:  # the axes are an input instead of an attribute
            return self(f"Reduce{reduction}", tensor, np.array([1]))
        return self(f"Reduce{reduction}", tensor, axes=[1])

    def serialize_graph(self, *columns: str) -> bytes:
        """Return the graph, with the concatenation of `columns` as its output."""
        self("Concat", *columns, axis=1, result=LOGITS)
        self._graph.node.extend(self.nodes)
        self._graph.initializer.extend(self.constants)
        self._graph.output[0].CopyFrom(helper.make_tensor_value_info(LOGITS, onnx.TensorProto.FLOAT, ["seeds", None]))
        del self._graph.value_info[:]
        return bytes(self._model.SerializeToString())
