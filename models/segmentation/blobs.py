"""Labeling and measuring blobs: the connected components of pixels that differ from the background.

A pixel of the label image holds its contrast until its label overwrites it. Using one buffer for both keeps the data
in the CPU cache.
"""

import math

import numpy as np

from seedline.models.arrays import Array
from seedline.models.jit import jit, jit_inline, jit_no_refcount, round_up_to_block, to_int64
from seedline.models.segmentation.run_length import collect_component, link_runs

BLOB_DTYPE = np.dtype(
    [
        ("label", np.int32),  # its value in the label image
        ("x", np.float64),  # the centroid, with the image's corner at 0
        ("y", np.float64),
        ("area", np.float64),
        ("angle", np.float64),  # of the major axis, in radians from the x axis
        ("length", np.float64),  # of the ellipse with the same second moments
        ("width", np.float64),
        ("left", np.int32),
        ("top", np.int32),
        ("right", np.int32),  # exclusive
        ("bottom", np.int32),
        ("hollow", np.bool_),  # has holes or concavities, which are not filled in the label image
        ("touching", np.bool_),  # was split from a neighbor
        ("clump", np.bool_),  # appears to be several seeds, and cannot be split
    ],
    align=True,
)
FIRST_LABEL = 256  # above any contrast value
DISCARDED_LABEL = 0xFFFF  # for dust, and for the faint halo around a seed
SHADE_LABEL = 0xFFFE  # for shadows and the belt's marks

# A contour at a fraction of the seed's own contrast does not move with blur or with the belt's color.
# The upper limit keeps the dark half of a mottled seed.
_CONTOUR_FRACTION = 0.33
_MAX_CONTOUR_LEVEL = 50.0

_INDEX_SENTINEL = 1 << 30  # larger than any index


@jit
def label_blobs(label_image: Array, runs: Array, min_peak: float, dust_area_px: float, blobs: Array) -> int:
    """Label each component that exceeds `min_peak` in contrast and is not dust. Fill `blobs`, and return the count."""
    height, pitch = label_image.shape
    links = link_runs(runs, pitch)
    visited = np.zeros(len(runs), np.bool_)
    members = np.empty(len(runs), np.uint32)
    spans = np.empty((2, height), np.int32)
    grid_step = max(1, min(int(math.sqrt(dust_area_px) / 2), 6))
    count = 0
    for run in range(len(runs)):
        if visited[run] or count >= len(blobs):
            continue
        if _has_peak(label_image, runs[run, 0], runs[run, 1], grid_step, min_peak):
            component = members[: collect_component(runs, links, pitch, run, visited, members)]
            if _label_component(label_image, runs, component, dust_area_px, FIRST_LABEL + count, spans, blobs[count:]):
                count += 1
    return count


