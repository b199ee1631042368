"""The tables that speckle training and comparison print."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from seedline.models.decision import compute_thresholds
from seedline.models.model_file import Model
from seedline.models.speckle.card import SpeckleCard
from seedline.tools.output.terminal import (
    build_key_value_table,
    build_table,
    console,
    format_small_class_warning,
    print_simulation_notice,
)

FoldScores = Sequence[float]  # loss, accuracy, precision, recall and F1
ProgressCallback = Callable[[str, float], None]

_METRIC_NAMES = ("Accuracy", "Precision", "Recall", "F1")
_GOOD_LOSSES = (0.02, 0.1)
_MIN_RECOMMENDED_SEEDS = 100


def combine_progress(progress: ProgressCallback, title: str, task_count: int) -> ProgressCallback:
    """Return a callback that reports the mean progress of `task_count` tasks as one bar named `title`."""
    fractions: dict[str, float] = {}

    def report_progress(task: str, fraction: float) -> None:
        fractions[task] = fraction
        progress(title, sum(fractions.values()) / task_count)

    return report_progress


def print_fold_scores(folds: Sequence[tuple[int | None, FoldScores]], title: str = "") -> None:
    """Print a table of `folds`, each given as (best epoch, scores), with their mean and standard deviation."""
    scores = np.array([fold_scores for _, fold_scores in folds])
    rows: list[tuple[object, FoldScores]] = [
        (f"{number}, at epoch {epoch}" if epoch else number, fold_scores)
        for number, (epoch, fold_scores) in enumerate(folds, 1)
    ]
    if len(folds) > 1:
        rows += [("Mean", scores.mean(axis=0).tolist()), ("Deviation", scores.std(axis=0, ddof=1).tolist())]
    lines = [
        (name, f"{fold_scores[0]:.3f}", *(f"{metric:.1%}" for metric in fold_scores[1:])) for name, fold_scores in rows
    ]
    console.print(f"\n{title}" if title else "", build_table(("Fold", "Loss", *_METRIC_NAMES), lines))


def print_comparison(parameter_name: str, folds_by_value: Mapping[str, Sequence[FoldScores]]) -> None:
    """Print the mean scores for each value of `parameter_name`, with the standard error of the accuracy."""
    rows = []
    for name, folds in folds_by_value.items():
        metrics = np.array(folds)[:, 1:]
        error = f"{metrics[:, 0].std(ddof=1) / len(folds) ** 0.5:.1%}" if len(folds) > 1 else "-"
        accuracy, *others = (f"{metric:.1%}" for metric in metrics.mean(axis=0))
        rows.append((name, accuracy, error, *others))
    console.print(build_table((parameter_name, _METRIC_NAMES[0], "Std. error", *_METRIC_NAMES[1:]), rows))


def print_model_summary(model: Model[SpeckleCard]) -> None:
    """Print the model's expected removal rates, its network and its measurement time."""
    card = model.card
    rows = []
    for label, name in enumerate(card.classes):
        removals = (compute_thresholds(model.held_out, [label], loss).expected_removal for loss in _GOOD_LOSSES)
        rows.append((name, *(f"{removal:.1%}" for removal in removals)))
    console.print(
        build_table(("Accepted class", *(f"Others removed\nat good_loss {loss}" for loss in _GOOD_LOSSES)), rows)
    )
    measurement = (
        f"{card.map_kind.label} of {card.frame_count} frames, {card.frame_count / card.fps:.1f} s at {card.fps:g} fps"
    )
    hint = "`seedline compare --method speckle` shows the accuracy with fewer frames"
    lines = [("Network", f"{card.method}, {card.size_px} pixels per side"), ("Measurement", measurement), ("", hint)]
    if (min_class_size := int(np.bincount(model.held_out["label"]).min())) < _MIN_RECOMMENDED_SEEDS:
        lines.append(format_small_class_warning(min_class_size, "tested seeds"))
    console.print(build_key_value_table(lines))
    print_simulation_notice(simulated=card.simulated)
