"""The three modules that YOLO-SGD adds to YOLOv7: involution, EVC and SCP. Equation numbers are the paper's."""

import math

import torch
from timm.layers.drop import DropPath
from torch import Tensor, nn

from seedline.models.training.methods.germination.yolo_blocks import build_conv_block

_INVOLUTION_KERNEL_SIZE = 3  # as in the stem of the involution paper's own network
_INVOLUTION_GROUP_CHANNELS = 16
_CODEWORD_COUNT = 64
_DROP_PATH_PROBABILITY = 0.1
_INITIAL_LAYER_SCALE = 1e-2


class Involution(nn.Module):
    """Involution (Li and others 2021): each position generates its own kernel, which a group of channels shares."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.group_channels = math.gcd(channels, _INVOLUTION_GROUP_CHANNELS)
        hidden_channels = max(channels // 4, 4)
        self.kernel_generator = nn.Sequential(
            nn.AvgPool2d(stride),
            build_conv_block(channels, hidden_channels, activation=nn.ReLU),
            nn.Conv2d(hidden_channels, channels // self.group_channels * _INVOLUTION_KERNEL_SIZE**2, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        """Return y[c, i, j] = sum over u, v of kernel[group of c, u, v, i, j] * x[c, stride i + u, stride j + v]."""
        channels, height, width = map(int, x.shape[1:])
        stride = self.stride
        output_size = (height // stride, width // stride)
        # Shifted slices export to ONNX as they are, whereas unfold becomes a very large gather.
        padded = nn.functional.pad(
            x.reshape(-1, self.group_channels, height, width), [_INVOLUTION_KERNEL_SIZE // 2] * 4
        )
        weights = self.kernel_generator(x).reshape(-1, _INVOLUTION_KERNEL_SIZE**2, *output_size).split(1, dim=1)
        shifted_inputs = (
            padded[:, :, u : u + height : stride, v : v + width : stride]
            for u in range(_INVOLUTION_KERNEL_SIZE)
            for v in range(_INVOLUTION_KERNEL_SIZE)
        )
        first_term, *other_terms = (weight * shifted for weight, shifted in zip(weights, shifted_inputs, strict=True))
        output: Tensor = sum(other_terms, first_term)
        return output.reshape(-1, channels, *output_size)


class LightMlp(nn.Module):
    """The lightweight MLP of EVC. Each of its two residual branches has a layer scale and stochastic depth."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.depthwise = nn.Sequential(
            nn.GroupNorm(1, channels),
            nn.Conv2d(channels, channels, 1, groups=channels),
            nn.Conv2d(channels, channels, 1),
        )
        self.mlp = nn.Sequential(
            nn.GroupNorm(1, channels),
            nn.Conv2d(channels, 4 * channels, 1),
            nn.GELU(),
            nn.Conv2d(4 * channels, channels, 1),
        )
        self.depthwise_scale = nn.Parameter(torch.full((channels, 1, 1), _INITIAL_LAYER_SCALE))
        self.mlp_scale = nn.Parameter(torch.full((channels, 1, 1), _INITIAL_LAYER_SCALE))
        self.drop_path = DropPath(_DROP_PATH_PROBABILITY)

    def forward(self, x: Tensor) -> Tensor:
        """Apply equation 2, x + DConv(GN(x)), and then x + MLP(GN(x))."""
        x = x + self.drop_path(self.depthwise_scale * self.depthwise(x))
        output: Tensor = x + self.drop_path(self.mlp_scale * self.mlp(x))
        return output


class Codebook(nn.Module):
    """Encodes a feature map as its soft-assigned residuals from learned codewords b, with learned scales s."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.codewords = nn.Parameter(torch.randn(_CODEWORD_COUNT, channels) / math.sqrt(channels))
        self.scales = nn.Parameter(torch.empty(_CODEWORD_COUNT).uniform_(0.5, 1.5) / math.sqrt(channels))

    def forward(self, x: Tensor) -> Tensor:
        """Apply equation 3: e[k] = sum over pixels of softmax over k of (-s[k] |x - b[k]|^2), times (x - b[k])."""
        # Expanding the square avoids an array of pixels by codewords by channels.
        pixels = x.flatten(2).transpose(1, 2)
        squared_distances = (
            (pixels * pixels).sum(2, keepdim=True) - 2 * (pixels @ self.codewords.T) + self.codewords.square().sum(1)
        )
        assignments = (-self.scales * squared_distances).softmax(2).transpose(1, 2)
        return assignments @ pixels - assignments.sum(2, keepdim=True) * self.codewords


class LearnableVisualCentre(nn.Module):
    """The learnable visual centre (LVC) of EVC, which gates each channel by the codebook's encoding of the map."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden_channels = channels // 4
        self.bottleneck = nn.Sequential(
            build_conv_block(channels, hidden_channels, activation=nn.ReLU),
            build_conv_block(hidden_channels, hidden_channels, 3, activation=nn.ReLU),
            build_conv_block(hidden_channels, channels, activation=nn.Identity),
        )
        self.shortcut = build_conv_block(channels, channels, activation=nn.Identity)
        self.encoder = nn.Sequential(nn.ReLU(), build_conv_block(channels, channels, 3, activation=nn.ReLU))
        self.codebook = Codebook(channels)
        self.norm = nn.BatchNorm1d(_CODEWORD_COUNT)
        self.gate = nn.Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        """Return x + x * sigmoid(FC(mean over k of ReLU(BN(e[k])))), where e is the codebook's output."""
        codes = self.codebook(self.encoder(self.bottleneck(x) + self.shortcut(x)))
        gate: Tensor = self.gate(self.norm(codes).relu().mean(1)).sigmoid()
        return x + x * gate[:, :, None, None]


class ExplicitVisualCentre(nn.Module):
    """EVC (Quan and others 2023). Its two branches each have half of the channels, so the output has as many."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.stem = build_conv_block(channels, channels // 2)
        self.mlp = LightMlp(channels // 2)
        self.lvc = LearnableVisualCentre(channels // 2)

    def forward(self, x: Tensor) -> Tensor:
        """Apply equation 1: cat(MLP(x), LVC(x))."""
        x = self.stem(x)
        return torch.cat([self.mlp(x), self.lvc(x)], 1)


class SpatialContext(nn.Module):
    """One level of the spatial context pyramid, SCP (Liu and others 2021). It starts as the identity."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gate = nn.Conv2d(channels, 1, 1)
        self.key = nn.Conv2d(channels, 1, 1, bias=False)
        self.value = nn.Linear(channels, channels)
        self.projection = nn.Linear(channels, channels)
        for parameter in self.projection.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        """Apply equation 4, with the residual and the gate that the paper's text describes.

        q[j] = p[j] + sigmoid(w_a p[j]) * w_o (sum over m of softmax over m of (w_k p[m]), times w_v p[m])
        """
        # The softmax weights sum to one, so w_v can follow the pooling, and runs once instead of at every pixel.
        pooled = (x.flatten(2) * self.key(x).flatten(2).softmax(2)).sum(2)
        context: Tensor = self.gate(x).sigmoid() * self.projection(self.value(pooled))[:, :, None, None]
        return x + context
