"""The classifiers of a tray station: one model per sensor, with one shared `good_loss` budget."""

import json
import math
from collections.abc import Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from seedline.edge.records.lot_recorder import SortingCriteria
from seedline.edge.settings.recipe import AcceptanceCriterion, Recipe
from seedline.edge.settings.tray import TrayProfile
from seedline.edge.tray.pocket_register import SensorResult
from seedline.edge.tray.sensors.base import SensorReading
from seedline.models.arrays import Array
from seedline.models.decision import AcceptanceThresholds, check_logits_finite, classify_scores, compute_thresholds
from seedline.models.errors import WarningCallback
from seedline.models.model_file import Model, ModelCard, read_model
from seedline.models.runtimes.base import Runtime
from seedline.models.runtimes.factory import open_runtime
from seedline.models.runtimes.onnx_runtime import open_cpu_runtime

_SENSOR_BY_MODEL_KIND = {"speckle": "speckle", "fusion": "ultrasound"}
_WORKER_COUNT = 2
_BATCH_SIZE = 5  # small, so that a group is divided evenly among the workers


class SelectedModel(NamedTuple):
    """A model that the recipe names, with the indices of its accepted classes."""

    file_name: str
    model: Model[ModelCard]
    accepted_indices: list[int]


@dataclass(frozen=True, slots=True)
class SensorClassifier:
    """Classifies one sensor's readings. It does not retain the graphs, which may take hundreds of megabytes."""

    file_name: str
    digest: str
    card: ModelCard
    held_out: Array
    accepted_indices: list[int]
    runtime: Runtime

    def submit_batches(
        self, readings: Sequence[SensorReading], thresholds: AcceptanceThresholds, executor: Executor
    ) -> list[Future[list[SensorResult]]]:
        """Submit `readings` to `executor` in batches, and return the futures in order."""
        batches = (readings[start : start + _BATCH_SIZE] for start in range(0, len(readings), _BATCH_SIZE))
        return [executor.submit(self.classify_readings, batch, thresholds) for batch in batches]

    def classify_readings(
        self, readings: Sequence[SensorReading], thresholds: AcceptanceThresholds
    ) -> list[SensorResult]:
        """Return a result for each reading. Raise `InferenceError` if the logits are not finite."""
        logits = self.runtime.compute_logits(np.stack([reading.model_input for reading in readings]))
        check_logits_finite(logits)
        classified = zip(classify_scores(logits, self.card.classes, thresholds), readings, strict=True)
        return [SensorResult(*prediction, reading) for prediction, reading in classified]


@dataclass(frozen=True, slots=True)
class TrayClassifiers:
    """The classifiers of all sensors that a recipe uses."""

    by_sensor: dict[str, SensorClassifier]

    def compute_thresholds(self, good_loss: float) -> dict[str, AcceptanceThresholds]:
        """Return thresholds by sensor whose expected losses sum to at most `good_loss`.

        Each model first gets an equal part of `good_loss`, and then whatever the others do not use.
        """
        classifiers = self.by_sensor
        thresholds_by_sensor = {
            name: compute_thresholds(classifier.held_out, classifier.accepted_indices, good_loss / len(classifiers))
            for name, classifier in classifiers.items()
        }
        for name, classifier in classifiers.items():
            used_loss = sum(
                thresholds.expected_loss for other, thresholds in thresholds_by_sensor.items() if other != name
            )
            thresholds_by_sensor[name] = compute_thresholds(
                classifier.held_out, classifier.accepted_indices, max(good_loss - used_loss, 0.0)
            )
        return thresholds_by_sensor

    def build_criteria(self, thresholds_by_sensor: dict[str, AcceptanceThresholds]) -> SortingCriteria:
        """Combine the sensors' thresholds into the criteria that are recorded with a lot.

        The models' errors are assumed to be independent. The lowest expected removal is reported for all of them.
        """
        classifiers = self.by_sensor.values()
        all_thresholds = thresholds_by_sensor.values()
        with_removal = [thresholds for thresholds in all_thresholds if thresholds.expected_removal is not None]
        weakest = min(with_removal, key=lambda thresholds: thresholds.expected_removal or 0.0, default=None)
        return SortingCriteria(
            variety=json.dumps(
                [classifier.card.classes[index] for classifier in classifiers for index in classifier.accepted_indices]
            ),
            runtime="; ".join(dict.fromkeys(classifier.runtime.name for classifier in classifiers)),
            model=", ".join(classifier.file_name for classifier in classifiers),
            model_digest=" ".join(classifier.digest for classifier in classifiers),
            expected_loss=round(1 - math.prod(1 - thresholds.expected_loss for thresholds in all_thresholds), 12),
            expected_removal=weakest.expected_removal if weakest else None,
            effective_sample_sizes=(
                min(thresholds.effective_sample_sizes[0] for thresholds in all_thresholds),
                weakest.effective_sample_sizes[1] if weakest else 0.0,
            ),
        )

    def close(self) -> None:
        """Close every runtime."""
        for classifier in self.by_sensor.values():
            classifier.runtime.close()


