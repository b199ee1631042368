"""MobileNetV3-small as an ONNX graph. It is untrained, which does not affect its inference time."""

import io
import warnings
from functools import cache
from typing import Any, cast


@cache
def export_mobilenet(row_count: int, column_count: int, class_count: int) -> bytes:
    """Return a serialized graph whose input `images` is a float batch of three-channel images of that size."""
    import timm  # here, because every child process of a benchmark imports this module again
    import torch

    network = timm.create_model("mobilenetv3_small_100", num_classes=class_count).eval()
    graph = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network,
            (torch.zeros(1, 3, row_count, column_count),),
            cast("Any", graph),
            input_names=["images"],
            dynamic_axes={"images": {0: "batch"}},
            dynamo=False,
        )
    return graph.getvalue()
