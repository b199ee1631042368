"""The terminal output of `seedline train` for the methods that train on images."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from seedline.edge.reports.formatting import escape_text, format_percent
from seedline.models.arrays import Array
from seedline.models.decision import compute_thresholds
from seedline.models.model_file import CPU_GRAPH, CropCard, Model, ModelCard
from seedline.models.training.configs import ImageTrainingConfig
from seedline.models.training.dataset import ImageDataset
from seedline.models.training.methods.registry import train_model
from seedline.tools.output.terminal import (
    build_key_value_table,
    build_table,
    console,
    print_warning,
    show_progress_bars,
)

_EXAMPLE_GOOD_LOSS = 0.02
_LOSS_CHECK_FOLD_COUNT = 10
_MIN_RECOMMENDED_SOURCES = 6
# A source can be reported as an outlier only if it has this fraction of its class's views, clipped to this range.
_MIN_SOURCE_FRACTION = 0.05
_MIN_SOURCE_VIEW_RANGE = (24, 40)
_OUTLIER_RECALL_DROP = 0.25
_MAX_OUTLIER_COUNT = 8


class _TerminalLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_warning(record.getMessage())


def run_image_training(directories: Sequence[Path], output_path: Path, config: ImageTrainingConfig) -> None:
    """Train a model with progress bars, write it to `output_path`, and print its summary."""
    source_names: list[str] = []

    def report_dataset(dataset: ImageDataset) -> None:
        source_names.extend(dataset.source_names)
        description = "good seed alone" if len(dataset.classes) == 1 else f"{len(dataset.classes)} classes"
        console.print(f"Training on {description}: {', '.join(dataset.classes)}.")
        if empty := dataset.empty_images:
            print_warning(f"No seed was found in {len(empty)} of the images, such as {empty[0]}. They are left out.")

    with _print_training_warnings(), show_progress_bars() as progress:
        model = train_model(directories, config, output_path=output_path, progress=progress, on_dataset=report_dataset)
    _print_training_summary(model, source_names)
    console.print(f"\nWrote {output_path}.")


@contextmanager
def _print_training_warnings() -> Iterator[None]:
    logger = logging.getLogger("seedline.models.training")
    handler = _TerminalLogHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _print_training_summary(model: Model[ModelCard], source_names: Sequence[str]) -> None:
    card = model.card
    assert isinstance(card, CropCard)
    crop = card.crop
    held_out = model.held_out[model.held_out["grey"] != crop.is_color]
    table_rows = []
    source_counts = []
    for label, name in enumerate(card.classes):
        class_rows = held_out[held_out["label"] == label]
        source_counts.append(len(np.unique(class_rows["source"])))
        table_rows.append(
            (
                escape_text(name),
                f"{card.provenance['seeds'][label]:,}",
                f"{source_counts[-1]:,}",
                format_percent(_compute_accuracy(class_rows)),
                format_percent(compute_thresholds(held_out, [label], _EXAMPLE_GOOD_LOSS).expected_removal),
                format_percent(_cross_validate_loss(held_out, label)),
            )
        )
    header = ("Class", "Seeds", "Sources", "Recognised", "Off-types rejected", "Good seed lost")
    console.print(build_table(header, table_rows))

    accuracy = f"{format_percent(_compute_accuracy(held_out))}, on seeds from photographs that were held out"
    if crop.is_color:
        accuracy += f"; {format_percent(_compute_accuracy(model.held_out[model.held_out['grey']]))} with a mono camera"
    if len(card.classes) == 1:
        accuracy = "unknown, because there are no off-types to test. 'Good seed lost' checks the threshold"
    scale = f"{crop.mm_per_px:g} mm a pixel" if crop.mm_per_px else "size ignored (give --mm-per-px to use it)"
    lines = [
        ("Accuracy", accuracy),
        (
            "Sorting",
            f"the last two columns apply if a recipe accepts that class at good_loss {_EXAMPLE_GOOD_LOSS}",
        ),
        ("", "a higher good_loss is stricter: it rejects more off-types and more good seed"),
        ("INT8", f"changes {format_percent(card.provenance['quantization'][CPU_GRAPH]['drift'])} of verdicts"),
        ("Crops", f"{crop.length_px}x{crop.width_px}, {scale}{'' if crop.is_color else ', without colour'}"),
    ]
    if min(source_counts) < _MIN_RECOMMENDED_SOURCES:
        risks = "its real loss may be far from good_loss, and unknown objects may pass"
        lines.append(("Caution", f"a class was tested on only {min(source_counts)} of its photographs, so {risks}"))
    for recall, source in sorted(_find_outlier_sources(held_out))[:_MAX_OUTLIER_COUNT]:
        finding = f"{escape_text(source_names[source])} is unlike the rest of its class"
        remedy = "Check its label, or add more images of that lot"
        lines.append(("Odd source", f"{finding}: {format_percent(recall)} recognised. {remedy}"))
    console.print(build_key_value_table(lines))


def _find_outlier_sources(held_out: Array) -> Iterator[tuple[float, int]]:
    """Yield the recall and the index of each source whose recall is far below that of its class."""
    for label in np.unique(held_out["label"]):
        rows = held_out[held_out["label"] == label]
        is_correct = rows["logits"].argmax(axis=1) == label
        min_view_count = np.clip(_MIN_SOURCE_FRACTION * len(rows), *_MIN_SOURCE_VIEW_RANGE)
        for source in np.flatnonzero(np.bincount(rows["source"]) >= min_view_count):
            recall = is_correct[rows["source"] == source].mean()
            if recall < is_correct.mean() - _OUTLIER_RECALL_DROP:
                yield recall, int(source)


def _compute_accuracy(rows: Array) -> float | None:
    return float(np.mean(rows["logits"][:, :-1].argmax(axis=1) == rows["label"])) if len(rows) else None


def _cross_validate_loss(held_out: Array, label: int) -> float | None:
    """Return the rejected fraction of class `label`, testing each source with thresholds that were set without it."""
    in_class = held_out["label"] == label
    folds = np.unique(np.where(in_class, held_out["source"], 0), return_inverse=True)[1] % _LOSS_CHECK_FOLD_COUNT
    rejections = []
    for fold in np.unique(folds[in_class]):
        is_test = in_class & (folds == fold)
        if (in_class & ~is_test).any():
            thresholds = compute_thresholds(held_out[~is_test], [label], _EXAMPLE_GOOD_LOSS)
            rejections.append(~thresholds.compute_pass_mask(held_out[is_test]))
    return float(np.concatenate(rejections).mean()) if rejections else None
