"""YOLO-SGD: YOLOv7-l with involution in its stem, EVC after its backbone and SCP after its neck."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from seedline.models.training.methods.germination.yolo_blocks import (
    DownsampleBlock,
    ElanBlock,
    PyramidPooling,
    RepConvBlock,
    build_conv_block,
)
from seedline.models.training.methods.germination.yolo_sgd_modules import (
    ExplicitVisualCentre,
    Involution,
    SpatialContext,
)

ChannelScaler = Callable[[int], int]  # maps a channel count of the full-size network to this network's


class YoloSgd(nn.Module):
    """The YOLO-SGD detector.

    `width` multiplies the channel counts. `depth` multiplies the length of the convolution chains, in steps of 0.5.
    `involution`, `evc` and `scp` enable the three modules that the paper adds to YOLOv7.
    """

    def __init__(
        self,
        out_channels: int,
        width: float = 1.0,
        depth: float = 1.0,
        *,
        involution: bool = True,
        evc: bool = True,
        scp: bool = True,
    ) -> None:
        super().__init__()

        def scale_channels(channels: int) -> int:
            return max(round(channels * width / 8), 1) * 8

        chain_length = 2 * max(round(2 * depth), 1)
        level_channels = [scale_channels(channels) for channels in (128, 256, 512)]
        self.backbone = _Backbone(scale_channels, chain_length, involution=involution)
        self.evc = ExplicitVisualCentre(scale_channels(1024)) if evc else nn.Identity()
        self.neck = _Neck(scale_channels, chain_length)
        self.output_blocks = nn.ModuleList(
            nn.Sequential(SpatialContext(channels) if scp else nn.Identity(), RepConvBlock(channels, 2 * channels))
            for channels in level_channels
        )
        self.heads = nn.ModuleList(nn.Conv2d(2 * channels, out_channels, 1) for channels in level_channels)

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return maps of logits at strides 8, 16 and 32. The height and width of `x` must be multiples of 32."""
        fine, middle, coarse = self.backbone(x)
        levels = self.neck(fine, middle, self.evc(coarse))
        return [head(block(level)) for level, block, head in zip(levels, self.output_blocks, self.heads, strict=True)]


class _Backbone(nn.Module):
    def __init__(self, scale: ChannelScaler, chain_length: int, *, involution: bool) -> None:
        super().__init__()

        def build_elan(in_channels: int, hidden_channels: int, out_channels: int) -> ElanBlock:
            return ElanBlock(
                scale(in_channels),
                scale(out_channels),
                branch_channels=scale(hidden_channels),
                chain_channels=scale(hidden_channels),
                chain_length=chain_length,
                tap_interval=2,
            )

        def build_stage(in_channels: int, hidden_channels: int, out_channels: int) -> nn.Sequential:
            downsample = DownsampleBlock(scale(in_channels), scale(in_channels))
            return nn.Sequential(downsample, build_elan(in_channels, hidden_channels, out_channels))

        self.stem = nn.Sequential(
            build_conv_block(3, scale(32), 3),
            # Involution cannot change the number of channels, so a pointwise convolution follows it.
            nn.Sequential(Involution(scale(32), stride=2), build_conv_block(scale(32), scale(64)))
            if involution
            else build_conv_block(scale(32), scale(64), 3, 2),
            build_conv_block(scale(64), scale(64), 3),
            build_conv_block(scale(64), scale(128), 3, 2),
            build_elan(128, 64, 256),
        )
        self.fine = build_stage(256, 128, 512)
        self.middle = build_stage(512, 256, 1024)
        self.coarse = build_stage(1024, 256, 1024)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fine = self.fine(self.stem(x))
        middle = self.middle(fine)
        return fine, middle, self.coarse(middle)


class _Neck(nn.Module):
    """Path aggregation: top-down from the coarse map to the fine one, and then bottom-up."""

    def __init__(self, scale: ChannelScaler, chain_length: int) -> None:
        super().__init__()

        def build_elan(channels: int) -> ElanBlock:
            """Return a block that fuses two concatenated maps of `channels` each."""
            return ElanBlock(
                2 * scale(channels),
                scale(channels),
                branch_channels=scale(channels),
                chain_channels=scale(channels // 2),
                chain_length=chain_length,
                tap_interval=1,
            )

        def build_upsample(in_channels: int, out_channels: int) -> nn.Sequential:
            return nn.Sequential(build_conv_block(scale(in_channels), scale(out_channels)), nn.Upsample(scale_factor=2))

        self.pyramid = PyramidPooling(scale(1024), scale(512))
        self.middle_lateral = build_conv_block(scale(1024), scale(256))
        self.fine_lateral = build_conv_block(scale(512), scale(128))
        self.coarse_upsample = build_upsample(512, 256)
        self.middle_upsample = build_upsample(256, 128)
        self.top_down_middle = build_elan(256)
        self.top_down_fine = build_elan(128)
        self.fine_downsample = DownsampleBlock(scale(128), scale(256))
        self.middle_downsample = DownsampleBlock(scale(256), scale(512))
        self.bottom_up_middle = build_elan(256)
        self.bottom_up_coarse = build_elan(512)

    def forward(self, fine: Tensor, middle: Tensor, coarse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        coarse = self.pyramid(coarse)
        middle = self.top_down_middle(torch.cat([self.middle_lateral(middle), self.coarse_upsample(coarse)], 1))
        fine = self.top_down_fine(torch.cat([self.fine_lateral(fine), self.middle_upsample(middle)], 1))
        middle = self.bottom_up_middle(torch.cat([self.fine_downsample(fine), middle], 1))
        return fine, middle, self.bottom_up_coarse(torch.cat([self.middle_downsample(middle), coarse], 1))
