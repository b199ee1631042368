"""The random changes of pose, size, colour and focus that the compact network's training applies to each batch."""

from dataclasses import dataclass

import cv2
import numpy as np

from seedline.models.arrays import Array

_GREY_CROP_FRACTION = 0.1  # so that the model also works with a mono camera
_LEVELS = np.arange(256, dtype=np.float32)[None, :, None]
_UNSHARP_AMOUNT_RANGE = (-0.6, 1.0)  # a negative amount blurs


@dataclass(frozen=True, slots=True)
class CropAugmentation:
    """The strength of each random change. The defaults are mild enough for inputs that encode an absolute level."""

    deformation_std: float = 0.025  # of the entries of a linear map, which is applied to half of the crops
    rotation_std_rad: float = 0.0
    log_gain_std: float = 0.02
    log_channel_gain_std: float = 0.007
    log_gamma_std: float = 0.0
    gamma_pivot_level: float = 128.0  # the level that a change of gamma preserves
    refocus_probability: float = 0.0  # that a crop is sharpened or blurred
    log_color_covariance: tuple[tuple[float, ...], ...] = ((0.0,) * 3,) * 3  # of further BGR log gains
    log_size_std: float = 0.0

    def augment_batch(self, crops: Array, rng: np.random.Generator) -> Array:
        """Return a randomly changed copy of the uint8 `crops`, in which the first tenth is grey."""
        row_count, column_count = crops.shape[1:3]
        grey_count = round(_GREY_CROP_FRACTION * len(crops))
        matrices = self._sample_affine_matrices(len(crops), np.array([column_count, row_count]), rng)
        tables = self._sample_lookup_tables(len(crops), grey_count, rng)
        is_refocused = rng.random(len(crops)) < self.refocus_probability
        unsharp_amounts = rng.uniform(*_UNSHARP_AMOUNT_RANGE, len(crops)) * is_refocused
        augmented = np.empty_like(crops)
        for index, amount in enumerate(unsharp_amounts):
            crop = cv2.warpAffine(crops[index], matrices[index], (column_count, row_count))
            if index < grey_count:
                crop[..., :3] = cv2.cvtColor(crop, cv2.COLOR_BGRA2GRAY)[..., None]
            if amount:
                crop = cv2.addWeighted(crop, 1 + amount, cv2.GaussianBlur(crop, (3, 3), 0), -amount, 0)
            augmented[index] = cv2.LUT(crop, tables[index, None])
        return augmented

    def _sample_affine_matrices(self, count: int, size_px: Array, rng: np.random.Generator) -> Array:
        """Return `count` 2x3 matrices, each of which deforms, flips, scales, rotates and shifts a crop."""
        is_deformed = rng.random((count, 1, 1)) < 0.5
        linear = np.eye(2) + rng.normal(0, self.deformation_std, (count, 2, 2)) * is_deformed
        linear *= rng.choice((-1, 1), (count, 2, 1))
        linear *= np.exp(rng.normal(0, self.log_size_std, (count, 1, 1)))
        angles = rng.normal(0, self.rotation_std_rad, count)
        rotations = np.column_stack([np.cos(angles), -np.sin(angles), np.sin(angles), np.cos(angles)])
        linear = rotations.reshape(count, 2, 2) @ linear
        centre = (size_px - 1) / 2
        max_shift_px = size_px // 32
        return np.dstack([linear, centre - linear @ centre + rng.integers(-max_shift_px, max_shift_px + 1, (count, 2))])

    def _sample_lookup_tables(self, count: int, grey_count: int, rng: np.random.Generator) -> Array:
        """Return `count` BGRA tables, each of which applies a gamma and a gain per colour, and clips at white."""
        covariance = np.array(self.log_color_covariance) + 1e-12 * np.eye(3)
        log_gains = rng.multivariate_normal(np.zeros(3), covariance, count, method="cholesky")
        log_gains += rng.normal(0, self.log_gain_std, (count, 1)) + rng.normal(0, self.log_channel_gain_std, (count, 3))
        log_gains[:grey_count] = log_gains[:grey_count, 1:2]
        gammas = np.exp(rng.normal(0, self.log_gamma_std, (count, 1, 1)))
        levels = self.gamma_pivot_level * (_LEVELS / self.gamma_pivot_level) ** gammas * np.exp(log_gains)[:, None]
        tables = np.empty((count, 256, 4), np.uint8)
        tables[..., :3] = levels.round().clip(max=255)
        tables[..., 3] = np.arange(256)
        return tables


MILD_AUGMENTATION = CropAugmentation()
