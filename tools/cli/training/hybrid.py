"""`seedline train --method hybrid` and `seedline compare --method hybrid`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from seedline.models.errors import InputError
from seedline.models.training.options import BackboneBlock, ClassifierType
from seedline.tools.cli.options import (
    DataDirectories,
    JsonFile,
    ModelOutputFile,
    RandomSeed,
    TrainingScale,
    Variety,
    require_train_extra,
    resolve_class_name,
)

if TYPE_CHECKING:
    from rich.table import Table

    from seedline.models.training.dataset import ProgressCallback
    from seedline.models.training.methods.hybrid.comparison import ComparisonResult
    from seedline.models.training.methods.hybrid.splits import DatasetSplit

_MAX_SEEDS_PER_SIDE = 12_000  # of the train/test split


def train_hybrid_model(
    data: DataDirectories,
    output_path: ModelOutputFile,
    mm_per_px: TrainingScale = None,
    block: Annotated[
        BackboneBlock,
        typer.Option("--features", case_sensitive=False, help="A block of VGG16, or of ResNet-50's last stage."),
    ] = BackboneBlock.VGG16_3,
    classifier: Annotated[
        ClassifierType,
        typer.Option(case_sensitive=False, metavar="[lr|svm]", help="Logistic regression, or a linear SVM."),
    ] = ClassifierType.LR,
    variety: Variety = None,
    max_view_count: Annotated[
        int,
        typer.Option(
            "--views",
            metavar="N",
            min=200,
            max=20_000,
            help="The maximum number of colour views to train on. A view is one seed rendered on a belt.",
        ),
    ] = 6000,
    seed: RandomSeed = 0,
) -> None:
    """Fit a linear classifier on ImageNet features of seeds, and write an INT8 model."""
    from seedline.models.io.images import list_class_images
    from seedline.models.training.configs import HybridConfig
    from seedline.tools.cli.training.image_training import run_image_training

    config = HybridConfig(
        mm_per_px=mm_per_px,
        block=block,
        classifier=classifier,
        variety=None if variety is None else resolve_class_name(variety, list_class_images(data)),
        max_view_count=max_view_count,
        seed=seed,
    )
    run_image_training(data, output_path, config)


def compare_hybrid_classifiers(
    data: DataDirectories,
    test_directories: Annotated[
        list[Path] | None,
        typer.Option("--check", metavar="DIRECTORY", help="Test on these classes. Default: a third of DATA's sources."),
    ] = None,
    mm_per_px: TrainingScale = None,
    blocks: Annotated[
        list[BackboneBlock] | None,
        typer.Option("--features", case_sensitive=False, help="Only this block. May be repeated."),
    ] = None,
    classifiers: Annotated[
        list[ClassifierType] | None,
        typer.Option("--classifier", case_sensitive=False, help="Only this classifier. May be repeated."),
    ] = None,
    varieties: Annotated[
        list[str] | None,
        typer.Option("--variety", metavar="CLASS", help="Only this class against the rest. May be repeated."),
    ] = None,
    all_classes: Annotated[
        bool, typer.Option("--all-classes", help="Distinguish all classes at once, not each from the rest.")
    ] = False,
    max_seeds: Annotated[
        int | None,
        typer.Option("--most-seeds", metavar="N", min=2, help="Train on at most N seeds per class, and test on N."),
    ] = None,
    json_path: JsonFile = None,
    seed: RandomSeed = 0,
) -> None:
    """Print the rice paper's tables: six sets of ImageNet features, each with six classifiers."""
    import numpy as np

    from seedline.models.io.images import list_class_images
    from seedline.models.io.output import open_json_output
    from seedline.models.training.methods.hybrid.splits import subsample_split
    from seedline.tools.output.terminal import console, show_progress_bars

    require_train_extra()
    classes = list_class_images(data)
    if test_directories and set(map(str.casefold, list_class_images(test_directories))) != set(
        map(str.casefold, classes)
    ):
        raise InputError(f"{test_directories[0]}: --check needs the same classes as DATA: {', '.join(classes)}.")
    requested = varieties or ([] if all_classes else classes)
    compared_varieties: list[str | None] = list(dict.fromkeys(resolve_class_name(name, classes) for name in requested))
    if all_classes:
        compared_varieties.append(None)
    max_per_class = min(max_seeds or _MAX_SEEDS_PER_SIDE, _MAX_SEEDS_PER_SIDE // len(classes))

    with open_json_output(json_path) as write_json, show_progress_bars() as progress:
        split = _read_split(data, test_directories, mm_per_px, progress)
        split = subsample_split(split, max_per_class, np.random.default_rng(seed))
        # This imports torch, which is slow, so it follows the checks of the data.
        from seedline.models.training.methods.hybrid.comparison import ComparisonConfig, run_comparison

        config = ComparisonConfig(
            blocks=blocks or list(BackboneBlock),
            classifiers=[classifier for classifier in ClassifierType if not classifiers or classifier in classifiers],
            varieties=compared_varieties,
            seed=seed,
        )
        results = []
        for block_results in run_comparison(split, config, progress):
            console.print(_build_block_table(block_results))
            results += [result.to_json() for result in block_results]
        write_json(
            {"format": 1, "training_seeds": len(split.training), "test_seeds": len(split.test), "results": results}
        )
    console.print(
        f"Accuracy is the mean of the classes' recalls, on {len(split.test):,} seeds from other photographs "
        f"than the {len(split.training):,} training seeds."
    )


def _read_split(
    directories: list[Path], test_directories: list[Path] | None, mm_per_px: float | None, progress: "ProgressCallback"
) -> "DatasetSplit":
    from seedline.models.training.dataset import read_image_dataset
    from seedline.models.training.methods.hybrid.splits import split_by_source, split_with_test_set
    from seedline.tools.output.terminal import print_warning

    dataset = read_image_dataset(directories, progress, mm_per_px)
    if not test_directories:
        return split_by_source(dataset)
    test_set = read_image_dataset(
        test_directories, lambda _, fraction: progress("Reading test images", fraction), mm_per_px, for_testing=True
    )
    split = split_with_test_set(dataset, test_set)
    if split.excluded_count:
        print_warning(
            f"{split.excluded_count:,} seeds of --check, or their sources, are also in DATA. They are not tested."
        )
    return split


def _build_block_table(results: "list[ComparisonResult]") -> "Table":
    """Tabulate one block's results, with a row per variety and a column per classifier."""
    from statistics import mean

    from seedline.edge.reports.formatting import format_percent
    from seedline.tools.output.terminal import build_table

    classifiers = list(dict.fromkeys(result.classifier for result in results))
    varieties = list(dict.fromkeys(result.variety for result in results))
    cells = {(result.variety, result.classifier): result for result in results}
    rows = [
        (variety or "All classes", *(format_percent(cells[variety, column].accuracy) for column in classifiers))
        for variety in varieties
    ]
    named_varieties = [variety for variety in varieties if variety is not None]
    if len(named_varieties) > 1:
        means = (mean(cells[variety, column].accuracy for variety in named_varieties) for column in classifiers)
        rows.insert(len(named_varieties), ("Mean", *map(format_percent, means)))
    durations_s = (max(cells[variety, column].duration_s for variety in varieties) for column in classifiers)
    rows.append(("Longest fit", *(f"{duration_s:.2f} s" for duration_s in durations_s)))
    return build_table((results[0].block.value, *(classifier.name for classifier in classifiers)), rows)
