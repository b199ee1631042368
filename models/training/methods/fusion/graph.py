"""A projection and a classifier as an ONNX graph of plain matrix operations, which TensorRT can also parse."""

import numpy as np
from onnx import TensorProto, helper
from scipy.linalg import block_diag

from seedline.models.arrays import Array
from seedline.models.training.graphs.editor import NodeBuilder
from seedline.models.training.methods.fusion.classifiers import ClassifierWeights
from seedline.models.training.methods.fusion.projection import FeatureProjection

_OPSET = 17
_IR_VERSION = 8
_MIN_OOD_LIMIT = 9.0
_OOD_LIMIT_FACTOR = 2.0  # on the mean square of one sensor's standard scores
_OOD_LOGIT_RANGE = 30.0  # in log odds, from a typical kernel to the limit


def build_fusion_graph(projection: FeatureProjection, weights: ClassifierWeights, rows: Array) -> bytes:
    """Return a graph with one score per class, and an unknown score for inputs unlike the training `rows`.

    The unknown score is needed because an SVM returns its bias far from its training data, which could accept a stone.
    """
    add_node = NodeBuilder("fusion/")
    scores = add_node("Div", add_node("Sub", "crops", projection.mean), projection.deviation)
    fused = add_node("MatMul", scores, projection.matrix)
    hidden = add_node("Add", add_node("MatMul", fused, weights.hidden_weights), weights.hidden_bias)
    if weights.gamma is None:
        hidden = add_node("Tanh", hidden)
    else:
        squared_norm = add_node(
            "MatMul", add_node("Mul", fused, fused), np.full((len(weights.hidden_weights), 1), weights.gamma)
        )
        hidden = add_node("Exp", add_node("Sub", hidden, squared_norm))
    class_logits = add_node(
        "LogSoftmax", add_node("Add", add_node("MatMul", hidden, weights.output_weights), weights.output_bias), axis=1
    )

    averaging_matrix = block_diag(*(np.full((size, 1), 1 / size) for size in projection.feature_counts))
    limits = np.maximum(
        _OOD_LIMIT_FACTOR * np.percentile(projection.standardize_rows(rows) ** 2 @ averaging_matrix, 99.5, 0),
        _MIN_OOD_LIMIT,
    )
    ood_score = add_node(
        "ReduceMax",
        add_node("MatMul", add_node("Mul", scores, scores), _OOD_LOGIT_RANGE * averaging_matrix / limits),
        axes=[1],
    )
    add_node("Concat", class_logits, add_node("Sub", ood_score, _OOD_LOGIT_RANGE), axis=1, result="logits")

    value_infos = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["seeds", size])]
        for name, size in (("crops", rows.shape[1]), ("logits", len(weights.output_bias) + 1))
    ]
    graph = helper.make_graph(add_node.nodes, "fusion", value_infos[0], value_infos[1], add_node.constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
    return bytes(model.SerializeToString())
