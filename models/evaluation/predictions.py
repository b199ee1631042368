"""Running a model on labelled data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from seedline.models.adaptation.correction import NO_CORRECTION, PhotometricCorrection
from seedline.models.adaptation.crop_correction import correct_crops
from seedline.models.adaptation.sample_fit import fit_sample_correction, read_sampled_images
from seedline.models.arrays import Array
from seedline.models.errors import InputError
from seedline.models.evaluation.fingerprints import match_fingerprints
from seedline.models.evaluation.inputs import InputSource
from seedline.models.io.listing import find_class_index
from seedline.models.model_file import Model, ModelCard, build_held_out
from seedline.models.parallel import group_into_batches
from seedline.models.runtimes.base import Runtime


@dataclass(frozen=True, slots=True)
class DatasetPredictions:
    """A model's logits for every seed of a labelled data set."""

    label_names: tuple[str, ...]  # the model's classes, followed by the directories that match none of them
    rows: Array  # a held-out record per seed, in file order: `label` indexes `label_names`, `source` indexes `paths`
    is_training_seed: Array  # for each row, whether its fingerprint is in the model
    paths: list[Path]
    runtime_name: str
    is_simulated: bool  # the model or the data
    correction: PhotometricCorrection = NO_CORRECTION

    @property
    def empty_files(self) -> list[Path]:
        """The files in which no seed was found."""
        return [self.paths[index] for index in np.setdiff1d(np.arange(len(self.paths)), self.rows["source"])]

    def get_index_in_file(self, row_index: int) -> int:
        """Return the index of the seed at `row_index` among the seeds of its file."""
        return row_index - int(np.searchsorted(self.rows["source"], self.rows["source"][row_index]))


def predict_labelled_inputs(
    model: Model[ModelCard], source: InputSource, runtime: Runtime, progress: Callable[[float], None]
) -> DatasetPredictions:
    """Run `runtime` on every file of `source`. `progress` receives the completed fraction."""
    classes = model.card.classes
    other_directories = [name for name in source.files if find_class_index(name, classes) is None]
    if len(other_directories) == len(source.files):
        raise InputError(
            f"{source.files[other_directories[0]][0].parent}: no directory is named for one of the model's classes, "
            f"which are {', '.join(classes)}. Give one directory per class, or use `seedline classify`."
        )
    label_names = (*classes, *other_directories)
    directory_labels = [find_class_index(name, label_names) or 0 for name in source.files]
    file_labels = np.repeat(directory_labels, [len(class_paths) for class_paths in source.files.values()])
    paths = [path for class_paths in source.files.values() for path in class_paths]

    row_batches = []
    fingerprints = []
    read_inputs = partial(source.read_inputs, with_fingerprints=model.fingerprints is not None)
    sample, file_inputs = read_sampled_images(paths, read_inputs, lambda inputs: inputs.crops[~inputs.is_clump])
    correction = fit_sample_correction(model, runtime, sample)
    for batch in group_into_batches(enumerate(file_inputs), lambda item: len(item[1].crops)):
        progress((batch[-1][0] + 1) / len(paths))
        files = {index: inputs for index, inputs in batch if len(inputs.crops)}
        if not files:
            continue
        seed_counts = [len(inputs.crops) for inputs in files.values()]
        file_indices = np.repeat(list(files), seed_counts)
        rows = build_held_out(
            runtime.compute_logits(
                correct_crops(np.concatenate([inputs.crops for inputs in files.values()]), correction)
            ),
            file_labels[file_indices],
            file_indices,
            is_grey=np.repeat([inputs.is_grey for inputs in files.values()], seed_counts),
            is_clump=np.concatenate([inputs.is_clump for inputs in files.values()]),
            area_mm2=np.concatenate([inputs.area_mm2 for inputs in files.values()]),
        )
        row_batches.append(rows)
        fingerprints += [inputs.fingerprints for inputs in files.values() if inputs.fingerprints is not None]
    if not any(rows["label"].min() < len(classes) for rows in row_batches):
        raise InputError(
            f"{paths[0].parent}: no seed was found in the images. "
            "Seeds must lie on a plain background of another colour."
        )

    rows = np.concatenate(row_batches)
    is_training_seed = np.zeros(len(rows), bool)
    if fingerprints:
        is_training_seed[~rows["clump"]] = match_fingerprints(np.concatenate(fingerprints), model.fingerprints)
    is_simulated = model.card.simulated or source.simulated
    return DatasetPredictions(label_names, rows, is_training_seed, paths, runtime.name, is_simulated, correction)
