"""Pretrained ImageNet backbones, each split into five stages, and the crop classifier that is built on them."""

from collections import OrderedDict
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import safe_open
from torch import nn

from seedline.models.errors import InputError
from seedline.models.training.options import BackboneArchitecture

STAGE_COUNT = 5
_TIMM_NAMES = {
    BackboneArchitecture.VGG16: "vgg16.tv_in1k",
    BackboneArchitecture.RESNET_50: "resnet50.a1_in1k",
    BackboneArchitecture.RESNET_D: "resnet50d.ra2_in1k",
    BackboneArchitecture.RESNET_W: "resnet50d.ra2_in1k",
}
_RESNET_18_TIMM_NAME = "resnet18.a1_in1k"
_WEIGHTS_FILE_NAME = "model.safetensors"
_VGG_BLOCKS = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # channel count and convolution count
_IMAGENET_MEAN_RGB = torch.tensor([0.485, 0.456, 0.406])
_IMAGENET_STD_RGB = torch.tensor([0.229, 0.224, 0.225])


class WeightedPool(nn.Module):
    """ResNet-W's 2x2 pool, with four trainable weights that all channels share. It starts as an average pool."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((1, 1, 2, 2), 0.25))
        self.channel_ones = nn.Buffer(torch.ones(channel_count, 1, 1, 1), persistent=False)

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        """Pool `maps` as a depthwise convolution. An odd last row or column is repeated."""
        if int(maps.shape[2]) % 2:
            maps = torch.cat([maps, maps[:, :, -1:]], 2)
        if int(maps.shape[3]) % 2:
            maps = torch.cat([maps, maps[:, :, :, -1:]], 3)
        return nn.functional.conv2d(maps, self.weight * self.channel_ones, stride=2, groups=len(self.channel_ones))


class TransferNetwork(nn.Sequential):
    """A backbone followed by average pooling, an optional dense layer of `hidden_width`, dropout and class logits."""

    stages: nn.Sequential
    head: nn.Sequential

    def __init__(self, stages: list[nn.Sequential], class_count: int, hidden_width: int | None = None) -> None:
        backbone = nn.Sequential(*stages)
        width = [layer.out_channels for layer in backbone.modules() if isinstance(layer, nn.Conv2d)][-1]
        hidden_layers = [nn.Linear(width, hidden_width), nn.ReLU()] if hidden_width else []
        output_layer = nn.Linear(hidden_width or width, class_count)
        head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), *hidden_layers, nn.Dropout(0.5), output_layer)
        super().__init__(OrderedDict(adapter=build_imagenet_adapter(), stages=backbone, head=head))

    def freeze_stages(self, frozen_count: int) -> None:
        """Enter training mode, with the weights and batch statistics of the first `frozen_count` stages fixed.

        A `WeightedPool` stays trainable in a frozen stage.
        """
        self.train().stages.requires_grad_(True)
        self.stages[:frozen_count].eval().requires_grad_(False)
        for layer in self.modules():
            if isinstance(layer, WeightedPool):
                layer.requires_grad_(True)

    @torch.no_grad()
    def scale_logits(self, factor: float) -> None:
        """Multiply the output layer's weights and bias by `factor`."""
        for parameter in self.head[-1].parameters():
            parameter.mul_(factor)


def build_imagenet_adapter() -> nn.Conv2d:
    """Return a fixed 1x1 convolution from BGRA values of 0 to 255 to ImageNet-normalized RGB on black."""
    layer = nn.Conv2d(4, 3, 1).requires_grad_(False)
    weights = torch.eye(3, 4).flip(0) / 255 / _IMAGENET_STD_RGB[:, None]
    layer.load_state_dict({"weight": weights[..., None, None], "bias": -_IMAGENET_MEAN_RGB / _IMAGENET_STD_RGB})
    return layer


def build_stages(architecture: BackboneArchitecture, *, pretrained: bool = True) -> list[nn.Sequential]:
    """Return VGG16's five blocks, or a ResNet's stem and four stages."""
    timm_name = _TIMM_NAMES[architecture]
    network, stages = _build_vgg16() if architecture is BackboneArchitecture.VGG16 else _build_resnet(timm_name)
    if pretrained:
        load_imagenet_weights(network, timm_name)
    if architecture is BackboneArchitecture.RESNET_W:
        for stage in stages[2:]:
            shortcut = stage.get_submodule("0.downsample")
            assert isinstance(shortcut, nn.Sequential)
            shortcut[0] = WeightedPool(shortcut.get_parameter("1.weight").shape[1])
    return stages


def load_resnet_18(**timm_options: Any) -> nn.Module:
    """Return a pretrained ResNet-18. `timm_options` are passed to `timm.create_model`."""
    import timm  # slow to import

    resnet: nn.Module = timm.create_model(_RESNET_18_TIMM_NAME, **timm_options)
    load_imagenet_weights(resnet, _RESNET_18_TIMM_NAME)
    return resnet


def load_imagenet_weights(network: nn.Module, timm_name: str) -> None:
    """Load the tensors that `network` has from timm's weights. They are downloaded only if they are not cached."""
    repository = f"timm/{timm_name}"
    try:
        cached_path = try_to_load_from_cache(repository, _WEIGHTS_FILE_NAME)
        path = cached_path if isinstance(cached_path, str) else hf_hub_download(repository, _WEIGHTS_FILE_NAME)
    except OSError:
        raise InputError(
            f"{repository}: these ImageNet weights could not be fetched from huggingface.co. Connect to it once, "
            "or copy ~/.cache/huggingface from a computer that has trained with them."
        ) from None
    with safe_open(path, "pt") as weights:
        network.load_state_dict({key: weights.get_tensor(key) for key in network.state_dict()})


def _build_vgg16() -> tuple[nn.Module, list[nn.Sequential]]:
    """Return VGG16 with timm's parameter names, and its blocks. The dense layers, 90% of its weights, are omitted."""
    blocks = []
    input_channels = 3
    for output_channels, convolution_count in _VGG_BLOCKS:
        block = nn.Sequential()
        for _ in range(convolution_count):
            block.extend([nn.Conv2d(input_channels, output_channels, 3, padding=1), nn.ReLU(inplace=True)])
            input_channels = output_channels
        blocks.append(block.append(nn.MaxPool2d(2)))
    return nn.ModuleDict({"features": nn.Sequential(*(layer for block in blocks for layer in block))}), blocks


def _build_resnet(timm_name: str) -> tuple[nn.Module, list[nn.Sequential]]:
    import timm  # slow to import, and not needed for VGG16

    network = timm.create_model(timm_name, num_classes=0)
    children = list(network.children())
    return network, [nn.Sequential(*children[:4]), *(nn.Sequential(*stage.children()) for stage in children[4:8])]
