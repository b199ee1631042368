"""Fitting a photometric correction to the appearance of seeds."""

import math
from typing import NamedTuple

import numpy as np

from seedline.models.adaptation.appearance import CONTRAST
from seedline.models.adaptation.correction import PhotometricCorrection
from seedline.models.arrays import Array

EXPOSURE_LIMITS = (0.4, 2.0)
GAMMA_LIMITS = (0.4, 2.8)
MAX_CHANNEL_RATIO = 1.35  # between one channel's gain and the exposure
_FALL_OFF_DEGREE = 4
_MIN_FALL_OFF_SEED_COUNT = 100
_MAX_FALL_OFF_RESIDUAL = 0.4  # a larger residual is a defect, and is clipped
# Lots of one class differ by about this much, in logarithms. A smaller difference is not attributed to the camera.
_LOT_EXPOSURE_SPREAD = 0.02
_LOT_BALANCE_SPREAD = 0.01
_LOT_GAMMA_SPREAD = 0.15
_MEDIAN_ERROR_FACTOR = 1.25 * 1.48  # from the median absolute deviation to the standard error of a median
_DIGITS = 3


class CorrectionFit(NamedTuple):
    """A correction within the limits, and a description of the limit that the data exceeded, if any."""

    correction: PhotometricCorrection
    exceeded_limit: str | None


def fit_correction(features: Array, references: Array, positions: Array | None = None) -> CorrectionFit:
    """Fit the camera that turns `references` into `features`, which have one row of `measure_appearance` per seed.

    Medians make the fit insensitive to defects and to wrong labels. With `positions`, from -1 to 1 across the belt, the
    fall-off is fitted too.
    """
    contrast_residuals = features[:, CONTRAST] - references[:, CONTRAST]
    gamma = math.exp(_estimate_offset(contrast_residuals, _LOT_GAMMA_SPREAD))
    bounded_gamma = round(float(np.clip(gamma, *GAMMA_LIMITS)), _DIGITS - 1)
    residuals = features[:, :CONTRAST] / bounded_gamma - references[:, :CONTRAST]
    luminance = residuals.mean(axis=1)
    log_balance = np.array([_estimate_offset(column - luminance, _LOT_BALANCE_SPREAD) for column in residuals.T])
    fall_off: tuple[float, ...] = ()
    if positions is not None and len(positions) >= _MIN_FALL_OFF_SEED_COUNT:
        fall_off = _fit_fall_off(luminance, positions)
        luminance = luminance - PhotometricCorrection(fall_off=fall_off).compute_log_fall_off(positions)
    exposure = math.exp(_estimate_offset(luminance, _LOT_EXPOSURE_SPREAD))
    balance = np.exp(log_balance)
    bounded_balance = balance.clip(1 / MAX_CHANNEL_RATIO, MAX_CHANNEL_RATIO)
    blue, green, red = (np.clip(exposure, *EXPOSURE_LIMITS) * bounded_balance).round(_DIGITS).tolist()
    exceeded_limit = None
    if not EXPOSURE_LIMITS[0] <= exposure <= EXPOSURE_LIMITS[1]:
        exceeded_limit = f"an exposure of {exposure:.2f} times that of the training images"
    elif not GAMMA_LIMITS[0] <= gamma <= GAMMA_LIMITS[1]:
        exceeded_limit = f"{gamma:.1f} times the contrast of the training images"
    elif (balance != bounded_balance).any():
        exceeded_limit = "a white balance of red {2:.2f}, green {1:.2f} and blue {0:.2f}".format(*balance)
    return CorrectionFit(PhotometricCorrection((blue, green, red), bounded_gamma, fall_off), exceeded_limit)


def _estimate_offset(residuals: Array, lot_spread: float) -> float:
    """Return the median of `residuals`, shrunk toward 0 by `lot_spread` and by its own standard error."""
    middle = len(residuals) // 2
    median = np.partition(residuals, middle)[middle]
    deviation = np.partition(np.abs(residuals - median), middle)[middle]
    standard_error = _MEDIAN_ERROR_FACTOR * deviation / math.sqrt(len(residuals))
    return float(_shrink_estimates(median, lot_spread**2 + standard_error**2))


def _shrink_estimates(estimates: Array, noise_variances: Array | float) -> Array:
    """Threshold `estimates` continuously: one within its noise becomes 0, and a large one is unchanged."""
    noise_ratios = noise_variances / np.maximum(estimates**2, 1e-12)
    return np.asarray(estimates * np.maximum(1 - noise_ratios**2, 0))


def _fit_fall_off(residuals: Array, positions: Array) -> tuple[float, ...]:
    """Regress `residuals` on `positions`, and keep the coefficients that exceed 2.5 standard errors."""
    basis = np.polynomial.legendre.legvander(positions, _FALL_OFF_DEGREE)
    targets = (residuals - np.median(residuals)).clip(-_MAX_FALL_OFF_RESIDUAL, _MAX_FALL_OFF_RESIDUAL)
    # The ridge keeps the curve flat over lanes that receive no seed.
    covariance = np.linalg.inv(basis.T @ basis + np.eye(_FALL_OFF_DEGREE + 1))
    coefficients = covariance @ (basis.T @ targets)
    variances = np.var(targets - basis @ coefficients) * covariance.diagonal()
    fall_off = _shrink_estimates(coefficients, 2.5**2 * variances)[1:].round(_DIGITS) + 0.0
    return tuple(fall_off.tolist()) if fall_off.any() else ()
