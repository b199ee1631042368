"""The rice paper's features: the flattened output of one block of an ImageNet network.

They are computed by the INT8 graph, which is twice as fast as torch and is what the sorter runs. They are stored as
int8, which takes a quarter of the memory of float32.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import nn

from seedline.models.arrays import Array
from seedline.models.training.graphs.export import export_float_graph
from seedline.models.training.graphs.quantization import Int8Extractor
from seedline.models.training.nn.backbones import build_imagenet_adapter, build_stages
from seedline.models.training.options import BackboneArchitecture, BackboneBlock

CROP_SIZE_PX = (170, 75)  # length and width
CALIBRATION_CROP_COUNT = 48
_BLOCKS_BY_ARCHITECTURE = {
    BackboneArchitecture.VGG16: (BackboneBlock.VGG16_3, BackboneBlock.VGG16_4, BackboneBlock.VGG16_5),
    BackboneArchitecture.RESNET_50: (BackboneBlock.RESNET_1, BackboneBlock.RESNET_2, BackboneBlock.RESNET_3),
}
_ZERO_POINT = -128  # features follow a ReLU, so none is negative
# The numbers of rows that are processed at once, which bound the size of temporary arrays.
_GRAM_CHUNK_ROWS = 512
_FLOAT32_CHUNK_ROWS = 256
_FLOAT64_CHUNK_ROWS = 32


@dataclass(frozen=True)
class QuantizedFeatures:
    """A feature matrix in int8. A feature's value is `(code + 128) * scale`."""

    codes: Array  # one row per seed
    scale: float

    @cached_property
    def mean(self) -> Array:
        """The mean row of `codes`."""
        return np.asarray(self.codes.mean(axis=0))

    def compute_gram_matrix(self) -> tuple[Array, float]:
        """Return the Gram matrix of the centred rows, normalized to a mean diagonal of 1, and the divisor used."""
        codes = torch.from_numpy(self.codes)
        gram = np.empty((len(codes), len(codes)), np.float32)
        centring = np.concatenate([rows @ self.mean for _, rows in self._iter_chunks()]) - self.mean @ self.mean / 2
        for start in range(0, len(codes), _GRAM_CHUNK_ROWS):
            chunk = slice(start, start + _GRAM_CHUNK_ROWS)
            gram[chunk, start:] = (
                _multiply_codes(codes[chunk], codes[start:]) - centring[chunk, None] - centring[start:]
            )
            gram[start:, chunk] = gram[chunk, start:].T
        divisor = max(float(gram.diagonal().mean()), 1.0)
        gram /= divisor
        return gram, divisor

    def build_linear_layer(self, coefficients: Array, bias: Array) -> nn.Linear:
        """Convert dual `coefficients` (classes, rows) on the centred codes to a layer that takes float features."""
        coefficients = coefficients - coefficients.mean(axis=1, keepdims=True)
        weights = sum(coefficients[:, chunk] @ rows for chunk, rows in self._iter_chunks())
        layer = nn.Linear(self.codes.shape[1], len(bias))
        state = {"weight": weights / self.scale, "bias": bias + weights @ (_ZERO_POINT - self.mean)}
        layer.load_state_dict({name: torch.from_numpy(value) for name, value in state.items()})
        return layer

    def _iter_chunks(self) -> Iterator[tuple[slice, Array]]:
        for start in range(0, len(self.codes), _FLOAT64_CHUNK_ROWS):
            chunk = slice(start, start + _FLOAT64_CHUNK_ROWS)
            yield chunk, self.codes[chunk].astype(float)


