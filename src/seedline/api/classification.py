"""Public functions that load, apply, evaluate and train models."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any, get_args

from seedline.api.opencv_threads import limit_opencv_threads
from seedline.models import classifier
from seedline.models.arrays import Array
from seedline.models.classifier import SeedPrediction
from seedline.models.errors import InputError
from seedline.models.evaluation import metrics
from seedline.models.evaluation.results import EvaluationResult
from seedline.models.io.listing import PathLike
from seedline.models.model_file import Model, ModelCard, read_model
from seedline.models.runtimes.base import Precision, Runtime, RuntimeChoice
from seedline.models.runtimes.factory import open_runtime

ModelSource = Model[ModelCard] | PathLike
ImageSources = PathLike | Array | Iterable[PathLike | Array]


def load_model(path: PathLike) -> Model[ModelCard]:
    """Read and validate the model file at `path`. Raise `InputError` if it is missing, damaged or too new."""
    return read_model(path)


class Classifier:
    """A model in an open inference runtime, for a program that classifies images repeatedly.

    `model` is a loaded model or the path of a model file. `runtime` and `precision` are those of a profile's
    `inference` section. Use the classifier as a context manager, or call `close`.
    """

    def __init__(self, model: ModelSource, *, runtime: RuntimeChoice = "auto", precision: Precision = "int8") -> None:
        self.model = _resolve_model(model)
        self._runtime = _open_runtime(self.model, runtime, precision)

    @property
    def runtime_name(self) -> str:
        """The library, the device and the precision that run the model."""
        return self._runtime.name

    def classify_images(self, images: ImageSources, *, mm_per_px: float | None = None) -> list[SeedPrediction]:
        """Return one prediction for each seed in `images`, like `seedline.classify_images`."""
        with limit_opencv_threads():
            return classifier.classify_images(self.model, images, mm_per_px=mm_per_px, runtime=self._runtime)

    def close(self) -> None:
        """Release the runtime's threads and device memory."""
        self._runtime.close()

    def __enter__(self) -> "Classifier":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def classify_images(
    model: ModelSource,
    images: ImageSources,
    *,
    mm_per_px: float | None = None,
    runtime: RuntimeChoice = "auto",
    precision: Precision = "int8",
) -> list[SeedPrediction]:
    """Find and classify the seeds in `images`, and return one prediction for each seed, in image order.

    An image is a file path, or a uint8 array that is BGR or grey. A directory stands for all images below it.
    `mm_per_px` defaults to the scale that `seedline capture` recorded, or else to that of the training images.
    """
    with Classifier(model, runtime=runtime, precision=precision) as open_classifier:
        return open_classifier.classify_images(images, mm_per_px=mm_per_px)


def evaluate_model(
    model: ModelSource,
    data: PathLike | Iterable[PathLike],
    *,
    mm_per_px: float | None = None,
    runtime: RuntimeChoice = "auto",
    precision: Precision = "int8",
) -> EvaluationResult:
    """Test `model` on labelled `data`, which is class directories or their parent, as `seedline evaluate` does."""
    loaded_model = _resolve_model(model)
    with limit_opencv_threads(), closing(_open_runtime(loaded_model, runtime, precision)) as model_runtime:
        return metrics.evaluate_model(loaded_model, data, mm_per_px=mm_per_px, runtime=model_runtime)


def train_model(
    data: PathLike | Iterable[PathLike],
    output_path: PathLike | None = None,
    *,
    method: str = "compact",
    progress: Callable[[str, float], None] = lambda _title, _fraction: None,
    **options: Any,
) -> Model[ModelCard]:
    """Train a model on `data`, which is class directories or their parent. This needs the `train` extra.

    `options` are the settings of `method`, such as `mm_per_px` and `effort`. With `output_path`, the model is also
    written there, and an interrupted training resumes. `progress` receives each stage's title and completed fraction.
    """
    from seedline.models.training.methods import registry

    with limit_opencv_threads():
        return registry.train_model(data, method, output_path=output_path, progress=progress, **options)


def _resolve_model(model: ModelSource) -> Model[ModelCard]:
    return model if isinstance(model, Model) else load_model(model)


def _open_runtime(model: Model[ModelCard], runtime: RuntimeChoice, precision: Precision) -> Runtime:
    for name, value, choices in (("runtime", runtime, RuntimeChoice), ("precision", precision, Precision)):
        if value not in get_args(choices):
            raise InputError(f"{name}: {value!r} is not valid. Use one of: {', '.join(get_args(choices))}.")
    return open_runtime(model, runtime, precision, warnings.warn, threads=0)
