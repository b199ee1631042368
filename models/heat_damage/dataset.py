"""Loading of labelled kernels: pairing trace and image files, validating them and extracting features.

Every file is validated before the first trace is analyzed.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seedline.models.arrays import Array
from seedline.models.errors import InputError
from seedline.models.heat_damage.infrared_patch import KernelOutline, extract_patch, find_kernels, read_infrared_image
from seedline.models.heat_damage.options import SensorSelection, format_frequency
from seedline.models.heat_damage.trace import SIMULATED_MARKER, Trace, is_same_rate
from seedline.models.heat_damage.trace_features import TraceAnalysisConfig, TraceFeatures, analyze_traces
from seedline.models.heat_damage.trace_io import TRACE_FILES, read_trace
from seedline.models.io import images
from seedline.models.io.listing import FileType, list_classes, list_files

MIN_KERNELS_PER_CLASS = 6
MAX_KERNEL_COUNT = 20_000
SAMPLE_COUNT_TOLERANCE = 2  # LeCroy's records differ by a sample or two
_MIN_DETECTED_FRACTION = 0.9  # if fewer images show a kernel, all images are treated as close-ups
_SHOT_SUFFIX = re.compile(r"[ _-]shot[ _-]?\d+$", re.IGNORECASE)
_DOCUMENTATION_FILE = re.compile(r"(readme|licen[cs]e|notes)\.txt", re.IGNORECASE)
_TRACE_OR_IMAGE_FILES = FileType({*TRACE_FILES.suffixes, *images.IMAGE_SUFFIXES}, "traces or images")


class KernelFiles(NamedTuple):
    """The files of one kernel, and its class index."""

    label: int
    shot_paths: list[Path]  # to be averaged
    image_path: Path | None

    @property
    def primary_path(self) -> Path:
        """The path that identifies the kernel: its first trace, or else its image."""
        return next(filter(None, [*self.shot_paths, self.image_path]))


def list_trace_files(paths: Iterable[Path]) -> list[Path]:
    """Return the files in `paths`, and the trace files at any depth of the directories in `paths`."""
    return _exclude_documentation(list_files(paths, TRACE_FILES))


def list_kernel_files(
    directories: Sequence[Path], sensors: SensorSelection
) -> tuple[tuple[str, ...], list[KernelFiles]]:
    """Return the class names and the files of every kernel.

    Each of `directories` is either one class's directory or a directory of class directories.
    """
    classes = {
        name: _exclude_documentation(paths) or paths
        for name, paths in list_classes(directories, _TRACE_OR_IMAGE_FILES).items()
    }
    all_paths = [path for paths in classes.values() for path in paths]
    has_traces = sensors is SensorSelection.TRACES or (
        sensors is SensorSelection.AUTO and any(map(_is_trace_file, all_paths))
    )
    has_images = sensors is SensorSelection.IMAGES or (
        sensors is SensorSelection.AUTO and not all(map(_is_trace_file, all_paths))
    )
    kernels = []
    for label, paths in enumerate(classes.values()):
        traces = [path for path in paths if has_traces and _is_trace_file(path)]
        image_paths = [path for path in paths if has_images and not _is_trace_file(path)]
        if not traces and not image_paths:
            raise InputError(
                f"{paths[0].parent}: this directory holds no {sensors.value}. Add them, or change --sensors."
            )
        kernels += [
            KernelFiles(label, *pair)
            for pair in _pair_files(traces, image_paths, require_both=has_traces and has_images)
        ]
    return tuple(classes), kernels


def _pair_files(
    traces: Sequence[Path], image_paths: Sequence[Path], *, require_both: bool
) -> list[tuple[list[Path], Path | None]]:
    """Group shots by kernel, and pair each group with the image of the same name.

    Names are matched within a directory first, then across directories such as `traces` and `pictures`.
    """
    shots: dict[tuple[Path, str], list[Path]] = {}
    for path in traces:
        shots.setdefault((path.parent, _SHOT_SUFFIX.sub("", path.stem).casefold()), []).append(path)
    if not require_both:
        return [(shot_paths, None) for shot_paths in shots.values()] or [([], path) for path in image_paths]
    unpaired: dict[str, list[Path]] = {}
    for path in image_paths:
        unpaired.setdefault(path.stem.casefold(), []).append(path)
    pairs: list[tuple[list[Path], Path | None]] = []
    for (directory, name), shot_paths in shots.items():
        candidates = unpaired.get(name, [])
        unclaimed = [path for path in candidates if (path.parent, name) not in shots]
        matches = [path for path in candidates if path.parent == directory] or unclaimed
        if len(matches) > 1:
            matches = [path for path in matches if path.parent.name == directory.name] or matches
        if len(matches) != 1:
            cause = f"both {matches[0]} and {matches[1]} match its name" if matches else "it has no matching image"
            raise InputError(
                f"{shot_paths[0]}: {cause}. Give each trace one image of the same name, or use --sensors traces."
            )
        candidates.remove(matches[0])
        pairs.append((shot_paths, matches[0]))
    for unpaired_paths in filter(None, unpaired.values()):
        raise InputError(
            f"{unpaired_paths[0]}: it has no matching trace. Give each image a trace of the same name, "
            "or use --sensors pictures."
        )
    return pairs


def _is_trace_file(path: Path) -> bool:
    return TRACE_FILES.matches_name(path.name)


def _exclude_documentation(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if not _DOCUMENTATION_FILE.fullmatch(path.name)]


class KernelSource(NamedTuple):
    """The location of kernel files, and the settings that the files may not contain."""

    directories: Sequence[Path]
    sensors: SensorSelection = SensorSelection.AUTO
    sample_rate_hz: float | None = None
    channel: str | None = None


@dataclass(frozen=True, slots=True)
class KernelDataset:
    """The labels, trace features and surface patches of a set of kernels."""

    classes: tuple[str, ...]
    labels: Array
    analysis_config: TraceAnalysisConfig
    channel: str | None
    reference_trace: Trace | None  # all traces have its rate and its length
    features: list[TraceFeatures]  # empty without traces
    patches: list[Array]  # empty without images
    kernel_area_px: float | None
    simulated: bool  # True if any file is simulated
    exclusion_reasons: list[str]  # one for each excluded kernel


class SurfacePatches(NamedTuple):
    """The texture patches of one infrared image. `outline` is None unless it shows exactly one kernel."""

    outline: KernelOutline | None
    kernel_patch: Array  # equals `full_image_patch` if `outline` is None
    full_image_patch: Array
    simulated: bool


def read_kernel_dataset(
    source: KernelSource, config: TraceAnalysisConfig, progress: Callable[[str, float], None]
) -> KernelDataset:
    """Read, validate and analyze the kernels of `source`.

    Duplicates and images that do not show exactly one kernel are excluded. Any other invalid file raises InputError.
    """
    classes, files = list_kernel_files(source.directories, source.sensors)
    if len(classes) < 2:
        raise InputError(
            f"{source.directories[0]}: there is only one class, '{classes[0]}'. Give at least two class directories."
        )
    if len(files) > MAX_KERNEL_COUNT:
        raise InputError(
            f"{source.directories[0]}: there are {len(files):,} kernels, "
            f"and the limit is {MAX_KERNEL_COUNT:,}. Use a subset."
        )
    traces = []
    surfaces = []
    for read_count, kernel in enumerate(files, 1):
        if kernel.shot_paths:
            traces.append(read_averaged_trace(kernel.shot_paths, source.sample_rate_hz, source.channel))
        if kernel.image_path:
            surfaces.append(read_surface_patches(kernel.image_path))
        progress("Reading kernels", read_count / len(files))
    if traces:
        _check_same_time_base(traces, [kernel.shot_paths[0] for kernel in files])
        if violation := config.describe_nyquist_violation(traces[0].sample_rate_hz):
            raise InputError(f"{files[0].shot_paths[0]}: {violation}. Set lower ones with --low-band and --high-band.")
    areas_px = [surface.outline.area_px for surface in surfaces if surface.outline]
    kernel_area_px = (
        float(np.median(areas_px)) if areas_px and len(areas_px) >= _MIN_DETECTED_FRACTION * len(surfaces) else None
    )
    exclusions = _find_duplicates(
        files, [trace.volts for trace in traces] or [surface.full_image_patch for surface in surfaces]
    )
    if kernel_area_px:
        undetected_indices = (index for index, surface in enumerate(surfaces) if not surface.outline)
        exclusions |= {index: f"{files[index].image_path} shows no single kernel" for index in undetected_indices}
    retained_indices = [index for index in range(len(files)) if index not in exclusions]
    labels = np.array([files[index].label for index in retained_indices], int)
    _check_class_sizes(files, classes, labels)
    features = []
    for analysis in analyze_traces([traces[index] for index in retained_indices if traces], config):
        features.append(analysis.features)
        progress("Analysing traces", len(features) / len(retained_indices))
    reference_trace = (
        replace(traces[0], start_s=float(np.median([trace.start_s for trace in traces]))) if traces else None
    )
    patches = [
        surfaces[index].kernel_patch if kernel_area_px else surfaces[index].full_image_patch
        for index in retained_indices
        if surfaces
    ]
    simulated = any(trace.simulated for trace in traces) or any(surface.simulated for surface in surfaces)
    reasons = list(exclusions.values())
    return KernelDataset(
        classes=classes,
        labels=labels,
        analysis_config=config,
        channel=source.channel,
        reference_trace=reference_trace,
        features=features,
        patches=patches,
        kernel_area_px=kernel_area_px,
        simulated=simulated,
        exclusion_reasons=reasons,
    )


def read_averaged_trace(paths: Sequence[Path], sample_rate_hz: float | None, channel: str | None) -> Trace:
    """Read the shots at `paths`, and return their mean."""
    shots = [read_trace(path, sample_rate_hz, channel) for path in paths]
    _check_same_time_base(shots, paths)
    sample_count = min(len(shot.volts) for shot in shots)
    volts = np.mean([shot.volts[:sample_count] for shot in shots], axis=0)
    if not np.ptp(volts):
        raise InputError(f"{paths[0]}: the trace is flat. Remove it, or name the probe's channel with --channel.")
    return replace(shots[0], volts=volts, simulated=any(shot.simulated for shot in shots))


def _check_same_time_base(traces: Sequence[Trace], paths: Sequence[Path]) -> None:
    rate_hz = float(np.sort([trace.sample_rate_hz for trace in traces])[len(traces) // 2])
    sample_count = Counter(len(trace.volts) for trace in traces).most_common(1)[0][0]
    for trace, path in zip(traces, paths, strict=True):
        if not is_same_rate(trace.sample_rate_hz, rate_hz):
            raise InputError(
                f"{path}: its sample rate is {format_frequency(trace.sample_rate_hz)}, but that of other traces is "
                f"{format_frequency(rate_hz)}. Features depend on the rate, so remove it, or record it again."
            )
    for trace, path in zip(traces, paths, strict=True):
        if abs(len(trace.volts) - sample_count) > SAMPLE_COUNT_TOLERANCE:
            raise InputError(
                f"{path}: it has {len(trace.volts):,} samples, but other traces have {sample_count:,}. "
                "It is truncated, or has another time base. Remove it, or record it again."
            )


def read_surface_patches(path: Path) -> SurfacePatches:
    """Read an infrared image, and extract the patches of its kernel and of the full image."""
    grey, comment = read_infrared_image(path)
    outlines = find_kernels(grey)
    kernel = outlines[0] if len(outlines) == 1 and not outlines[0].is_pair else None
    return SurfacePatches(kernel, extract_patch(grey, kernel), extract_patch(grey, None), SIMULATED_MARKER in comment)


def _find_duplicates(files: Sequence[KernelFiles], contents: Sequence[Array]) -> dict[int, str]:
    """Return an exclusion reason for each duplicate, by index. A duplicate would leak across a train/test split."""
    first_seen: dict[bytes, int] = {}
    duplicates = {}
    for index, content in enumerate(contents):
        first_index = first_seen.setdefault(hashlib.sha256(content.tobytes()).digest(), index)
        if files[first_index].label != files[index].label:
            raise InputError(
                f"{files[index].primary_path} is the same as {files[first_index].primary_path}, "
                "which is in another class. Remove one."
            )
        if first_index != index:
            duplicates[index] = f"{files[index].primary_path} is a copy of {files[first_index].primary_path}"
    return duplicates


def _check_class_sizes(files: Sequence[KernelFiles], classes: Sequence[str], labels: Array) -> None:
    counts = np.bincount(labels, minlength=len(classes))
    if counts.min() < MIN_KERNELS_PER_CLASS:
        first_kernel = next(kernel for kernel in files if kernel.label == counts.argmin())
        raise InputError(
            f"{first_kernel.primary_path.parent}: '{classes[first_kernel.label]}' has {counts.min()} different "
            f"kernels, and testing needs {MIN_KERNELS_PER_CLASS}. A hundred or more give a stable threshold."
        )
