"""The choices that the compact method derives from a data set: the crop format, the network and the augmentation."""

import math
from dataclasses import replace

import cv2
import numpy as np

from seedline.models.arrays import Array
from seedline.models.crop_format import CropFormat
from seedline.models.training.belt_rendering import RenderedViews
from seedline.models.training.dataset import ImageDataset
from seedline.models.training.model_builder import compute_crop_size, fit_crop_format
from seedline.models.training.nn.crop_augmentation import CropAugmentation

_CROP_AREA_PX = 4500
_MIN_LARGE_SEED_AREA_MM2 = 24.0  # above rice and wheat, and below soybean, maize and peanut
_TIGHT_CROP_PERCENTILE = 90  # of the largest class
_TIGHT_CROP_MARGIN_FACTOR = 1.04

# The error that remains after a camera's exposure, white balance and response have been corrected.
_CAMERA_AUGMENTATION = CropAugmentation(log_gain_std=0.03, log_channel_gain_std=0.015, log_gamma_std=0.08)
# The assumed variation between lots, as a multiple of that within a class, up to a limit that keeps defects visible.
_LOT_VARIATION_FACTOR = 1.6
_MAX_LOT_LOG_STD = 0.1  # of the size, and of the green channel
_MAX_ROUND_ASPECT_RATIO = 1.35  # the long axis of a rounder seed is nearly arbitrary
_MAX_MEASURED_VIEWS = 3000
_OUTLIER_LIMIT_MADS = 4.5  # three standard deviations, in median absolute deviations


def has_large_seeds(dataset: ImageDataset) -> bool:
    """Return whether the seeds are known to be large. A line carries fewer of those, so each may take more time."""
    median_area_px = np.median([cutout.area_px for cutout in dataset.cutouts])
    return bool(dataset.mm_per_px and median_area_px * dataset.mm_per_px**2 >= _MIN_LARGE_SEED_AREA_MM2)


def has_variety_classes(dataset: ImageDataset) -> bool:
    """Return whether the classes differ in their proportions, as varieties and species do but defects do not."""
    sizes = _get_seed_sizes(dataset)
    class_medians, residuals = _split_by_class(np.log(sizes[:, 0] / sizes[:, 1]), dataset.labels)
    return bool(class_medians.std() > residuals.std())


def choose_crop_format(dataset: ImageDataset) -> CropFormat:
    """Return a format with the seeds' aspect ratio, about `_CROP_AREA_PX` pixels, and sides that are multiples of 8.

    Large seeds lose detail at that size, so their crop is tight: it cuts off the rim of the largest few.
    """
    if not dataset.mm_per_px or not has_large_seeds(dataset):
        return fit_crop_format(dataset, *_choose_crop_sides(*compute_crop_size(dataset)))
    sizes = _get_seed_sizes(dataset)
    class_sizes = [
        np.percentile(sizes[dataset.labels == label], _TIGHT_CROP_PERCENTILE, axis=0)
        for label in np.unique(dataset.labels)
    ]
    length, width = _TIGHT_CROP_MARGIN_FACTOR * np.max(class_sizes, axis=0)
    length_px, width_px = _choose_crop_sides(length, width)
    mm_per_px = dataset.mm_per_px * math.sqrt(length * width / (length_px * width_px))
    return CropFormat(length_px, width_px, float(f"{mm_per_px:.3g}"), dataset.is_color)


def fit_augmentation(dataset: ImageDataset, views: RenderedViews) -> CropAugmentation:
    """Return the augmentation for `views` of `dataset`.

    The size and colour of a variety are traits, and are preserved. Those of a class of defects partly identify the lot
    that was photographed, so both are varied in proportion to their spread within a class.
    """
    views = views.select_rows(slice(_MAX_MEASURED_VIEWS))
    channel_sums = np.array([cv2.sumElems(crop) for crop in views.crops]) + 1
    mean_colors = 255 * channel_sums[:, :3] / channel_sums[:, 3:]
    sizes = _get_seed_sizes(dataset)
    is_round = np.median(sizes[:, 0] / sizes[:, 1]) <= _MAX_ROUND_ASPECT_RATIO
    augmentation = replace(
        _CAMERA_AUGMENTATION, gamma_pivot_level=float(mean_colors.mean()), rotation_std_rad=math.pi if is_round else 0
    )
    if has_variety_classes(dataset):
        return augmentation
    features = np.log(np.column_stack([mean_colors, np.sqrt(channel_sums[:, 3])]))
    residuals = _split_by_class(features, dataset.labels[views.seed_index])[1]
    covariance = np.cov(residuals.T)
    _, green_std, _, size_std = np.sqrt(np.diag(covariance)).tolist()
    color_covariance = covariance[:3, :3] * min(_LOT_VARIATION_FACTOR, _MAX_LOT_LOG_STD / max(green_std, 1e-6)) ** 2
    return replace(
        augmentation,
        deformation_std=0.05,
        rotation_std_rad=math.pi if is_round else 0.1,
        log_channel_gain_std=0.03,
        refocus_probability=0.5,
        log_color_covariance=tuple(map(tuple, color_covariance.tolist())),
        log_size_std=min(_LOT_VARIATION_FACTOR * size_std, _MAX_LOT_LOG_STD),
    )


def _choose_crop_sides(length: float, width: float) -> tuple[int, int]:
    """Return the length and width in pixels of a crop with the proportions of `length` and `width`."""
    width_px = max(8 * round(math.sqrt(_CROP_AREA_PX * width / length) / 8), 24)
    return 8 * round(_CROP_AREA_PX / width_px / 8), width_px


def _get_seed_sizes(dataset: ImageDataset) -> Array:
    return np.array([(cutout.length_px, cutout.width_px) for cutout in dataset.cutouts])


def _split_by_class(values: Array, labels: Array) -> tuple[Array, Array]:
    """Return each class's median of `values`, and each row's difference from its class's, with outliers clipped."""
    classes, class_indices = np.unique(labels, return_inverse=True)
    medians = np.array([np.median(values[labels == label], axis=0) for label in classes])
    residuals = values - medians[class_indices]
    limits = _OUTLIER_LIMIT_MADS * np.median(np.abs(residuals), axis=0)
    return medians, residuals.clip(-limits, limits)
