"""Labelled kernel files as the inputs of a fusion model, for `seedline evaluate`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from seedline.models.arrays import Array, ImageArray
from seedline.models.errors import InputError
from seedline.models.heat_damage.card import FusionCard
from seedline.models.heat_damage.dataset import (
    SAMPLE_COUNT_TOLERANCE,
    list_kernel_files,
    read_averaged_trace,
    read_surface_patches,
)
from seedline.models.heat_damage.infrared_patch import normalize_to_uint8
from seedline.models.heat_damage.options import SensorSelection, format_frequency
from seedline.models.heat_damage.trace import Trace, is_same_rate
from seedline.models.heat_damage.trace_features import analyze_traces

_THUMBNAIL_PX = 200


class FusionInputReader:
    """Reads labelled kernels as input rows for a fusion model.

    A kernel is identified by the path of its first file. Traces are read with the channel of training, and a file
    without a sample rate is assumed to have the model's.
    """

    def __init__(self, card: FusionCard, directories: Sequence[Path]) -> None:
        single_sensor = SensorSelection.TRACES if card.trace else SensorSelection.IMAGES
        classes, kernels = list_kernel_files(
            directories, SensorSelection.AUTO if card.trace and card.image else single_sensor
        )
        if card.trace and card.image and not (kernels[0].shot_paths and kernels[0].image_path):
            raise InputError(
                f"{kernels[0].primary_path}: the model needs a trace and an image of each kernel. "
                "Add the missing files."
            )
        self.files = {
            name: [kernel.primary_path for kernel in kernels if kernel.label == label]
            for label, name in enumerate(classes)
        }
        self._card = card
        self._surfaces = {
            kernel.primary_path: read_surface_patches(kernel.image_path) for kernel in kernels if kernel.image_path
        }
        self._traces = {
            kernel.primary_path: self._read_trace(kernel.shot_paths) for kernel in kernels if kernel.shot_paths
        }
        self.simulated = any(item.simulated for items in (self._surfaces, self._traces) for item in items.values())

    def iterate_input_rows(self, paths: Sequence[Path]) -> Iterator[Array]:
        """Yield a batch for each kernel: one row, or no rows if its image does not show exactly one kernel."""
        card = self._card
        analyses = (
            analyze_traces([self._traces[path] for path in paths], card.trace.analysis_config) if card.trace else None
        )
        for path in paths:
            features = next(analyses).features if analyses else None
            surface = self._surfaces.get(path)
            if surface and card.image and card.image.kernel_area_px:
                batch = card.build_input_row(features, surface.kernel_patch)[None]
                yield batch if surface.outline else batch[:0]
            else:
                yield card.build_input_row(features, surface.full_image_patch if surface else None)[None]

    def render_thumbnail(self, path: Path) -> ImageArray:
        """Return a BGRA image of the kernel's surface patch, or of its trace if it has no image."""
        if surface := self._surfaces.get(path):
            return cv2.cvtColor(normalize_to_uint8(surface.kernel_patch), cv2.COLOR_GRAY2BGRA)
        heights = (255 - normalize_to_uint8(self._traces[path].volts)) * (_THUMBNAIL_PX / 256)
        polyline = np.column_stack([np.linspace(0, _THUMBNAIL_PX, len(heights)), heights]).astype(np.int32)
        return cv2.polylines(np.zeros((_THUMBNAIL_PX, _THUMBNAIL_PX, 4), np.uint8), [polyline], False, (0, 0, 0, 255))

    def _read_trace(self, shot_paths: Sequence[Path]) -> Trace:
        trace_format = self._card.trace
        assert trace_format
        trace = read_averaged_trace(shot_paths, trace_format.sample_rate_hz, trace_format.channel)
        sample_count = len(trace.volts)
        rate_hz = trace.sample_rate_hz
        if abs(sample_count - trace_format.sample_count) > SAMPLE_COUNT_TOLERANCE or not is_same_rate(
            rate_hz, trace_format.sample_rate_hz
        ):
            raise InputError(
                f"{shot_paths[0]}: the trace has {sample_count:,} samples at {format_frequency(rate_hz)}, "
                "and the model needs "
                f"{trace_format.sample_count:,} at {format_frequency(trace_format.sample_rate_hz)}. Remove it, "
                "or record it again."
            )
        return trace