class FeatureExtractor:
    """Computes the features of `blocks`, which belong to one backbone. `calibration_crops` set the int8 ranges."""

    def __init__(self, blocks: Sequence[BackboneBlock], calibration_crops: Array) -> None:
        crop_shape = calibration_crops.shape[1:]
        self.segments = build_backbone_segments(blocks)
        graph = export_float_graph(_ConcatenatedOutputs(self.segments), crop_shape)
        self._int8_extractor = Int8Extractor(graph, calibration_crops)
        self.feature_counts = []
        maps = torch.zeros(1, *crop_shape).permute(0, 3, 1, 2)
        with torch.no_grad():
            for segment in self.segments:
                maps = segment(maps)
                self.feature_counts.append(maps.numel())
        calibration_features = self._split_by_block(self._int8_extractor(calibration_crops)[1])
        self.scales = [max(float(values.max()), 1e-6) / 255 for values in calibration_features]

    def build_network(self, layer: nn.Linear) -> nn.Sequential:
        """Return the float backbone followed by `layer`, which was fitted on the last block's INT8 features.

        The bias of `layer` is corrected in place for the mean difference between float and INT8 features.
        """
        offsets = self._split_by_block(self._int8_extractor.output_offsets[None])[-1][0]
        with torch.no_grad():
            layer.bias.sub_(layer.weight @ torch.from_numpy(offsets))
        return nn.Sequential(*self.segments, nn.Flatten(), layer)

    def allocate_features(self, row_count: int) -> list[QuantizedFeatures]:
        """Return an uninitialized matrix of `row_count` rows for each block."""
        return [
            QuantizedFeatures(np.empty((row_count, feature_count), np.int8), scale)
            for feature_count, scale in zip(self.feature_counts, self.scales, strict=True)
        ]

    def extract_features(self, crops: Array) -> tuple[Array, list[Array]]:
        """Return the out-of-distribution embeddings of `crops`, and each block's codes. This is thread-safe."""
        embeddings, outputs = self._int8_extractor(crops)
        block_outputs = zip(self._split_by_block(outputs), self.scales, strict=True)
        scaled = (values / scale + _ZERO_POINT for values, scale in block_outputs)
        return embeddings, [np.minimum(values, 127).round().astype(np.int8) for values in scaled]

    def _split_by_block(self, outputs: Array) -> list[Array]:
        return np.split(outputs, np.cumsum(self.feature_counts), axis=1)[:-1]


class _ConcatenatedOutputs(nn.Module):
    """Concatenates the flattened outputs of consecutive segments.

    A mean is appended as a dummy head, because the quantizer keeps a layer in float unless a reduction follows it.
    """

    def __init__(self, segments: Sequence[nn.Module]) -> None:
        super().__init__()
        self.segments = nn.ModuleList(segments)

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        outputs = []
        for segment in self.segments:
            maps = segment(maps)
            outputs.append(maps.flatten(1))
        return torch.cat([*outputs, outputs[-1].mean(dim=1, keepdim=True)], dim=1)


def group_by_backbone(blocks: Collection[BackboneBlock]) -> list[list[BackboneBlock]]:
    """Group `blocks` by backbone, in network order, so that one forward pass computes a whole group."""
    groups = ([block for block in group if block in blocks] for group in _BLOCKS_BY_ARCHITECTURE.values())
    return [group for group in groups if group]


def build_backbone_segments(blocks: Sequence[BackboneBlock]) -> list[nn.Sequential]:
    """Split a pretrained backbone into consecutive segments, each of which ends with one of `blocks`."""
    architecture, all_blocks = next(item for item in _BLOCKS_BY_ARCHITECTURE.items() if blocks[0] in item[1])
    stages = build_stages(architecture)
    layers = [
        build_imagenet_adapter(),
        *(stages if architecture is BackboneArchitecture.VGG16 else (*stages[:4], *stages[4])),
    ]
    ends = [len(layers) - len(all_blocks) + 1 + all_blocks.index(block) for block in blocks]
    return [nn.Sequential(*layers[start:end]).eval() for start, end in zip([0, *ends], ends, strict=False)]


def _multiply_codes(rows: torch.Tensor, columns: torch.Tensor) -> Array:
    """Return `rows @ columns.T`. The integer product is eight times faster with VNNI, and far slower without."""
    if torch.cpu._is_vnni_supported():  # noqa: SLF001
        return torch._int_mm(rows, columns.T).numpy()  # noqa: SLF001
    shifted = rows.float() - _ZERO_POINT  # mostly zeros, which keeps the sums small enough for float32
    chunks = torch.split(columns, _FLOAT32_CHUNK_ROWS)
    products = torch.cat([shifted @ (chunk.float() - _ZERO_POINT).T for chunk in chunks], dim=1).double()
    return (products + _ZERO_POINT * (shifted.sum(1, dtype=torch.double)[:, None] + columns.sum(1))).numpy()
