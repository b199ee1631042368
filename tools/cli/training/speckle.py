"""`seedline train --method speckle` and `seedline compare --method speckle`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from seedline.models.speckle.map_types import MapKind
from seedline.models.training.options import SpeckleNetwork
from seedline.tools.cli.options import (
    DataDirectories,
    JsonFile,
    ModelOutputFile,
    RandomSeed,
    expand_option_groups,
    require_train_extra,
)

if TYPE_CHECKING:
    from seedline.models.speckle.dataset import SpeckleDataset
    from seedline.models.training.configs import SpeckleConfig
    from seedline.models.training.methods.speckle.train import FoldResult


@dataclass(frozen=True, slots=True)
class SpeckleTrainingOptions:
    """The options that `train` and `compare` share."""

    size_px: Annotated[
        int | None,
        typer.Option(
            "--size", metavar="PX", min=32, max=512, help="The network's input side. Default: 48 if compact, else 224."
        ),
    ] = None
    fold_count: Annotated[
        int, typer.Option("--folds", metavar="N", min=1, max=10, help="How many of the ten folds to test on.")
    ] = 10
    effort: Annotated[
        float, typer.Option(metavar="X", min=0.01, max=100, help="Scales the compact network's training time.")
    ] = 1.0
    frozen_stages: Annotated[
        int, typer.Option(metavar="N", min=0, max=5, help="How many stages of a pretrained network are frozen.")
    ] = 3
    epochs: Annotated[
        int, typer.Option(metavar="N", min=1, max=1000, help="The maximum number of epochs of a pretrained network.")
    ] = 30
    patience: Annotated[
        int, typer.Option(metavar="N", min=1, help="A pretrained network stops this many epochs after its best.")
    ] = 15
    seed: RandomSeed = 0

    def build_config(
        self, network: SpeckleNetwork, map_kind: MapKind | None, frame_count: int | None
    ) -> "SpeckleConfig":
        """Combine these options with a network and a map."""
        from seedline.models.training.configs import SpeckleConfig

        return SpeckleConfig(
            network=network,
            map_kind=map_kind,
            frame_count=frame_count,
            size_px=self.size_px,
            fold_count=self.fold_count,
            effort=self.effort,
            frozen_stages=self.frozen_stages,
            epochs=self.epochs,
            patience=self.patience,
            seed=self.seed,
        )


@expand_option_groups
def train_speckle_model(
    data: DataDirectories,
    output_path: ModelOutputFile,
    network: Annotated[
        SpeckleNetwork,
        typer.Option(case_sensitive=False, help="The fast compact one, or one of the paper's pretrained ones."),
    ] = SpeckleNetwork.COMPACT,
    map_kind: Annotated[
        MapKind | None,
        typer.Option("--map", case_sensitive=False, help="The kind of map to train on. Default: wgd, if stored."),
    ] = None,
    frame_count: Annotated[
        int | None,
        typer.Option(
            "--frames", metavar="N", help="How many frames the station will record. Default: the most stored."
        ),
    ] = None,
    *,
    options: SpeckleTrainingOptions,
) -> None:
    """Train a viability classifier on stored speckle maps, and write an INT8 model for the tray station."""
    from seedline.models.io.output import open_binary_output
    from seedline.models.model_file import write_model
    from seedline.tools.lab.speckle import training_summary
    from seedline.tools.output.terminal import console, show_progress_bars

    config = options.build_config(network, map_kind, frame_count)
    with open_binary_output(output_path) as file:
        dataset = _read_dataset(data, config)
        from seedline.models.training.methods.speckle.train import train_with_fold_results
        from seedline.models.training.nn.checkpoint import open_checkpoint_store

        with open_checkpoint_store(output_path) as checkpoints, show_progress_bars() as progress:
            model, folds = train_with_fold_results(dataset, config, progress, checkpoints)
            write_model(model, file)
    training_summary.print_fold_scores([(fold.best_epoch, fold.metrics) for fold in folds])
    training_summary.print_model_summary(model)
    console.print(f"\nWrote {output_path}.")


@expand_option_groups
def compare_speckle_configs(
    data: DataDirectories,
    json_path: JsonFile = None,
    map_kinds: Annotated[
        list[MapKind] | None,
        typer.Option("--map", case_sensitive=False, help="A kind of map to try. Default: all that are stored."),
    ] = None,
    frame_counts: Annotated[
        list[int] | None,
        typer.Option("--frames", metavar="N", help="A number of frames to try. Default: all that are stored."),
    ] = None,
    networks: Annotated[
        list[SpeckleNetwork] | None,
        typer.Option("--network", case_sensitive=False, help="A network to try. Default: compact."),
    ] = None,
    *,
    options: SpeckleTrainingOptions,
) -> None:
    """Cross-validate kinds of map, numbers of frames and networks. Repeat an option for each value to try.

    One option is varied at a time, while the other two keep their first values.
    """
    from seedline.models.io.output import open_json_output
    from seedline.models.training.methods.speckle.dataset import select_map_spec
    from seedline.tools.lab.speckle import training_summary
    from seedline.tools.output.terminal import print_simulation_notice, show_progress_bars

    networks = networks or [SpeckleNetwork.COMPACT]
    first_kind = map_kinds[0] if map_kinds else None
    first_frame_count = frame_counts[0] if frame_counts else None
    with open_json_output(json_path) as write_json:
        dataset = _read_dataset(data, options.build_config(networks[0], first_kind, first_frame_count))
        baseline = options.build_config(networks[0], *select_map_spec(dataset, first_kind, first_frame_count))
        variations = _list_variations(dataset, baseline, map_kinds or [], frame_counts or [], networks)
        from seedline.models.training.methods.speckle.train import cross_validate_config
        from seedline.models.training.nn.checkpoint import open_checkpoint_store

        results = {}
        with (
            open_checkpoint_store(json_path or Path("speckle-comparison")) as checkpoints,
            show_progress_bars() as progress,
        ):
            for config in dict.fromkeys(config for configs in variations.values() for config in configs.values()):
                config_progress = training_summary.combine_progress(progress, _format_title(config), config.fold_count)
                results[config] = cross_validate_config(dataset, config, config_progress, checkpoints)
        trials = [_serialize_trial(config, folds) for config, folds in results.items()]
        write_json({"simulated": dataset.simulated, "trials": trials})
    baseline_folds = [(fold.best_epoch, fold.metrics) for fold in results[baseline]]
    training_summary.print_fold_scores(baseline_folds, _format_title(baseline))
    for parameter_name, configs in variations.items():
        if len(configs) > 1:
            metrics = {value: [fold.metrics for fold in results[config]] for value, config in configs.items()}
            training_summary.print_comparison(parameter_name, metrics)
    print_simulation_notice(simulated=dataset.simulated)


def _read_dataset(directories: Sequence[Path], config: "SpeckleConfig") -> "SpeckleDataset":
    from seedline.models.training.methods.speckle.dataset import read_training_maps
    from seedline.tools.output.terminal import console

    require_train_extra()
    dataset = read_training_maps(directories, config)
    counts = ", ".join(f"{(dataset.labels == label).sum():,} {name}" for label, name in enumerate(dataset.classes))
    console.print(f"Training on {counts}, in {dataset.recording_indices.max() + 1} recordings.")
    return dataset


def _list_variations(
    dataset: "SpeckleDataset",
    baseline: "SpeckleConfig",
    map_kinds: Sequence[MapKind],
    frame_counts: Sequence[int],
    networks: Sequence[SpeckleNetwork],
) -> dict[str, dict[str, "SpeckleConfig"]]:
    """Return the configs that differ from `baseline` in one parameter, by parameter name and then by value."""
    from seedline.models.training.methods.speckle.dataset import select_map_spec

    def replace_map(map_kind: MapKind | None, frame_count: int | None) -> "SpeckleConfig":
        select_map_spec(dataset, map_kind, frame_count)  # raises InputError before any training starts
        return baseline.model_copy(update={"map_kind": map_kind, "frame_count": frame_count})

    specs = dataset.map_specs
    map_kinds = map_kinds or [kind for kind in MapKind if (kind, baseline.frame_count) in specs]
    frame_counts = frame_counts or sorted((count for kind, count in specs if kind is baseline.map_kind), reverse=True)
    return {
        "Map": {kind.label: replace_map(kind, baseline.frame_count) for kind in map_kinds},
        "Frames": {
            f"{count} ({count / dataset.fps:.1f} s)": replace_map(baseline.map_kind, count) for count in frame_counts
        },
        "Network": {network.value: baseline.model_copy(update={"network": network}) for network in networks},
    }


def _format_title(config: "SpeckleConfig") -> str:
    assert config.map_kind is not None
    return f"{config.map_kind.label} of {config.frame_count} frames, {config.network.value} network"


def _serialize_trial(config: "SpeckleConfig", folds: Sequence["FoldResult"]) -> dict[str, object]:
    assert config.map_kind is not None
    return {
        "map": config.map_kind.value,
        "frames": config.frame_count,
        "network": config.network.value,
        "folds": [{"best_epoch": fold.best_epoch, **fold.metrics.to_json()} for fold in folds],
    }
