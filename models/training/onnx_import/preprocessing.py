"""The preprocessing that an external network was trained with, and a check of the user's options against it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import cv2
import numpy as np
from scipy.optimize import linear_sum_assignment

from seedline.models.arrays import Array, ImageArray
from seedline.models.training.onnx_import.network import ExternalNetwork

ResizeMode = Literal["stretch", "pad", "crop"]
_BGR_TO_GREY_WEIGHTS = (0.114, 0.587, 0.299)
_COMMON_NORMALIZATIONS = (  # mean, std and divisor of: plain scaling, Keras, torchvision, Inception and Caffe
    ((0.0,), (1.0,), 255.0),
    ((0.0,), (1.0,), 1.0),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 255.0),
    ((0.5,), (0.5,), 255.0),
    ((103.939, 116.779, 123.68), (1.0,), 1.0),
)
_MIN_SUGGESTED_ACCURACY = 0.8
_MIN_ACCURACY_GAIN = 0.15
_MIN_GAINED_IMAGE_COUNT = 5


@dataclass(frozen=True, slots=True)
class InputPreprocessing:
    """A network's input transform: resize by `fit`, then (pixel / divisor - mean) / std.

    `mean` and `std` are in the network's channel order. The field names are stored in the model's provenance.
    """

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    divisor: float = 255.0
    bgr: bool = False
    fit: ResizeMode = "stretch"

    def compute_color_transform(self, channel_count: int) -> tuple[Array, Array]:
        """Return the matrix and the offset that map BGR pixels to the network's channels."""
        channel_matrix = (
            np.array([_BGR_TO_GREY_WEIGHTS]).T if channel_count == 1 else np.eye(3)[:: 1 if self.bgr else -1]
        )
        return channel_matrix / self.divisor / self.std, -np.broadcast_to(np.divide(self.mean, self.std), channel_count)

    def compute_scale_factors(self, image: ImageArray, size: tuple[int, int]) -> Array:
        """Return the vertical and horizontal factors by which `image` is scaled to the input `size`."""
        scale_factors = np.divide(size, image.shape[:2])
        return (
            scale_factors
            if self.fit == "stretch"
            else np.full(2, scale_factors.min() if self.fit == "pad" else scale_factors.max())
        )

    def resize_image(self, image: ImageArray, size: tuple[int, int]) -> ImageArray:
        """Stretch, pad or crop `image` to `size`, and return it with three channels."""
        rows, columns = (
            np.maximum(np.rint(self.compute_scale_factors(image, size) * image.shape[:2]), 1).astype(int).tolist()
        )
        resized = cv2.resize(
            image, (columns, rows), interpolation=cv2.INTER_AREA if rows < len(image) else cv2.INTER_LINEAR
        )
        shift = np.array([[1.0, 0, (size[1] - columns) // 2], [0, 1, (size[0] - rows) // 2]])
        centred = cv2.warpAffine(resized, shift, size[::-1], borderMode=cv2.BORDER_REPLICATE)
        return np.broadcast_to(np.atleast_3d(centred), (*size, 3))

    @property
    def cli_options(self) -> str:
        """The options of `seedline export` that select this normalization."""
        mean, std = (",".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        bgr_flag = " --bgr" if self.bgr else ""
        return f"--divisor {self.divisor:g} --mean {mean} --std {std}{bgr_flag}"


def predict_labels(network: ExternalNetwork, preprocessing: InputPreprocessing, resized_images: Array) -> Array:
    """Return the network's predicted class index for each of `resized_images`."""
    matrix, offset = preprocessing.compute_color_transform(network.input_shape[0])
    return np.asarray(network.compute_logits((resized_images @ matrix + offset).transpose(0, 3, 1, 2)).argmax(axis=1))


def suggest_options(
    network: ExternalNetwork,
    user_preprocessing: InputPreprocessing,
    resized_images: Array,
    labels: Array,
    classes: Sequence[str],
) -> tuple[str, float] | None:
    """Return common options that make the network clearly more accurate, and that accuracy, or None."""
    user_accuracy = np.mean(predict_labels(network, user_preprocessing, resized_images) == labels)
    required_accuracy = max(
        user_accuracy + max(_MIN_ACCURACY_GAIN, _MIN_GAINED_IMAGE_COUNT / len(labels)), _MIN_SUGGESTED_ACCURACY
    )
    if required_accuracy > 1:
        return None
    candidates = [
        replace(user_preprocessing, mean=mean, std=std, divisor=divisor, bgr=bgr)
        for mean, std, divisor in _COMMON_NORMALIZATIONS
        for bgr in ((False, True) if network.input_shape[0] > 1 else (False,))
        if len(mean) <= network.input_shape[0]
    ]
    results = []
    for preprocessing in (user_preprocessing, *candidates):
        confusion = np.zeros((len(classes), len(classes)))
        np.add.at(confusion, (predict_labels(network, preprocessing, resized_images), labels), 1 / len(labels))
        outputs, order = linear_sum_assignment(confusion, maximize=True)
        classes_option = "" if (order == outputs).all() else f" --classes {','.join(classes[index] for index in order)}"
        results.append((preprocessing.cli_options + classes_option, float(confusion[outputs, order].sum())))
    best = max(results, key=lambda option: option[1])
    return best if best[1] >= required_accuracy else None
