"""The plot of a full-frame activity map."""

from typing import BinaryIO

import cv2
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Polygon
from matplotlib.patheffects import withStroke

from seedline.models.speckle.map_types import MapKind
from seedline.models.speckle.regions import apply_median_filter
from seedline.tools.lab.speckle.analysis import RecordingAnalysis

_UNITS = {MapKind.WGD: "grey levels, summed", MapKind.GD: "grey levels", MapKind.FUJII: "%", MapKind.LSTCA: "contrast"}
_LONG_SIDE_INCHES = 8.0
_DPI = 160


def plot_activity_map(analysis: RecordingAnalysis, colour_max: float | None, file: BinaryIO, file_format: str) -> None:
    """Write the median-filtered map to `file` in pseudocolour, with a colour bar and numbered seeds.

    `colour_max` is the top of the colour bar, and defaults to the map's 99.8th percentile.
    """
    assert analysis.map_kind
    assert analysis.full_frame_map is not None
    kind = analysis.map_kind
    title = analysis.path.resolve().name
    filtered = apply_median_filter(analysis.full_frame_map)
    height, width = np.maximum(np.array(filtered.shape) / max(filtered.shape) * _LONG_SIDE_INCHES, 3)
    figure = Figure((width + 1.6, height + 0.9), _DPI, layout="compressed")
    axes = figure.subplots()
    image = axes.imshow(filtered, "turbo", vmin=0, vmax=colour_max or float(np.percentile(filtered, 99.8)) or 1)
    figure.colorbar(image, label=f"{kind.label} ({_UNITS[kind]})", extend="max")
    text_outline = [withStroke(linewidth=2, foreground="black")]
    for number, (region, fault) in enumerate(zip(analysis.measurement.regions, analysis.seed_faults, strict=True), 1):
        colour = "magenta" if fault else "white"
        axes.add_patch(Polygon(cv2.boxPoints(region.rectangle), fill=False, edgecolor=colour, linewidth=0.6))
        label = f"{number} {fault}".strip()
        axes.text(*region.centre, label, color=colour, size=8, ha="center", va="center", path_effects=text_outline)
    fault_lines = "".join(f"\n{fault.split('. ')[0]}." for fault in analysis.faults)
    axes.set_title(
        f"{title}: {kind.label} of {len(analysis.measurement)} frames{fault_lines}", size=10, parse_math=False
    )
    axes.set(xlabel="x (pixels)", ylabel="y (pixels)")
    figure.savefig(file, format=file_format)
