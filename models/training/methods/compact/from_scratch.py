"""Training the networks of the folds from random weights, and the final network from the first of them."""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch
from torch import nn

from seedline.models.training.belt_rendering import RenderedViews
from seedline.models.training.dataset import ImageDataset, ProgressCallback
from seedline.models.training.graphs.int8 import round_convolution_weights
from seedline.models.training.methods.compact.design import has_large_seeds, has_variety_classes
from seedline.models.training.nn.checkpoint import CheckpointStore
from seedline.models.training.nn.compact_network import FAST_LAYERS, FINE_LAYERS, build_compact_network
from seedline.models.training.nn.compact_trainer import TrainingTask, fit_networks
from seedline.models.training.nn.patch_whitening import compute_whitening_matrix, whiten_input_patches

_WHITENING_VIEWS = 256


def fit_compact_networks(
    dataset: ImageDataset,
    tasks: Sequence[TrainingTask],
    views: RenderedViews,
    rng: np.random.Generator,
    progress: ProgressCallback,
    checkpoints: CheckpointStore,
) -> list[nn.Sequential]:
    """Return a trained network for each of `tasks`.

    The first task must include the crops of all the others. It is trained last, from the weights of the second.
    """
    layer_shapes = FINE_LAYERS if has_large_seeds(dataset) else FAST_LAYERS
    networks = [build_compact_network(len(dataset.classes), layer_shapes, has_max_pooling=True) for _ in tasks]
    labels = dataset.labels[views.seed_index]
    final_job, *fold_jobs = zip(networks, tasks, strict=True)
    is_whitened = not has_variety_classes(dataset)  # whitening favours texture over colour, which only helps defects
    with ExitStack() as stack:
        if is_whitened:
            sample = views.crops[rng.choice(len(views.crops), _WHITENING_VIEWS)]
            inputs = torch.from_numpy(tasks[0].augmentation.augment_batch(sample, rng)).float().permute(0, 3, 1, 2)
            matrix = compute_whitening_matrix(inputs, kernel_size=layer_shapes[0][1])
            for network, _ in fold_jobs:
                stack.enter_context(whiten_input_patches(network[0], matrix))
        fit_networks(fold_jobs, views.crops, labels, rng, progress, checkpoints)
    networks[0].load_state_dict(networks[1].state_dict())
    if is_whitened:
        _freeze_on_int8_grid(networks[0].get_parameter("0.weight"))
    fit_networks([final_job], views.crops, labels, rng, progress, checkpoints)
    return networks


def _freeze_on_int8_grid(weight: nn.Parameter) -> None:
    """Round the first convolution's `weight` as quantization will, and exclude it from further training.

    Whitened kernels are small differences of large weights, so rounding them afterwards would change verdicts.
    """
    weight.requires_grad_(False)
    weight.copy_(torch.from_numpy(round_convolution_weights(weight.numpy())))
