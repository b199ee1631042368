"""The model card of a fusion model, which classifies maize kernels by ultrasound trace, infrared image or both.

A field's alias is its key in the model file.
"""

from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

from seedline.models.arrays import Array
from seedline.models.heat_damage.options import TextureDescriptor, TraceFeatureSet
from seedline.models.heat_damage.texture_features import compute_texture_features
from seedline.models.heat_damage.trace import MAX_SAMPLE_COUNT, MIN_SAMPLE_COUNT
from seedline.models.heat_damage.trace_features import PAPER_FEATURE_NAMES, TraceAnalysisConfig, TraceFeatures
from seedline.models.model_file import ModelCard


class TraceFormat(BaseModel):
    """The time base of the training traces, and how features are computed from a trace."""

    model_config = ConfigDict(extra="forbid", frozen=True, populate_by_name=True)

    sample_rate_hz: PositiveFloat
    sample_count: Annotated[int, Field(alias="samples", ge=MIN_SAMPLE_COUNT, le=MAX_SAMPLE_COUNT)]
    start_s: float  # from the trigger
    min_peak_to_peak_v: Annotated[float, Field(alias="faintest_v")]  # the minimum peak-to-peak voltage in training
    channel: str | None = None  # in the training files
    analysis_config: Annotated[TraceAnalysisConfig, Field(alias="method")]
    feature_set: Annotated[TraceFeatureSet, Field(alias="features")]


class InfraredImageFormat(BaseModel):
    """How texture features are computed from an infrared image."""

    model_config = ConfigDict(extra="forbid", frozen=True, populate_by_name=True)

    texture: TextureDescriptor
    # The median area of a kernel. None if the model was trained on full images (close-ups).
    kernel_area_px: Annotated[PositiveFloat | None, Field(alias="kernel_px")]


class FusionCard(ModelCard):
    """The card of a fusion model. The format of a sensor that the model does not use is None."""

    model_config = ConfigDict(extra="forbid")

    kind: Literal["fusion"] = "fusion"
    trace: TraceFormat | None
    image: Annotated[InfraredImageFormat | None, Field(alias="picture")]

    def accepts_inputs(self, samples: Array) -> bool:
        """Return whether `samples` is a batch of float32 feature rows and the model uses at least one sensor."""
        return samples.dtype == np.float32 and samples.ndim == 2 and bool(self.trace or self.image)

    def build_input_row(self, features: TraceFeatures | None, patch: Array | None) -> Array:
        """Return the graph's input for one kernel: its trace features, then the texture features of `patch`."""
        parts = []
        if self.trace and features:
            parts.append(compute_trace_row(features, self.trace.feature_set))
        if self.image and patch is not None:
            parts.append(compute_texture_features(patch, self.image.texture))
        return np.concatenate(parts).astype(np.float32)


def compute_trace_row(features: TraceFeatures, feature_set: TraceFeatureSet) -> Array:
    """Return the logarithms of the features in `feature_set`.

    Logarithms are used because the features span twenty orders of magnitude, and attenuation is multiplicative.
    """
    floor_v2s = 1e-4 * (features.high_band_energy_v2s + features.low_band_energy_v2s) + 1e-30
    floored = features._replace(
        high_band_energy_v2s=features.high_band_energy_v2s + floor_v2s,
        low_band_energy_v2s=features.low_band_energy_v2s + floor_v2s,
        frequency_std_hz=features.frequency_std_hz + 1e-4 * features.centroid_hz,
    )
    return np.log(
        [getattr(floored, name) for name in PAPER_FEATURE_NAMES] if feature_set is TraceFeatureSet.FOUR else floored
    )
