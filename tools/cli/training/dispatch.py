"""`seedline train` and `seedline compare`. Each passes its arguments to the command of the selected `--method`."""

import inspect
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Annotated, Any, NamedTuple, TypeVar

import typer

from seedline.tools.cli.training import compact, fusion, hybrid, speckle, vgg16

PASS_THROUGH: dict[str, Any] = {
    "add_help_option": False,
    "context_settings": {"allow_extra_args": True, "ignore_unknown_options": True},
}
"""The Typer settings that make a command leave unknown options, including `--help`, to the method's command."""

MethodT = TypeVar("MethodT", bound=Enum)


class TrainingMethodName(str, Enum):
    """The values of `seedline train --method`."""

    COMPACT = "compact"
    HYBRID = "hybrid"
    VGG16 = "vgg16"
    SPECKLE = "speckle"
    FUSION = "fusion"


class ComparisonMethodName(str, Enum):
    """The values of `seedline compare --method`."""

    HYBRID = "hybrid"
    SPECKLE = "speckle"
    FUSION = "fusion"


class _MethodCommand(NamedTuple):
    function: Callable[..., None]
    description: str  # shown in the help of every method


_TRAINING_COMMANDS = {
    TrainingMethodName.COMPACT: _MethodCommand(
        compact.train_compact_model, "Images, for the belt. The default: start here."
    ),
    TrainingMethodName.HYBRID: _MethodCommand(
        hybrid.train_hybrid_model, "The rice purity paper's method. Far slower on the sorter."
    ),
    TrainingMethodName.VGG16: _MethodCommand(
        vgg16.train_transfer_model, "The species paper's method. Slower still; best with a GPU."
    ),
    TrainingMethodName.SPECKLE: _MethodCommand(
        speckle.train_speckle_model, "Laser speckle maps, for viability on the tray."
    ),
    TrainingMethodName.FUSION: _MethodCommand(
        fusion.run_fusion_training, "Ultrasound and infrared, for heat damage on the tray."
    ),
}
_COMPARISON_COMMANDS = {
    ComparisonMethodName.HYBRID: _MethodCommand(
        hybrid.compare_hybrid_classifiers, "Images: ImageNet features and classifiers. The default."
    ),
    ComparisonMethodName.SPECKLE: _MethodCommand(
        speckle.compare_speckle_configs, "Laser speckle recordings: maps and networks."
    ),
    ComparisonMethodName.FUSION: _MethodCommand(
        fusion.compare_fusion_configs, "Ultrasound and infrared: textures, fusions and classifiers."
    ),
}


def dispatch_training(
    context: typer.Context,
    method: Annotated[TrainingMethodName, typer.Option(case_sensitive=False)] = TrainingMethodName.COMPACT,
) -> None:
    """Train a model on class directories of images or measurements."""
    _dispatch_method(context, method, _TRAINING_COMMANDS)


def dispatch_comparison(
    context: typer.Context,
    method: Annotated[ComparisonMethodName, typer.Option(case_sensitive=False)] = ComparisonMethodName.HYBRID,
) -> None:
    """Compare a paper's methods on your own data."""
    _dispatch_method(context, method, _COMPARISON_COMMANDS)


def _dispatch_method(context: typer.Context, method: MethodT, commands: Mapping[MethodT, _MethodCommand]) -> None:
    """Parse the remaining arguments of `context` with the command of `method`, and run it."""
    function = commands[method].function
    method_list = "\n".join(f"  {name.value:9}{command.description}" for name, command in commands.items())
    # Click does not wrap a paragraph that starts with \b.
    help_text = (
        f"{inspect.getdoc(function)}\n\n\b\nChoose --method by your data. Each has its own --help.\n{method_list}"
    )
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(help=help_text)(function)
    typer.main.get_command(app).main(context.args, f"seedline {context.info_name} --method {method.value}")
