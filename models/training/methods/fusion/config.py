"""The settings of the fusion method, and the reader of its data set. This module does not import scikit-learn."""

from collections.abc import Callable, Sequence
from pathlib import Path

from pydantic import Field

from seedline.models.heat_damage.dataset import KernelDataset, KernelSource, read_kernel_dataset
from seedline.models.heat_damage.options import (
    FusionClassifierType,
    FusionMode,
    SensorSelection,
    TextureDescriptor,
    TraceFeatureSet,
)
from seedline.models.heat_damage.trace_features import TraceAnalysisConfig
from seedline.models.training.configs import TrainingConfig


class FusionConfig(TrainingConfig):
    """The settings of the fusion method."""

    sensors: SensorSelection = SensorSelection.AUTO
    features: TraceFeatureSet = TraceFeatureSet.ALL
    texture: TextureDescriptor = TextureDescriptor.ALL
    fusion: FusionMode = FusionMode.CONCAT
    classifier: FusionClassifierType = FusionClassifierType.PSO_SVM
    sample_rate_hz: float | None = Field(default=None, gt=0, allow_inf_nan=False)  # for files that have none
    channel: str | None = None  # default: the first
    trace_analysis: TraceAnalysisConfig = TraceAnalysisConfig()  # has its own seed, for EEMD's noise


def read_dataset(
    directories: Sequence[Path], config: FusionConfig, progress: Callable[[str, float], None]
) -> KernelDataset:
    """Read and analyze the kernels in `directories`."""
    source = KernelSource(directories, config.sensors, config.sample_rate_hz, config.channel)
    return read_kernel_dataset(source, config.trace_analysis, progress)