@jit_no_refcount
def _has_peak(label_image: Array, start: int, end: int, grid_step: int, min_peak: float) -> bool:
    """Return whether a run exceeds `min_peak` at a point of a grid that is too fine for any seed to fit between."""
    y, x = divmod(start, label_image.shape[1])
    peak = 0
    if y % grid_step == grid_step // 2:
        for column in range(x + (grid_step // 2 - x) % grid_step, x + end - start, grid_step):
            peak = max(peak, get_contrast(label_image[y, column]))
    return peak > min_peak


@jit_no_refcount
def _label_component(
    label_image: Array, runs: Array, component: Array, dust_area_px: float, label: int, spans: Array, blob: Array
) -> bool:
    """Label the runs of `component` and describe it in `blob[0]`. Return False, and discard it, if it is dust."""
    flat = label_image.reshape(-1)
    pitch = label_image.shape[1]
    lefts = spans[0]
    rights = spans[1]
    contour_level = int(min(_CONTOUR_FRACTION * _compute_mean_contrast(flat, runs, component), _MAX_CONTOUR_LEVEL))
    first_run = _INDEX_SENTINEL
    last_run = 0
    for run in component:
        first_run = min(first_run, to_int64(run))
        last_run = max(last_run, to_int64(run))
    top = runs[first_run, 0] // pitch
    bottom = runs[last_run, 0] // pitch + 1
    pixel_count = 0

    # Trim each run to the contour, and merge the runs of each row into one span.
    lefts[top:bottom] = _INDEX_SENTINEL
    rights[top:bottom] = 0
    for run in component:
        y, x = divmod(np.uint32(runs[run, 0]), np.uint32(pitch))
        left, right, count = _label_run(flat, runs[run, 0], runs[run, 1], contour_level, label)
        if count:
            lefts[y] = min(lefts[y], x + left)
            rights[y] = max(rights[y], x + right)
            pixel_count += count
    if pixel_count < dust_area_px:
        for run in component:
            for index in range(runs[run, 0], runs[run, 1]):
                if flat[index] == label:
                    flat[index] = DISCARDED_LABEL
        return False

    _measure_spans(blob, lefts, rights, top, bottom)
    record = blob[0]
    record["label"] = label
    record["hollow"] = pixel_count < 0.985 * record["area"]
    record["touching"] = False
    record["clump"] = False
    if pixel_count < record["area"] and not record["hollow"]:
        for row in range(top, bottom):
            label_image[row, lefts[row] : rights[row]] = label
    return True


@jit_inline
def get_contrast(value: int) -> int:
    """Return a pixel's contrast, or 0 if it is already labeled, as inside the filled hole of another blob."""
    contrast: int = to_int64(value) * (value < FIRST_LABEL)  # multiplying by the comparison avoids a branch
    return contrast


@jit_inline
def _compute_mean_contrast(flat: Array, runs: Array, component: Array) -> float:
    """Return the mean contrast, weighted by contrast so that a wide, faint halo does not lower it."""
    total = 0
    squares = 0
    for run in component:
        start = runs[run, 0]
        length = runs[run, 1] - runs[run, 0]
        for x in range(round_up_to_block(length)):
            contrast = get_contrast(flat[np.uintp(start + x)]) * (x < length)  # branch-free mask of the padding
            total += contrast
            squares += contrast * contrast
    return squares / total


@jit_inline
def _label_run(flat: Array, start: int, end: int, contour_level: int, label: int) -> tuple[int, int, int]:
    """Label a run. Return the offsets at which the seed begins and ends in it, and the seed's pixel count."""
    left = _INDEX_SENTINEL
    right = 0
    count = 0
    length = end - start
    for x in range(round_up_to_block(length)):  # booleans are used as 0 and 1, so that this vectorizes
        index = np.uintp(start + x)
        value = flat[index]
        is_unlabeled = (x < length) & (value < FIRST_LABEL)
        is_seed = is_unlabeled & (value >= contour_level)
        flat[index] = (label if is_seed else DISCARDED_LABEL) if is_unlabeled else value
        left = min(left, x if is_seed else _INDEX_SENTINEL)
        right = max(right, (x + 1) * is_seed)
        count += is_seed
    return left, right, count


@jit_no_refcount
def _measure_spans(blob: Array, lefts: Array, rights: Array, top: int, bottom: int) -> None:
    """Fill in the geometry of `blob[0]`, which covers `lefts[y]` to `rights[y]` in each row y."""
    area = 0.0
    sum_x = 0.0
    sum_y = 0.0
    sum_xx = 0.0
    sum_xy = 0.0
    sum_yy = 0.0
    record = blob[0]
    record["left"] = _INDEX_SENTINEL
    record["top"] = _INDEX_SENTINEL
    record["right"] = 0
    record["bottom"] = 0
    for y in range(top, bottom):
        count = rights[y] - lefts[y]
        if count > 0:
            center_x = (lefts[y] + rights[y]) / 2
            center_y = y + 0.5
            area += count
            sum_x += count * center_x
            sum_y += count * center_y
            sum_xx += count * (center_x * center_x + count * count / 12)
            sum_xy += count * center_x * center_y
            sum_yy += count * (center_y * center_y + 1 / 12)
            record["left"] = min(record["left"], lefts[y])
            record["right"] = max(record["right"], rights[y])
            record["top"] = min(record["top"], y)
            record["bottom"] = y + 1
    record["area"] = area
    if area > 0:
        mean_x = sum_x / area
        mean_y = sum_y / area
        record["x"] = mean_x
        record["y"] = mean_y
        set_ellipse_axes(
            blob, sum_xx / area - mean_x * mean_x, sum_xy / area - mean_x * mean_y, sum_yy / area - mean_y * mean_y
        )


@jit_no_refcount
def set_ellipse_axes(blob: Array, variance_x: float, covariance: float, variance_y: float) -> None:
    """Set the angle, length and width of `blob[0]` to those of the ellipse with these central second moments."""
    mean = (variance_x + variance_y) / 2
    half_difference = math.hypot((variance_x - variance_y) / 2, covariance)  # of the two eigenvalues
    blob[0]["angle"] = math.atan2(2 * covariance, variance_x - variance_y) / 2
    blob[0]["length"] = 4 * math.sqrt(mean + half_difference)
    blob[0]["width"] = 4 * math.sqrt(max(mean - half_difference, 0.01))