def create_classifier_pool() -> ThreadPoolExecutor:
    """Create the thread pool that runs inference off the machine loop."""
    return ThreadPoolExecutor(_WORKER_COUNT, "classifier")


def read_tray_models(profile: TrayProfile, recipe: Recipe) -> dict[str, SelectedModel]:
    """Read and validate the recipe's models, and return them by sensor name."""
    models: dict[str, SelectedModel] = {}
    for criterion in recipe.criteria:
        (sensor_name, model) = _read_criterion_model(criterion, profile, recipe)
        file_name = criterion.model.name
        if sensor_name in models:
            raise recipe.make_error(
                "also", f"{models[sensor_name].file_name} and {file_name} are both for {sensor_name}. Keep one."
            )
        if not profile.is_simulated:
            recipe.reject_simulated_model(model.card, criterion)
        models[sensor_name] = SelectedModel(
            file_name, model, recipe.find_accepted_indices(model.card.classes, file_name, criterion)
        )
    return models


def load_classifiers(profile: TrayProfile, recipe: Recipe, warn: WarningCallback) -> TrayClassifiers:
    """Open and warm up a runtime for each of the recipe's models."""
    classifiers = {}
    inference = profile.inference
    with ExitStack() as cleanup:
        for sensor_name, (file_name, model, accepted_indices) in read_tray_models(profile, recipe).items():
            runtime: Runtime
            if sensor_name == "ultrasound":  # a few small matrices, which neither a GPU nor INT8 would speed up
                runtime = open_cpu_runtime(model)
            else:
                runtime = open_runtime(model, inference.runtime, inference.precision, warn)
            cleanup.enter_context(closing(runtime))
            runtime.compute_logits(model.samples[:1])  # warm-up: the first call is the slowest
            classifiers[sensor_name] = SensorClassifier(
                file_name, model.digest, model.card, model.held_out, accepted_indices, runtime
            )
        cleanup.pop_all()
    return TrayClassifiers(classifiers)


def _read_criterion_model(
    criterion: AcceptanceCriterion, profile: TrayProfile, recipe: Recipe
) -> tuple[str, Model[ModelCard]]:
    """Return the name of the sensor that the criterion's model needs, and the model."""
    key = "model" if criterion is recipe else "also.model"
    file_name = criterion.model.name
    model = read_model(criterion.model, ModelCard)
    if not (sensor_name := _SENSOR_BY_MODEL_KIND.get(model.card.kind)):
        kinds = " or ".join(_SENSOR_BY_MODEL_KIND)
        raise recipe.make_error(
            key, f"{file_name} is a {model.card.kind} model, and a tray station needs a {kinds} model."
        )
    if sensor_name not in profile.sensors:
        raise recipe.make_error(
            key, f"{file_name} needs the {sensor_name} sensor, and {profile.path} has no `{sensor_name}` section."
        )
    return sensor_name, model
