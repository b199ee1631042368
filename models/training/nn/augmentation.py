"""The random augmentations of the species and speckle papers."""

import math

import cv2
import numpy as np

from seedline.models.arrays import Array

_MAX_ROTATION_DEG = 30
_MAX_ZOOM = 0.2
_MAX_SHIFT_FRACTION = 0.1
_MIN_AREA_FRACTION = 0.8
_MAX_LOG_ASPECT = 0.1
# Brightness, contrast, saturation, and hue in radians. They are small, because a map encodes an absolute level.
_MAX_COLOR_JITTER = (0.02, 0.02, 0.05, 0.03)
_ERASE_PROBABILITY = 0.1
_ERASED_AREA_RANGE = (0.02, 0.08)
_LUMA_BGR = np.array([0.114, 0.587, 0.299])
_HUE_GENERATOR = np.cross(np.eye(3), np.full(3, 3**-0.5))  # times a small angle, it rotates about the grey axis


def augment_seed_crop(crop: Array, rng: np.random.Generator, *, preserve_size: bool) -> Array:
    """Rotate, zoom and shift `crop` as in the species paper, and flip it. `preserve_size` disables the zoom."""
    angle = math.radians(rng.uniform(-_MAX_ROTATION_DEG, _MAX_ROTATION_DEG))
    rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    zoom = 1 if preserve_size else 1 + rng.uniform(-_MAX_ZOOM, _MAX_ZOOM)
    linear = zoom * rotation * rng.choice((-1, 1), 2)
    return _warp_about_centre(crop, linear, rng.uniform(-_MAX_SHIFT_FRACTION, _MAX_SHIFT_FRACTION, 2))


def augment_speckle_map(crop: Array, rng: np.random.Generator) -> Array:
    """Apply the speckle paper's random resized crop, horizontal flip, colour jitter and random erasing."""
    aspect = math.exp(rng.uniform(-_MAX_LOG_ASPECT, _MAX_LOG_ASPECT))
    side_fractions = np.minimum(np.sqrt(rng.uniform(_MIN_AREA_FRACTION, 1) * np.array([aspect, 1 / aspect])), 1)
    shift = rng.uniform(-0.5, 0.5, 2) * (1 / side_fractions - 1)
    linear = np.diag((rng.choice((-1, 1)), 1) / side_fractions)
    augmented = _jitter_colors(_warp_about_centre(crop, linear, shift), rng)
    if rng.random() < _ERASE_PROBABILITY:
        size = np.ceil(math.sqrt(rng.uniform(*_ERASED_AREA_RANGE)) * np.array(crop.shape[:2])).astype(int)
        top, left = rng.integers(0, crop.shape[:2] - size, endpoint=True)
        augmented[top : top + size[0], left : left + size[1]] = 0
    return augmented


def _warp_about_centre(crop: Array, linear: Array, shift: Array) -> Array:
    """Apply the 2x2 matrix `linear`, then `shift`, which is a fraction of the crop's width and height."""
    size = np.array(crop.shape[1::-1])
    centre = (size - 1) / 2
    return cv2.warpAffine(crop, np.column_stack([linear, centre - linear @ centre + shift * size]), size.tolist())


def _jitter_colors(crop: Array, rng: np.random.Generator) -> Array:
    """Vary brightness, contrast, saturation and hue. All four are linear in BGRA, so they form one matrix."""
    brightness, contrast, saturation, hue = rng.uniform(-1, 1, 4) * _MAX_COLOR_JITTER
    means = np.array(cv2.mean(crop))
    matrix = np.eye(4)
    matrix[:3, :3] = (1 + contrast) * (np.eye(3) + saturation * (np.eye(3) - _LUMA_BGR) + hue * _HUE_GENERATOR)
    matrix[:3, 3] = -contrast * (_LUMA_BGR @ means[:3]) / max(means[3], 1)
    matrix[:3] *= 1 + brightness
    return cv2.transform(crop, matrix)
