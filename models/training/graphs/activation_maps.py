"""Class activation maps for any convolutional graph: the contribution of each feature map position to a logit.

Each position is zeroed in turn, and only the head is run again. For a head of pooling and a linear layer, the result
equals the map of Zhou and others, "Learning Deep Features for Discriminative Localization".
"""

from collections.abc import Sequence

import numpy as np

from seedline.models.arrays import Array
from seedline.models.runtimes.onnx_runtime import open_session
from seedline.models.training.graphs.editor import GraphEditor, is_float32_only


def compute_activation_maps(graph: bytes, crops: Array, labels: Sequence[int], class_count: int) -> list[Array] | None:
    """Return each crop's map for its label's logit minus the mean logit, or None if `graph` has no feature map."""
    editor = GraphEditor(graph)
    feature_map = _find_last_feature_map(editor)
    if feature_map is None:
        return None
    upstream = editor.find_upstream([feature_map])
    head_inputs = {name for node in editor.nodes if upstream.isdisjoint(node.output) for name in node.input} & upstream
    boundary = sorted(head_inputs & editor.float_tensors - {"crops", *editor.constants})
    backbone = open_session(editor.serialize_graph(editor.nodes, {}, boundary), threads=0)
    head_nodes = [node for node in editor.nodes if node.output[0] not in boundary]
    head = open_session(editor.serialize_graph(head_nodes, {}, inputs=boundary), threads=0)

    maps = []
    for crop, label in zip(crops, labels, strict=True):
        tensors = dict(zip(boundary, backbone.run(None, {"crops": crop[None]}), strict=True)) | {"crops": crop[None]}
        row_count, column_count = tensors[feature_map].shape[2:]
        contributions = []
        for row in range(row_count):
            # The batch has one entry with each position of this row zeroed, and a last one that is unchanged.
            batch = {name: tensor.repeat(column_count + 1, axis=0) for name, tensor in tensors.items()}
            batch[feature_map][np.arange(column_count), :, row, np.arange(column_count)] = 0
            logits = head.run(None, batch)[0][:, :class_count]
            margins = logits[:, label] - logits.mean(axis=1)
            contributions.append(margins[-1] - margins[:-1])
        maps.append(np.array(contributions))
    return maps


def _find_last_feature_map(editor: GraphEditor) -> str | None:
    """Return the output of the last convolution that is larger than 1x1, after its activation and shortcut."""
    nodes = [node for node in editor.nodes if not is_float32_only(node)]
    shapes = [editor.shapes.get(node.output[0], ()) for node in nodes if node.op_type == "Conv"]
    spatial_shapes = [shape for shape in shapes if len(shape) == 3 and shape[1] * shape[2] > 1]
    if not spatial_shapes:
        return None
    return [str(node.output[0]) for node in nodes if editor.shapes.get(node.output[0]) == spatial_shapes[-1]][-1]
