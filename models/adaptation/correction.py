"""The photometric correction: how a camera differs from the training images.

This module does not import NumPy, because the gateway process receives corrections in the machine's status.
"""

import math
from typing import TYPE_CHECKING, NamedTuple, TypeVar

if TYPE_CHECKING:
    from seedline.models.arrays import Array

PositionT = TypeVar("PositionT", float, "Array")

MAX_LOG_FALL_OFF = 0.5
_MAX_LOT_DISTANCE = 0.12
_GAMMA_WEIGHT = 1 / 3  # contrast varies about three times as much between lots as brightness does


class PhotometricCorrection(NamedTuple):
    """A camera that outputs `(gain * level) ** gamma` where the training images have `level`, as fractions of white."""

    gains_bgr: tuple[float, float, float] = (1.0, 1.0, 1.0)
    gamma: float = 1.0
    # The logarithm of a further gain across the belt, as the coefficients of Legendre polynomials from degree 1 up.
    fall_off: tuple[float, ...] = ()

    @property
    def exposure(self) -> float:
        """The geometric mean of the gains."""
        return float(math.prod(self.gains_bgr) ** (1 / 3))

    def compute_distance(self, other: "PhotometricCorrection") -> float:
        """Return the largest difference from `other` in the logarithm of a gain, or its equivalent in gamma."""
        ratios = (gain / other_gain for gain, other_gain in zip(self.gains_bgr, other.gains_bgr, strict=True))
        return max(*(abs(math.log(ratio)) for ratio in ratios), _GAMMA_WEIGHT * abs(math.log(self.gamma / other.gamma)))

    def is_near(self, other: "PhotometricCorrection") -> bool:
        """Return whether two lots under one camera could differ as much as this and `other` do."""
        return self.compute_distance(other) <= _MAX_LOT_DISTANCE

    def compute_log_fall_off(self, positions: PositionT) -> PositionT:
        """Return the logarithm of the gain at `positions`, which run from -1 to 1 across the belt."""
        total = 0 * positions
        previous = 1 + total
        current = positions
        for degree, coefficient in enumerate(self.fall_off, 1):
            total = total + coefficient * current
            following = ((2 * degree + 1) * positions * current - degree * previous) / (degree + 1)  # Bonnet's formula
            previous = current
            current = following
        return total

    def format_summary(self) -> str:
        """Describe the camera relative to the training images, in one line."""
        if self == NO_CORRECTION:
            return "none"
        blue, green, red = (gain / self.exposure for gain in self.gains_bgr)
        parts = [f"exposure {self.exposure:.2f}"]
        if max(blue, green, red) > 1.01:
            parts.append(f"red {red:.2f}, green {green:.2f}, blue {blue:.2f}")
        if self.gamma != 1:
            parts.append(f"gamma {self.gamma:.2f}")
        log_gains = [self.compute_log_fall_off(tenth / 10) for tenth in range(-9, 10)]
        if (fall_off := 1 - math.exp(min(log_gains) - max(log_gains))) > 0.01:
            parts.append(f"fall-off {fall_off:.0%}")
        return "; ".join(parts)

    def to_json(self) -> dict[str, object]:
        """Return the object that `--json` outputs and the records contain."""
        return {"gains_bgr": list(self.gains_bgr), "gamma": self.gamma, "fall_off": list(self.fall_off)}


NO_CORRECTION = PhotometricCorrection()
