"""Arguments, options and validators that several commands share."""

import functools
import inspect
import math
import re
from collections.abc import Callable, Collection
from dataclasses import fields, is_dataclass
from enum import Enum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from seedline.models.errors import InputError
from seedline.models.io.listing import find_class_index


class RuntimeName(str, Enum):
    """The values of `--runtime`, which are those of a machine profile's `inference` section."""

    AUTO = "auto"
    ONNXRUNTIME = "onnxruntime"
    TENSORRT = "tensorrt"


class PrecisionName(str, Enum):
    """The values of `--precision`, which are those of a machine profile's `inference` section."""

    INT8 = "int8"
    FP16 = "fp16"
    FP32 = "fp32"


RuntimeOption = Annotated[RuntimeName, typer.Option(case_sensitive=False, help="auto is TensorRT, if it can be used.")]
PrecisionOption = Annotated[
    PrecisionName, typer.Option(case_sensitive=False, help="The model's numeric precision. fp16 needs TensorRT.")
]


def validate_positive(value: float | None) -> float | None:
    """Return `value` if it is None or a finite number above 0, and otherwise raise BadParameter."""
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("it must be a number above 0.")
    return value


MachineFile = Annotated[Path, typer.Argument(metavar="MACHINE", help="The machine profile (YAML).")]
RecipeFile = Annotated[Path, typer.Argument(metavar="RECIPE", help="The recipe (YAML).")]
OptionalMachineFile = Annotated[Path | None, typer.Argument(metavar="MACHINE", help="Default: the demo's line.")]
OptionalRecipeFile = Annotated[Path | None, typer.Argument(metavar="RECIPE", help="Needed with a machine.")]
JsonFile = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write the result as JSON.")]
VideoFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Save the frames with their verdicts: a .mp4 or .avi file, or a directory of PNGs."
    ),
]
RandomSeed = Annotated[
    int, typer.Option("--seed", min=0, max=2**32 - 1, metavar="N", help="Fixes every random choice.")
]


ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file.")]
InputScale = Annotated[
    float | None,
    typer.Option(
        "--mm-per-px",
        metavar="X",
        callback=validate_positive,
        help="The images' scale. Default: as captured, or as in training.",
    ),
]


DataDirectories = Annotated[
    list[Path], typer.Argument(metavar="DATA...", help="A directory of class directories, or the class directories.")
]
ModelOutputFile = Annotated[Path, typer.Option("--out", metavar="MODEL", help="The model file to write.")]
TrainingScale = Annotated[
    float | None,
    typer.Option(
        "--mm-per-px",
        metavar="X",
        callback=validate_positive,
        help="The images' scale. Without it, size is ignored.",
    ),
]
Effort = Annotated[float, typer.Option("--effort", metavar="X", min=0.01, max=100, help="Scales the training time.")]
Variety = Annotated[
    str | None, typer.Option(metavar="CLASS", help="Learn this class against all others together, not each class.")
]


def resolve_class_name(variety: str, classes: Collection[str]) -> str:
    """Return the class that `--variety` names. Raise InputError if `classes` has no match."""
    if (class_index := find_class_index(variety, names := list(classes))) is None:
        raise InputError(f"--variety: there is no class '{variety}'. The directories give: {', '.join(names)}.")
    return names[class_index]


def parse_size_px(option: str, text: str, min_px: int, max_px: int) -> tuple[int, int]:
    """Parse a size such as "170x75" for `option`. A single number means a square."""
    match = re.fullmatch(r"\s*(\d{1,4})\s*(?:[x*,\u00d7]\s*(\d{1,4})\s*)?", text.lower())
    first, second = map(int, match.groups(match[1])) if match else (0, 0)
    if not min_px <= min(first, second) <= max(first, second) <= max_px:
        raise InputError(f"{option}: '{text}' is not two sides from {min_px} to {max_px} pixels. Write it like 170x75.")
    return first, second


def require_train_extra() -> None:
    """Raise InputError unless the packages of the `train` extra are installed."""
    if not all(map(find_spec, ("torch", "timm", "onnx", "sklearn"))):
        raise InputError("This needs the train extra. In Seedline's source directory, run: pip install '.[train]'")


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate `command` so that Typer sees each dataclass parameter's fields as options.

    The command receives each group of options as one instance of its dataclass.
    """
    options: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            options += inspect.signature(groups[name]).parameters.values()
        else:
            options.append(parameter)

    @functools.wraps(command)
    def call_with_groups(*arguments: Any, **values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(
                **{field.name: values.pop(field.name) for field in fields(group) if field.name in values}
            )
        command(*arguments, **values)

    keyword_options = [option.replace(kind=option.KEYWORD_ONLY) for option in options]
    call_with_groups.__signature__ = inspect.Signature(keyword_options)  # type: ignore[attr-defined]
    call_with_groups.__annotations__ = {option.name: option.annotation for option in options}
    return call_with_groups
