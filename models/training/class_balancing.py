"""Class-balanced sampling of seeds, as in the species and rice papers, and batches for rendering them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from seedline.models.arrays import Array
from seedline.models.crop_format import CropFormat
from seedline.models.errors import InputError
from seedline.models.io.listing import find_class_index
from seedline.models.training.belt_rendering import RenderedViews, render_views
from seedline.models.training.dataset import ImageDataset

MAX_VIEWS_PER_SEED = 8  # in held-out scores; the threshold code counts this many views as one seed
_GREY_VIEWS_PER_COLOR_VIEW = 0.2
_SEEDS_PER_BATCH = 32


class RenderBatch(NamedTuple):
    """Seeds to render together. Each batch has its own generator, so batches can be rendered in any order."""

    seed_indices: Array
    crop: CropFormat
    rng: np.random.Generator

    def render_views(self, dataset: ImageDataset) -> RenderedViews:
        """Render this batch's seeds from `dataset`."""
        return render_views(dataset.cutouts, self.seed_indices, self.crop, dataset.mm_per_px, self.rng, lambda _: None)


def relabel_one_vs_rest(dataset: ImageDataset, variety: str | None) -> ImageDataset:
    """Return `dataset` with the classes `variety` and "not-`variety`", or unchanged if `variety` is None."""
    if variety is None:
        return dataset
    index = find_class_index(variety, dataset.classes)
    if index is None:
        raise InputError(f"variety: there is no class '{variety}'. The classes are {', '.join(dataset.classes)}.")
    name = dataset.classes[index]
    return replace(dataset, classes=(name, f"not-{name}"), labels=(dataset.labels != index).astype(int))


def sample_balanced(labels: Array, candidates: Array, count: int, max_repeats: int, rng: np.random.Generator) -> Array:
    """Sample about `count` of the indices `candidates` in random order, with equal numbers from each class.

    An index is repeated only after its class is exhausted, and occurs at most `max_repeats` times.
    """
    class_indices = [candidates[labels[candidates] == label] for label in np.unique(labels[candidates])]
    count_per_class = math.ceil(count / len(class_indices))
    samples = [
        np.resize(rng.permutation(indices), min(count_per_class, max_repeats * len(indices)))
        for indices in class_indices
    ]
    return rng.permutation(np.concatenate(samples))


def rank_within_class(labels: Array) -> Array:
    """Return, for each element of `labels`, the number of earlier elements with the same label."""
    ranks = np.zeros(len(labels), int)
    for label in np.unique(labels):
        ranks[labels == label] = np.arange(np.sum(labels == label))
    return ranks


def plan_render_batches(
    dataset: ImageDataset, candidates: Array, count: int, max_repeats: int, crop: CropFormat, rng: np.random.Generator
) -> Iterator[RenderBatch]:
    """Yield the batches of a `sample_balanced` sample. A colour `crop` adds grey batches, for mono cameras."""
    seed_indices = sample_balanced(dataset.labels, candidates, count, max_repeats, rng)
    samples = [(seed_indices, crop)]
    if crop.is_color:
        grey_count = round(_GREY_VIEWS_PER_COLOR_VIEW * len(seed_indices))
        grey_indices = sample_balanced(dataset.labels, candidates, grey_count, max_repeats, rng)
        samples.append((grey_indices, replace(crop, is_color=False)))
    for indices, sample_crop in samples:
        for start in range(0, len(indices), _SEEDS_PER_BATCH):
            yield RenderBatch(indices[start : start + _SEEDS_PER_BATCH], sample_crop, rng.spawn(1)[0])


def require_every_class(dataset: ImageDataset, *subsets: Array) -> None:
    """Raise `InputError` unless each of `subsets`, which are arrays of seed indices, contains every class."""
    for seed_indices in subsets:
        missing_labels = np.setdiff1d(range(len(dataset.classes)), dataset.labels[seed_indices])
        if len(missing_labels):
            raise InputError(
                f"Too few seeds of '{dataset.classes[missing_labels[0]]}' are usable for both training and testing. "
                "Add images of it or, if its seeds are far smaller than the others, train a separate model for it."
            )
