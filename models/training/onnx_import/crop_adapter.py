"""ONNX nodes that convert the line's crops to the framing of an external network's training images.

A crop is rotation-normalized and has no background. The network's images determine the seed's apparent size, its
orientation and the background color. Nodes in front of the network then render every crop in the same way.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from seedline.models.arrays import Array, ImageArray
from seedline.models.crop_format import CropFormat
from seedline.models.segmentation.cropping import extract_crops
from seedline.models.segmentation.still_image import segment_still_image
from seedline.models.training.graphs.editor import NodeBuilder
from seedline.models.training.onnx_import.network import ExternalNetwork
from seedline.models.training.onnx_import.preprocessing import InputPreprocessing

_MIN_MAIN_SEED_FRACTION = 0.7  # of the foreground area, for an image to count as showing one seed
_MEASUREMENT_CROP_PX = 128
_MAX_CROP_LENGTH_PX = 256
_CROP_MARGIN_FACTOR = 1.2


class SeedPose(NamedTuple):
    """The size, orientation and background color of the only seed in an image."""

    length_px: float
    width_px: float
    upright: float  # 1 if the seed is vertical in the image, and 0 if it is horizontal
    background: Array  # blue, green and red


@dataclass(frozen=True, slots=True)
class InputFraming:
    """The window of a crop that the network receives, with sizes in pixels of the crop.

    The window's length is `length`, multiplied by the seed's length if `follows_length`. Its width is `width`,
    multiplied by the seed's width if `follows_width` and by the window's length otherwise.
    """

    crop: CropFormat
    background: tuple[float, ...]
    upright: bool
    follows_length: bool
    length: float
    follows_width: bool
    width: float
    size_is_lost: bool  # the network was trained on true sizes, but the images have no scale


def measure_seed_pose(image: ImageArray) -> SeedPose | None:
    """Return the pose of the seed in `image`, or None unless it shows one seed on a background."""
    segmentation = segment_still_image(image)
    areas = segmentation.blobs["area"]
    if not len(areas) or areas.max() < _MIN_MAIN_SEED_FRACTION * areas.sum() or segmentation.labels.all():
        return None
    blob = segmentation.blobs[[int(areas.argmax())]]
    step = 1.5 * float(blob["length"][0]) / _MEASUREMENT_CROP_PX
    alpha = (
        extract_crops(segmentation, blob, CropFormat(_MEASUREMENT_CROP_PX, _MEASUREMENT_CROP_PX, step), 1.0)[0, ..., 3]
        / 255
    )
    background = np.broadcast_to(np.median(image[segmentation.labels == 0], axis=0), 3)
    length, width = (step * alpha.max(axis=axis).sum() for axis in (0, 1))
    return SeedPose(length, width, math.sin(blob["angle"][0]) ** 2, background)


def select_framing(
    poses: list[SeedPose],
    scale_factors: Array,
    input_size: tuple[int, int],
    photo_mm_per_px: float | None,
    *,
    is_color: bool,
) -> InputFraming:
    """Return the framing that best explains how the images' windows vary with their seeds' sizes."""
    lengths, widths, uprights, backgrounds = map(np.array, zip(*poses, strict=True))
    upright = bool(uprights.mean() > 0.5)
    heights_px, widths_px = (np.array(input_size) / scale_factors).T
    along, across = (heights_px, widths_px) if upright else (widths_px, heights_px)  # in pixels of the images
    depends_on_size = np.std(np.log(along)) < np.std(np.log(along / lengths))
    follows_length = not (depends_on_size and photo_mm_per_px)
    follows_width = bool(np.std(np.log(across / widths)) < np.std(np.log(across / along)))

    step = max(1 / np.median(scale_factors, axis=0).max(), _CROP_MARGIN_FACTOR * lengths.max() / _MAX_CROP_LENGTH_PX, 1)
    max_width = widths.max() if photo_mm_per_px else lengths.max() * (widths / lengths).max()
    length_px, width_px = (8 * math.ceil(_CROP_MARGIN_FACTOR * side / step / 8) for side in (lengths.max(), max_width))
    return InputFraming(
        CropFormat(length_px, width_px, photo_mm_per_px and float(step * photo_mm_per_px), is_color),
        tuple(np.median(backgrounds, axis=0).tolist()),
        upright,
        follows_length,
        float(np.median(along / (lengths if follows_length else step))),
        follows_width,
        float(np.median(across / (widths if follows_width else along))),
        bool(depends_on_size and not photo_mm_per_px),
    )


def build_crop_graph(network: ExternalNetwork, preprocessing: InputPreprocessing, framing: InputFraming) -> bytes:
    """Return the float graph of `network` with crops as its input.

    Resampling is done by two matrix products, which are fast in every runtime.
    """
    builder = _AdapterBuilder("framing/")
    (rows, columns, _) = framing.crop.shape
    sides = network.input_shape[1:][:: -1 if framing.upright else 1]  # across the seed, and along it
    matrix, offset = preprocessing.compute_color_transform(network.input_shape[0])
    background = np.array(framing.background) @ matrix
    pixels = builder("Cast", "crops", to=TensorProto.FLOAT)
    # Subtract the background, so that everything outside the crop is 0.
    seed = builder("Transpose", builder("MatMul", pixels, np.vstack([matrix, -background / 255])), perm=(0, 3, 1, 2))
    alpha = builder("Transpose", builder("MatMul", pixels, np.array([[0], [0], [0], [1 / 255]])), perm=(0, 3, 1, 2))

    length, centre = builder.measure_extent(builder("MaxPool", alpha, kernel_shape=(rows, 1)), columns)
    window = builder("Mul", length, framing.length) if framing.follows_length else builder("Identity", framing.length)
    seed = builder("MatMul", seed, builder.build_resampling_matrix(centre, window, columns, sides[1]))
    profile = builder("Transpose", builder("MaxPool", alpha, kernel_shape=(1, columns)), perm=(0, 1, 3, 2))
    width, centre = builder.measure_extent(profile, rows)
    window = builder("Mul", width if framing.follows_width else window, framing.width)
    seed = builder(
        "MatMul",
        builder("Transpose", seed, perm=(0, 1, 3, 2)),
        builder.build_resampling_matrix(centre, window, rows, sides[0]),
    )
    if not framing.upright:
        seed = builder("Transpose", seed, perm=(0, 1, 3, 2))
    builder("Add", seed, (background + offset).reshape(-1, 1, 1), result="pixels")

    model = onnx.ModelProto()
    model.CopyFrom(network.model)
    model.graph.input[0].CopyFrom(
        helper.make_tensor_value_info("crops", TensorProto.UINT8, ["seeds", rows, columns, 4])
    )
    model.graph.ClearField("node")
    model.graph.node.extend([*builder.nodes, *network.model.graph.node])
    model.graph.initializer.extend(builder.constants)
    return bytes(model.SerializeToString())


class _AdapterBuilder(NodeBuilder):
    def measure_extent(self, profile: str, pixel_count: int) -> tuple[str, str]:
        """Add nodes for the seed's length and centre, from its alpha `profile` along one axis."""
        length = self("Add", self("MatMul", profile, np.ones((pixel_count, 1))), 1e-3)
        return length, self("Div", self("MatMul", profile, np.arange(pixel_count, dtype=float)[:, None]), length)

    def build_resampling_matrix(self, centre: str, window: str, pixel_count: int, sample_count: int) -> str:
        """Add nodes for the weight of each pixel in each of `sample_count` samples that span `window`."""
        positions = self("Add", centre, self("Mul", window, (np.arange(sample_count) + 0.5) / sample_count - 0.5))
        # The number of pixels that each sample averages.
        stride = self("Max", self("Mul", window, 1 / sample_count), 1.0)
        distance = self("Abs", self("Sub", positions, np.arange(pixel_count, dtype=float)[:, None]))
        overlap = self("Sub", self("Add", self("Mul", stride, 0.5), 0.5), distance)
        return self("Div", self("Clip", overlap, 0.0, 1.0), stride)
