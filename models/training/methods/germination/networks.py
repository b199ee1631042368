"""The default detection network, and the wrapper that flattens any network's feature maps into rows of logits."""

from collections.abc import Sequence

import torch
from torch import nn

from seedline.models.germination.detection.decoding import CELL_FIELD_COUNT, OBJECTNESS_INDEX

_NECK_CHANNELS = 96
_IMAGENET_MEAN = 0.45
_IMAGENET_STD = 0.226
_INITIAL_OBJECTNESS_BIAS = -4.0  # because most cells hold no seed


class QuickNetwork(nn.Module):
    """The first three stages of a ResNet-18, fused into one feature map of stride 8."""

    def __init__(self, resnet: nn.Module) -> None:
        super().__init__()
        first_weight = resnet.get_submodule("conv1").get_parameter("weight")
        first_weight.data = first_weight.data.flip(1)  # from RGB to BGR
        self.backbone = nn.Sequential(*map(resnet.get_submodule, ("conv1", "bn1", "act1", "maxpool", "layer1")))
        self.fine = resnet.get_submodule("layer2")
        self.coarse = resnet.get_submodule("layer3")
        self.fine_lateral = _build_conv_relu(128, _NECK_CHANNELS, kernel_size=1)
        self.coarse_lateral = _build_conv_relu(256, _NECK_CHANNELS, kernel_size=1)
        self.fuse = _build_conv_relu(_NECK_CHANNELS, _NECK_CHANNELS, kernel_size=3)
        self.heads = nn.ModuleList([nn.Conv2d(_NECK_CHANNELS, CELL_FIELD_COUNT, 1)])

    def forward(self, tiles: torch.Tensor) -> list[torch.Tensor]:
        """Return a list of one map of logits, for BGR `tiles` with values from 0 to 1."""
        fine = self.fine(self.backbone((tiles - _IMAGENET_MEAN) / _IMAGENET_STD))
        coarse = nn.functional.interpolate(self.coarse_lateral(self.coarse(fine)), scale_factor=2.0)
        return [self.heads[0](self.fuse(self.fine_lateral(fine) + coarse))]


class FlatOutputNetwork(nn.Module):
    """Wraps a detection network, so that it gives the rows of logits that `AnchorGrid` decodes.

    `network` has a `backbone`, which training may freeze, and `heads`, its last convolutions, whose biases this resets.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        for head in network.get_submodule("heads").children():
            bias = head.get_parameter("bias").data.zero_()
            bias[OBJECTNESS_INDEX::CELL_FIELD_COUNT] = _INITIAL_OBJECTNESS_BIAS

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        """Return one row of logits for each of the channels-first `tiles`, which have values from 0 to 255."""
        feature_maps: Sequence[torch.Tensor] = self.network(tiles / 255)
        anchor_rows = [
            anchor_map.permute(0, 2, 3, 1).flatten(1)
            for feature_map in feature_maps
            for anchor_map in torch.split(feature_map, CELL_FIELD_COUNT, dim=1)
        ]
        return torch.cat(anchor_rows, dim=1)


def _build_conv_relu(in_channels: int, out_channels: int, kernel_size: int) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))
