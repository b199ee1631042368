"""`seedline train --method fusion` and `seedline compare --method fusion`."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from seedline.models.errors import InputError
from seedline.models.heat_damage.options import (
    FusionClassifierType,
    FusionMode,
    SensorSelection,
    TextureDescriptor,
    TraceFeatureSet,
)
from seedline.tools.cli.options import (
    DataDirectories,
    JsonFile,
    ModelOutputFile,
    expand_option_groups,
    require_train_extra,
)
from seedline.tools.cli.trace_options import TraceOptions

if TYPE_CHECKING:
    from seedline.models.heat_damage.dataset import KernelDataset
    from seedline.models.training.methods.fusion.config import FusionConfig

_CONTROL_CLASS_NAMES = ("sound", "control", "healthy", "good", "normal", "undamaged", "untreated")

SensorsOption = Annotated[
    SensorSelection,
    typer.Option(case_sensitive=False, help="Train on all file types that are found, or on one sensor alone."),
]
FeaturesOption = Annotated[
    TraceFeatureSet,
    typer.Option(case_sensitive=False, help="Which features of a trace: the paper's four, or all eleven."),
]


@expand_option_groups
def run_fusion_training(
    data: DataDirectories,
    out: ModelOutputFile,
    sensors: SensorsOption = SensorSelection.AUTO,
    features: FeaturesOption = TraceFeatureSet.ALL,
    texture: Annotated[
        TextureDescriptor, typer.Option(case_sensitive=False, help="Which texture features of an image.")
    ] = TextureDescriptor.ALL,
    fusion: Annotated[
        FusionMode, typer.Option(case_sensitive=False, help="Join the two sensors' canonical variates, or add them.")
    ] = FusionMode.CONCAT,
    classifier: Annotated[
        FusionClassifierType,
        typer.Option(case_sensitive=False, help="A small network, an SVM, or an SVM tuned by a swarm."),
    ] = FusionClassifierType.PSO_SVM,
    *,
    traces: TraceOptions,
) -> None:
    """Train a heat-damage model for the tray station on ultrasound traces, infrared images or both."""
    from seedline.models.io.output import open_binary_output
    from seedline.models.model_file import write_model
    from seedline.tools.lab.ultrasound.training_summary import print_training_summary
    from seedline.tools.output.terminal import console, show_progress_bars

    require_train_extra()
    config = _build_config(sensors, traces).model_copy(
        update={"features": features, "texture": texture, "fusion": fusion, "classifier": classifier}
    )
    with open_binary_output(out) as file, show_progress_bars() as progress:
        dataset = _read_dataset(data, config, progress)
        from seedline.models.training.methods.fusion.train import train as train_fusion_model

        model = train_fusion_model(dataset, config, progress)
        write_model(model, file)
    print_training_summary(model)
    console.print(f"\nWrote {out}.")


@expand_option_groups
def compare_fusion_configs(
    data: DataDirectories,
    json: JsonFile = None,
    control: Annotated[
        str | None, typer.Option(metavar="CLASS", help="The undamaged class. Default: one named sound or control.")
    ] = None,
    damaged: Annotated[
        str | None,
        typer.Option(metavar="CLASS", help="The class for tables 2 and 3. Default: the easiest in training."),
    ] = None,
    repeats: Annotated[int, typer.Option(metavar="N", min=1, max=100, help="How many random splits to average.")] = 1,
    shuffle_labels: Annotated[
        bool, typer.Option("--shuffle-labels", help="Look for a leak: test accuracy must fall to chance.")
    ] = False,
    sensors: SensorsOption = SensorSelection.AUTO,
    features: FeaturesOption = TraceFeatureSet.FOUR,
    *,
    traces: TraceOptions,
) -> None:
    """Print the heat-damage paper's three tables: ultrasound alone, texture alone, and the two fused."""
    from seedline.models.heat_damage.dataset import list_kernel_files
    from seedline.models.io.output import open_json_output
    from seedline.tools.lab.ultrasound.training_summary import print_comparison
    from seedline.tools.output.terminal import console, print_simulation_notice, show_progress_bars

    class_subsets, selected_subset = _build_class_subsets(list_kernel_files(data, sensors)[0], control, damaged)
    require_train_extra()
    with open_json_output(json) as write_json, show_progress_bars() as progress:
        dataset = _read_dataset(data, _build_config(sensors, traces), progress)
        from seedline.models.training.methods.fusion.comparison import FusionComparisonConfig, compare_fusion_variants

        config = FusionComparisonConfig(features, repeats, shuffle_labels, traces.seed)
        cells = compare_fusion_variants(dataset, class_subsets, selected_subset, config, partial(progress, "Comparing"))
        json_cells = [cell.to_json(dataset.classes) for cell in cells]
        write_json(
            {"simulated": dataset.simulated, "shuffled": shuffle_labels, "repeats": repeats, "cells": json_cells}
        )
    print_comparison(cells, dataset.classes)
    note = " The labels were shuffled, so a higher test accuracy is random or a leak." if shuffle_labels else ""
    console.print(
        f"A quarter of the kernels is held out for the test. Chance is {1 / len(class_subsets[0]):.0%}.{note}"
    )
    print_simulation_notice(simulated=dataset.simulated)


def _build_config(sensors: SensorSelection, traces: TraceOptions) -> "FusionConfig":
    from seedline.models.training.methods.fusion.config import FusionConfig

    return FusionConfig(
        sensors=sensors,
        sample_rate_hz=traces.sample_rate_hz,
        channel=traces.channel,
        trace_analysis=traces.analysis_config,
        seed=traces.seed,
    )


def _read_dataset(
    directories: Sequence[Path], config: "FusionConfig", progress: Callable[[str, float], None]
) -> "KernelDataset":
    from seedline.models.training.methods.fusion.config import read_dataset
    from seedline.tools.output.terminal import print_warning

    dataset = read_dataset(directories, config, progress)
    if reasons := dataset.exclusion_reasons:
        print_warning(f"Excluded {len(reasons):,} of the kernels. The first: {reasons[0]}.")
    return dataset


def _build_class_subsets(
    classes: Sequence[str], control: str | None, damaged: str | None
) -> tuple[list[tuple[int, ...]], tuple[int, ...] | None]:
    """Return each damaged class paired with the control, and the requested pair.

    Without a control class, there is one subset of all classes.
    """
    names = [name.casefold() for name in classes]
    for option, name in (("--control", control), ("--damaged", damaged)):
        if name and name.casefold() not in names:
            raise InputError(f"{option}: there is no class '{name}'. The classes are {', '.join(classes)}.")
    control = control.casefold() if control else next((name for name in _CONTROL_CLASS_NAMES if name in names), None)
    if damaged and control in (None, damaged.casefold()):
        raise InputError("--damaged: name a different class with --control, to compare it with.")
    if control is None or len(classes) < 2:
        return [tuple(range(len(classes)))], None
    subsets = {name: (label, names.index(control)) for label, name in enumerate(names) if name != control}
    return list(subsets.values()), subsets[damaged.casefold()] if damaged else None
