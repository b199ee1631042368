"""The HTML report of a germination test, with the images by which a person can check each seed."""

from typing import NamedTuple

import numpy as np

from seedline.edge.reports.formatting import format_percent
from seedline.models.arrays import ImageArray
from seedline.models.germination.detection.boxes import compute_box_centres, compute_box_sizes, estimate_seed_size_px
from seedline.models.germination.detection.tiles import ImagePyramid
from seedline.models.germination.time_series.results import GerminationResult, GerminationStatistics
from seedline.models.germination.time_series.schedule import CaptureSchedule
from seedline.models.germination.time_series.tracking import SeedTrack, TrackedDish
from seedline.tools.lab.germination.emergence import format_index
from seedline.tools.lab.germination.image_overlay import GERMINATED_BGR, draw_seed_markers, encode_jpeg
from seedline.tools.lab.germination.image_prefetch import prefetch_images
from seedline.tools.lab.germination.result_files import format_seed_state
from seedline.tools.output.charts import AxisTick, Chart, ChartLine, ChartPoint, build_even_ticks
from seedline.tools.output.html import TemplateFilters, load_template

_TICK_STEPS_H = (0.25, 0.5, 1, 2, 3, 6, 12, 24, 48, 96, 168, 672)
_MAX_TICK_COUNT = 9
_MAX_MARKER_COUNT = 59
_MAX_THUMBNAILS_PER_SEED = 8
_THUMBNAIL_PX = 80
_THUMBNAIL_FIELD = 2.2  # the width of a thumbnail, in seed sizes
_OVERVIEW_PX = 1200


class _SeedStrip(NamedTuple):
    track: SeedTrack
    jpeg: bytes  # a row of thumbnails of the seed over time


class _DishGallery(NamedTuple):
    dish: TrackedDish
    overview_jpeg: bytes  # the last image, with numbered seeds
    image_indices: list[int]  # of the images in each strip
    strips: list[_SeedStrip]


def render_germination_html(title: str, result: GerminationResult, schedule: CaptureSchedule, model_name: str) -> str:
    """Render `result` as a self-contained HTML document. This reads the images again, for the thumbnails."""
    filters: TemplateFilters = {"index": format_index, "hours": _format_hours, "state": format_seed_state}
    headline, explanation = describe_agreement(result)
    return load_template("germination.html", filters).render(
        title=title,
        result=result,
        schedule=schedule,
        model_name=model_name,
        headline=headline,
        explanation=explanation,
        emergence_chart=_build_emergence_chart(result),
        galleries=[_build_gallery(dish) for dish in result.tracked_dishes if dish.images],
    )


def describe_agreement(result: GerminationResult) -> tuple[str, str]:
    """Return a headline that says whether the replicates agree, and a sentence that explains it."""
    if not result.total.count.seed_count:
        return "No seed was found.", "Every dish is empty."
    if not (agreement := result.agreement):
        return (
            "The replicates were not checked.",
            "The tolerance table needs four of 100 seeds, such as eight dishes of 50.",
        )
    headline = "The replicates agree." if agreement.is_within_tolerance else "The replicates disagree: test again."
    allowed = f"{agreement.max_range} are allowed at a mean of {agreement.mean}%"
    return headline, f"They range over {agreement.range} points, and {allowed}."


def _format_hours(hours: float) -> str:
    return f"{round(hours, 1):g} h"


def _build_emergence_chart(result: GerminationResult) -> Chart:
    last_h = max((hours for hours, _ in result.total.curve), default=0) or 1
    step_h = next((step_h for step_h in _TICK_STEPS_H if step_h * _MAX_TICK_COUNT >= last_h), last_h / 4)
    ticks_h = [step_h * index for index in range(int(last_h / step_h) + 1)]

    def build_points(statistics: GerminationStatistics) -> list[ChartPoint]:
        fractions = ((hours, count / statistics.count.seed_count) for hours, count in statistics.curve)
        return [
            ChartPoint(100 * hours / last_h, 100 * fraction, f"{_format_hours(hours)}: {format_percent(fraction)}")
            for hours, fraction in fractions
        ]

    dish_lines = [ChartLine(build_points(dish), "secondary") for dish in result.dishes if dish.count.seed_count]
    total_line = ChartLine(
        build_points(result.total), "primary", has_markers=len(result.total.curve) <= _MAX_MARKER_COUNT
    )
    return Chart(
        x_ticks=[AxisTick(100 * hours / last_h, _format_hours(hours)) for hours in ticks_h],
        y_ticks=build_even_ticks(["0%", "25%", "50%", "75%", "100%"]),
        lines=[*dish_lines, total_line],
    )


def _build_gallery(dish: TrackedDish) -> _DishGallery:
    evenly_spaced = np.linspace(0, len(dish.images) - 1, _MAX_THUMBNAILS_PER_SEED)
    image_indices = np.unique(evenly_spaced.round().astype(int)).tolist()
    strip_images = np.full((len(dish.tracks), _THUMBNAIL_PX, _THUMBNAIL_PX * len(image_indices), 3), 245, np.uint8)
    images = prefetch_images([dish.images[index].path for index in image_indices])
    for column, (image_index, image) in enumerate(zip(image_indices, images, strict=True)):
        tracks = [track for track in dish.tracks if image_index in track.observations]
        boxes = np.array([track.observations[image_index].box for track in tracks])
        pyramid = ImagePyramid(image)
        angle = dish.rotations_rad[image_index]
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        fields_px = np.maximum(
            _THUMBNAIL_FIELD * estimate_seed_size_px(boxes), 1.1 * compute_box_sizes(boxes).max(axis=1)
        )
        for track, centre, field_px in zip(tracks, compute_box_centres(boxes), fields_px, strict=True):
            thumbnail = pyramid.extract_view(centre, rotation * _THUMBNAIL_PX / field_px, _THUMBNAIL_PX)[:, 2:]
            if track.is_seed and track.emergence_index is not None and image_index >= track.emergence_index:
                thumbnail[-5:] = GERMINATED_BGR
            strip_images[track.number - 1, :, column * _THUMBNAIL_PX + 2 : (column + 1) * _THUMBNAIL_PX] = thumbnail
    overview = _draw_overview(image, [track for track in tracks if track.is_seed] or tracks, image_indices[-1])
    strips = [_SeedStrip(track, encode_jpeg(pixels)) for track, pixels in zip(dish.tracks, strip_images, strict=True)]
    return _DishGallery(dish, encode_jpeg(overview), image_indices, strips)


def _draw_overview(image: ImageArray, tracks: list[SeedTrack], image_index: int) -> ImageArray:
    """Draw the numbered `tracks` on `image`, cropped to them because a distant dish would be too small to read."""
    boxes = np.array([track.observations[image_index].box for track in tracks])
    margin_px = 3 * estimate_seed_size_px(boxes)
    left, top = (boxes[:, :2].min(axis=0) - margin_px).clip(0).astype(int)
    right, bottom = (boxes[:, 2:].max(axis=0) + margin_px).astype(int)
    return draw_seed_markers(
        image[top:bottom, left:right],
        boxes - (left, top, left, top),
        germinated=np.array([track.emergence_index is not None for track in tracks]),
        flagged=np.array([bool(track.review_reason) for track in tracks]),
        max_side_px=_OVERVIEW_PX,
        labels=[str(track.number) for track in tracks],
    )
