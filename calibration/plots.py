"""Plots and annotated camera images for the technician."""

import io
from collections.abc import Sequence

import cv2
import numpy as np

from seedline.calibration.technician import EncodedFigure
from seedline.models.arrays import Array, ImageArray

_MAX_IMAGE_WIDTH_PX = 800
_OVERLAY_BGR = (60, 200, 255)
_PLOT_SIZE_IN = (5.0, 2.96)  # 480 x 284 CSS pixels
_PLOT_MARGINS = {"left": 0.13, "right": 0.97, "bottom": 0.17, "top": 0.87}  # as fractions of the plot size
_Y_PADDING_FRACTION = 0.06
_GRID_COLOUR = "#dde3e7"
_PRIMARY_COLOUR = "#1f7a5a"
_HIGHLIGHT_COLOUR = "#c2410c"


def encode_png(image: ImageArray) -> bytes:
    """Return `image` as a PNG file's bytes."""
    return cv2.imencode(".png", image)[1].tobytes()


def build_image_figure(image: ImageArray, segments: Sequence[tuple[complex, complex]] = ()) -> EncodedFigure:
    """Return `image` as a PNG figure, with line `segments` drawn over it.

    A segment's endpoints are `column + row * 1j`. A dot marks the first one.
    """
    zoom = min(_MAX_IMAGE_WIDTH_PX / image.shape[1], 2 if segments else 1)
    bgr_image = np.ascontiguousarray(np.broadcast_to(image, (*image.shape[:2], 3)))
    resized = cv2.resize(bgr_image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
    for segment in segments:
        start, end = ((round(point.real * zoom), round(point.imag * zoom)) for point in segment)
        cv2.line(resized, start, end, _OVERLAY_BGR, 2, cv2.LINE_AA)
        cv2.circle(resized, start, 4, _OVERLAY_BGR, cv2.FILLED, cv2.LINE_AA)
    return EncodedFigure("image/png", encode_png(resized))


class CalibrationPlot:
    """A small Matplotlib plot whose axes span `x_values` and `y_values`. The methods that draw return the plot."""

    def __init__(self, title: str, x_label: str, y_label: str, x_values: Array, y_values: Array) -> None:
        # The import is slow, and the console's web process loads this module without plotting.
        import matplotlib.figure

        self._figure = matplotlib.figure.Figure(figsize=_PLOT_SIZE_IN)
        self._axes = self._figure.subplots(gridspec_kw=_PLOT_MARGINS)
        self._axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
        self._axes.set_xlabel(x_label, fontsize=9)
        self._axes.set_ylabel(y_label, fontsize=9)
        self._axes.set_xlim(_compute_axis_limits(x_values, 0.0))
        self._axes.set_ylim(_compute_axis_limits(y_values, _Y_PADDING_FRACTION))
        self._axes.locator_params(nbins=7, steps=[1, 2, 5, 10])
        self._axes.tick_params(labelsize=9, length=0)
        self._axes.grid(axis="y", color=_GRID_COLOUR)
        self._axes.set_axisbelow(True)
        self._axes.set_frame_on(False)

    def add_line(self, x_values: Array, y_values: Array, colour: str = _PRIMARY_COLOUR) -> "CalibrationPlot":
        """Draw a line through the points."""
        self._axes.plot(x_values, y_values, color=colour)
        return self

    def add_points(
        self, x_values: Sequence[float], y_values: Sequence[float], *, highlight: bool = False
    ) -> "CalibrationPlot":
        """Draw a marker at each point: green, or red with `highlight`."""
        colour = _HIGHLIGHT_COLOUR if highlight else _PRIMARY_COLOUR
        self._axes.scatter(x_values, y_values, color=colour, clip_on=False, zorder=3)
        return self

    def mark_estimate(self, x: float, y: float) -> "CalibrationPlot":
        """Draw dashed guides from the observed count `y` to the estimate `x` that follows from it."""
        left = self._axes.get_xlim()[0]
        bottom = self._axes.get_ylim()[0]
        self._axes.plot([left, x, x], [y, y, bottom], color=_HIGHLIGHT_COLOUR, linestyle="--", linewidth=0.8)
        return self.add_points([x], [y], highlight=True)

    def render_figure(self) -> EncodedFigure:
        """Return the plot as an SVG figure."""
        svg = io.BytesIO()
        self._figure.savefig(svg, format="svg")
        return EncodedFigure("image/svg+xml", svg.getvalue())


def _compute_axis_limits(values: Array, padding_fraction: float) -> tuple[float, float]:
    value_range = float(np.ptp(values))
    padding = padding_fraction * value_range if value_range else 1.0
    return float(np.min(values)) - padding, float(np.max(values)) + padding
