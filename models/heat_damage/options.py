"""The heat-damage paper's defaults and alternatives, and the parsing and formatting of frequencies.

Every command imports this module, so it imports only the standard library.
"""

import math
import re
from enum import Enum

LOW_BAND_HZ = (1e6, 3e6)
HIGH_BAND_HZ = (3e6, 5e6)
EEMD_TRIAL_COUNT = 100
EEMD_NOISE_RATIO = 0.2


class SensorSelection(str, Enum):
    """The sensors whose files are read."""

    AUTO = "found"  # whichever file types the directories contain
    TRACES = "traces"
    IMAGES = "pictures"


class TraceFeatureSet(str, Enum):
    """The trace features that a model uses: the paper's four, or all eleven."""

    FOUR = "four"  # the paper's choice
    ALL = "all"


class TextureDescriptor(str, Enum):
    """The texture features that a model uses."""

    GLCM = "glcm"
    LBP = "lbp"
    TAMURA = "tamura"
    ALL = "all"

    @property
    def components(self) -> "list[TextureDescriptor]":
        """The single descriptors that this value stands for."""
        return (
            [descriptor for descriptor in TextureDescriptor if descriptor is not TextureDescriptor.ALL]
            if self is TextureDescriptor.ALL
            else [self]
        )


class FusionMode(str, Enum):
    """How the canonical variates of the two sensors are combined."""

    CONCAT = "concat"
    SUM = "sum"


class FusionClassifierType(str, Enum):
    """The classifier: a back-propagation network, an SVM, or an SVM tuned by particle swarm optimization."""

    BP = "bp"
    SVM = "svm"
    PSO_SVM = "pso-svm"


FrequencyBand = tuple[float, float]
SI_PREFIXES = {"p": 1e-12, "n": 1e-9, "u": 1e-6, "µ": 1e-6, "μ": 1e-6, "m": 1e-3, "": 1.0}
_FREQUENCY_PREFIXES = {"g": 1e9, "m": 1e6, "k": 1e3, "": 1.0}  # nothing here is measured in millihertz
_MIN_UPPER_EDGE_HZ = 100  # a lower value means that the unit was omitted
_FREQUENCY_PATTERN = r"(\d*[.,]?\d+(?:e[+-]?\d+)?) *([gmk]?)(hz|sa?/s|sps)?"


def parse_frequency(text: str) -> float:
    """Parse a frequency such as `100MHz`, `2.5 GSa/s` or `625000` into hertz, or raise ValueError."""
    if (
        not (match := re.fullmatch(_FREQUENCY_PATTERN, text.strip().lower()))
        or not 0 < _convert_to_hz(*match.groups()[:2]) < math.inf
    ):
        raise ValueError(f"'{text}' is not a positive frequency. Write it like 100MHz or 625000.")
    return _convert_to_hz(*match.groups()[:2])


def parse_band(text: str) -> FrequencyBand:
    """Parse a band such as `3-5MHz` or `500kHz-2MHz` into its edges in hertz, or raise ValueError."""
    if match := re.fullmatch(rf"{_FREQUENCY_PATTERN} *(?:-|\u2013|:|to) *{_FREQUENCY_PATTERN}", text.strip().lower()):
        low, prefix, unit, high, high_prefix, _ = match.groups()
        band = _convert_to_hz(low, prefix if prefix or unit else high_prefix), _convert_to_hz(high, high_prefix)
        if band[0] < band[1] < math.inf and band[1] >= _MIN_UPPER_EDGE_HZ:
            return band
    raise ValueError(
        f"'{text}' is not a frequency band. Write it from low to high with its unit, like 3-5MHz or 500kHz-2MHz."
    )


def _convert_to_hz(number: str, prefix: str) -> float:
    if re.fullmatch(r"[1-9]\d*,\d{3}", number):
        raise ValueError(f"the comma in '{number}' could mark decimals or thousands. Leave it out, or use a point.")
    return float(number.replace(",", ".")) * _FREQUENCY_PREFIXES[prefix]


def format_frequency(frequency_hz: float) -> str:
    """Format a frequency with an SI prefix, such as `100 MHz`."""
    prefix = next((prefix for prefix, multiplier in _FREQUENCY_PREFIXES.items() if frequency_hz >= multiplier), "")
    return f"{frequency_hz / _FREQUENCY_PREFIXES[prefix]:g} {prefix if prefix == 'k' else prefix.upper()}Hz"


def format_band(band: FrequencyBand) -> str:
    """Format a band as, for example, `3 MHz to 5 MHz`."""
    return f"{format_frequency(band[0])} to {format_frequency(band[1])}"
