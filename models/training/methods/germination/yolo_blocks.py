"""The building blocks of YOLOv7 (Wang, Bochkovskiy and Liao 2022)."""

import torch
from torch import Tensor, nn


def build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1, activation: type[nn.Module] = nn.SiLU
) -> nn.Sequential:
    """Return a convolution followed by batch normalization and `activation`.

    The normalization's bias starts at 1, where the activation is nearly linear. From 0, each of more than twenty
    consecutive layers would suppress half of its input, and a network without pretraining would learn to detect seeds
    but not their radicles.
    """
    norm = nn.BatchNorm2d(out_channels)
    nn.init.ones_(norm.bias)
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(convolution, norm, activation())


class ElanBlock(nn.Module):
    """Efficient layer aggregation: two pointwise branches, and a chain of 3x3 convolutions on the second.

    The block concatenates both branches with the output of every `tap_interval`-th convolution of the chain.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        branch_channels: int,
        chain_channels: int,
        chain_length: int,
        tap_interval: int,
    ) -> None:
        super().__init__()
        self.short_branch = build_conv_block(in_channels, branch_channels)
        self.long_branch = build_conv_block(in_channels, branch_channels)
        chain = [
            build_conv_block(chain_channels if index else branch_channels, chain_channels, 3)
            for index in range(chain_length)
        ]
        self.taps = nn.ModuleList(
            nn.Sequential(*chain[start : start + tap_interval]) for start in range(0, chain_length, tap_interval)
        )
        self.fuse = build_conv_block(2 * branch_channels + len(self.taps) * chain_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        """Return the fused branches and taps."""
        features = [self.short_branch(x), self.long_branch(x)]
        for tap in self.taps:
            features.append(tap(features[-1]))
        output: Tensor = self.fuse(torch.cat(features, 1))
        return output


class DownsampleBlock(nn.Module):
    """Halves the resolution both by max pooling and by a strided convolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        half = out_channels // 2
        self.pooled = nn.Sequential(nn.MaxPool2d(2), build_conv_block(in_channels, half))
        self.strided = nn.Sequential(build_conv_block(in_channels, half), build_conv_block(half, half, 3, 2))

    def forward(self, x: Tensor) -> Tensor:
        """Return both downsampled maps, concatenated."""
        return torch.cat([self.strided(x), self.pooled(x)], 1)


class PyramidPooling(nn.Module):
    """SPPCSPC. Three consecutive pools of size 5 equal parallel pools of 5, 9 and 13, and cost less."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.pre_pool = nn.Sequential(
            build_conv_block(in_channels, out_channels),
            build_conv_block(out_channels, out_channels, 3),
            build_conv_block(out_channels, out_channels),
        )
        self.pool = nn.MaxPool2d(5, 1, 2)
        self.post_pool = nn.Sequential(
            build_conv_block(4 * out_channels, out_channels), build_conv_block(out_channels, out_channels, 3)
        )
        self.bypass = build_conv_block(in_channels, out_channels)
        self.fuse = build_conv_block(2 * out_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        """Return the pooled features, fused with the bypass."""
        levels = [self.pre_pool(x)]
        for _ in range(3):
            levels.append(self.pool(levels[-1]))
        output: Tensor = self.fuse(torch.cat([self.post_pool(torch.cat(levels, 1)), self.bypass(x)], 1))
        return output


class RepConvBlock(nn.Module):
    """RepConv without the identity branch: a 3x3 and a 1x1 convolution in parallel."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv_3x3 = build_conv_block(in_channels, out_channels, 3, activation=nn.Identity)
        self.conv_1x1 = build_conv_block(in_channels, out_channels, 1, activation=nn.Identity)

    def forward(self, x: Tensor) -> Tensor:
        """Return the activation of the sum of both convolutions."""
        return nn.functional.silu(self.conv_3x3(x) + self.conv_1x1(x))
