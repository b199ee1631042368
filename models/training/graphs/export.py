"""Export of a torch network to a float ONNX graph."""

import io
import warnings

import torch

from seedline.models.training.nn.compact_network import CropInputWrapper

_OPSET = 17  # with IR version 8, which every runtime since JetPack 5 reads


def export_float_graph(network: torch.nn.Module, crop_shape: tuple[int, int, int]) -> bytes:
    """Return `network` as a graph from a batch of uint8 `crops` of `crop_shape` to `logits`."""
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the legacy exporter is deprecated, but the new one cannot write this opset
        torch.onnx.export(
            CropInputWrapper(network).eval(),
            (torch.zeros(2, *crop_shape, dtype=torch.uint8),),
            file,  # type: ignore[arg-type]
            input_names=["crops"],
            output_names=["logits"],
            dynamic_axes={"crops": {0: "seeds"}, "logits": {0: "seeds"}},
            opset_version=_OPSET,
            dynamo=False,
        )
    return file.getvalue()
