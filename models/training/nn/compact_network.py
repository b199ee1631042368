"""The compact network: a few plain convolutions, for which every runtime has fast INT8 kernels."""

from collections.abc import Sequence

import torch
from torch import nn

from seedline.models.crop_format import CROP_CHANNEL_COUNT

LayerShapes = Sequence[tuple[int, int, int]]
"""The output channels, kernel size and stride of each convolution."""

# The first layer's patches do not overlap, which halves the inference time.
FAST_LAYERS = ((32, 4, 4), (32, 3, 1), (64, 3, 2), (64, 3, 1), (128, 3, 2))
# A further layer at half resolution detects defects that are only a few pixels wide.
FINE_LAYERS = ((16, 4, 2), (32, 3, 2), *FAST_LAYERS[1:])


class MeanMaxPool(nn.Module):
    """Pools each channel to its mean and its maximum. The maximum keeps evidence that covers few positions."""

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        """Return the means of the channels-first `maps`, followed by their maxima, as 1x1 maps."""
        means = nn.functional.adaptive_avg_pool2d(maps, 1)
        return torch.cat([means, nn.functional.adaptive_max_pool2d(maps, 1)], 1)


def build_compact_network(
    class_count: int, layer_shapes: LayerShapes = FAST_LAYERS, *, has_max_pooling: bool = False
) -> nn.Sequential:
    """Return an untrained network for channels-first floats from 0 to 255. Its first batch norm absorbs that range."""
    layers: list[nn.Module] = []
    input_channels = CROP_CHANNEL_COUNT
    for output_channels, kernel_size, stride in layer_shapes:
        padding = 1 if kernel_size > stride else 0
        layers += [
            nn.Conv2d(input_channels, output_channels, kernel_size, stride, padding, bias=False),
            nn.BatchNorm2d(output_channels),
            nn.ReLU(inplace=True),
        ]
        input_channels = output_channels
    if has_max_pooling:
        return nn.Sequential(*layers, MeanMaxPool(), nn.Flatten(), nn.Linear(2 * input_channels, class_count))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(input_channels, class_count))


class CropInputWrapper(nn.Module):
    """Adapts a network to uint8 channels-last crops, so that its exported graph includes all preprocessing."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, crops: torch.Tensor) -> torch.Tensor:
        """Convert `crops` to channels-first floats and run the network."""
        logits: torch.Tensor = self.network(crops.float().permute(0, 3, 1, 2))
        return logits
