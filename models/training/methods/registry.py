"""The table of training methods, and `train_model`, which runs any of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from seedline.models.errors import InputError
from seedline.models.io.listing import PathLike, to_path_list
from seedline.models.io.output import open_binary_output
from seedline.models.model_file import Model, ModelCard, write_model
from seedline.models.training.configs import (
    CompactConfig,
    HybridConfig,
    ImageTrainingConfig,
    SpeckleConfig,
    TrainingConfig,
    TransferConfig,
)
from seedline.models.training.dataset import ImageDataset, ProgressCallback, read_image_dataset
from seedline.models.training.methods.fusion import config as fusion
from seedline.models.training.methods.speckle.dataset import read_training_maps

if TYPE_CHECKING:
    from seedline.models.training.nn.checkpoint import CheckpointStore

_TRAINING_PACKAGES = ("torch", "timm", "onnx", "sklearn")


@dataclass(frozen=True, slots=True)
class TrainingMethod:
    """A method's settings class, its data set reader and the module that trains it.

    The module defines `train(dataset, config, progress, checkpoints) -> Model`. It is imported only after the data set
    has been read, so that invalid data is reported before the slow import of torch.
    """

    config_type: type[TrainingConfig]
    read_dataset: Callable[[Sequence[Path], Any, ProgressCallback], Any]  # takes directories, config and progress
    module_name: str  # relative to this package

    def train(
        self, dataset: object, config: TrainingConfig, progress: ProgressCallback, checkpoints: "CheckpointStore"
    ) -> Model[ModelCard]:
        """Import the method's module and call its `train` function."""
        model: Model[ModelCard] = import_module(self.module_name, __package__).train(
            dataset, config, progress, checkpoints
        )
        return model


def read_training_images(
    directories: Sequence[Path], config: ImageTrainingConfig, progress: ProgressCallback
) -> ImageDataset:
    """Read the data set of any method for seed images."""
    good_only = isinstance(config, CompactConfig) and config.good_only
    return read_image_dataset(directories, progress, config.mm_per_px, good_only=good_only)


TRAINING_METHODS = {
    "compact": TrainingMethod(CompactConfig, read_training_images, ".compact.train"),
    "hybrid": TrainingMethod(HybridConfig, read_training_images, ".hybrid.train"),
    "vgg16": TrainingMethod(TransferConfig, read_training_images, ".transfer"),
    "speckle": TrainingMethod(SpeckleConfig, read_training_maps, ".speckle.train"),
    "fusion": TrainingMethod(fusion.FusionConfig, fusion.read_dataset, ".fusion.train"),
}


def train_model(
    data: PathLike | Iterable[PathLike],
    method: str | TrainingConfig = "compact",
    *,
    output_path: PathLike | None = None,
    progress: ProgressCallback = lambda _title, _fraction: None,
    on_dataset: Callable[[Any], None] = lambda _dataset: None,
    **options: object,
) -> Model[ModelCard]:
    """Train a model on `data`: class directories, or their parent directories. This needs the `train` extra.

    `method` is a method's name, with `options` for the fields of its config class, or an instance of that class.
    With `output_path`, the model is also written there, and an interrupted training resumes from checkpoints beside it.
    `on_dataset` receives the data set before training starts. Warnings go to the `seedline.models.training` logger.
    """
    training_method, config = _resolve_method(method, options)
    directories = to_path_list(data)
    if not all(map(find_spec, _TRAINING_PACKAGES)):
        raise InputError("Training needs the train extra. In Seedline's directory, run: pip install '.[train]'")
    model_path = None if output_path is None else Path(output_path)
    with open_binary_output(model_path) as file:  # opened first, so that an unwritable path fails before training
        dataset = training_method.read_dataset(directories, config, progress)
        on_dataset(dataset)
        from seedline.models.training.nn.checkpoint import open_checkpoint_store

        with open_checkpoint_store(model_path) as checkpoints:
            model = training_method.train(dataset, config, progress, checkpoints)
            if model_path:
                write_model(model, file)
    return model


def _resolve_method(method: str | TrainingConfig, options: dict[str, object]) -> tuple[TrainingMethod, TrainingConfig]:
    if isinstance(method, TrainingConfig):
        training_method = next(
            (entry for entry in TRAINING_METHODS.values() if entry.config_type is type(method)), None
        )
        options = dict(method) | options
    else:
        training_method = TRAINING_METHODS.get(method)
    if training_method is None:
        raise InputError(f"method: {method!r} is not a training method. Use one of: {', '.join(TRAINING_METHODS)}.")
    config_type = training_method.config_type
    try:
        return training_method, config_type.model_validate(options)
    except ValidationError as error:
        detail = error.errors()[0]
        raise InputError(
            f"{'.'.join(map(str, detail['loc']))}: {detail['msg']} (got {detail['input']!r}). "
            f"The options of {config_type.__name__} are {', '.join(config_type.model_fields)}."
        ) from None
