"""Training of a dish model, from annotated images to quantized graphs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from seedline.models.errors import InputError
from seedline.models.germination.detection.boxes import AnnotatedImage, compute_box_sizes
from seedline.models.germination.detection.card import DishCard
from seedline.models.germination.detection.decoding import AnchorGrid
from seedline.models.germination.detection.quantization import MAX_DISAGREEMENT_RATE, compute_disagreement_rate
from seedline.models.model_file import Model, build_provenance, make_held_out_dtype
from seedline.models.training.dataset import ProgressCallback
from seedline.models.training.graphs.export import export_float_graph
from seedline.models.training.graphs.quantization import quantize_graph
from seedline.models.training.methods.germination.configs import DetectorTrainingConfig
from seedline.models.training.methods.germination.dataset import load_dishes
from seedline.models.training.methods.germination.loss import build_targets, compute_detection_loss
from seedline.models.training.methods.germination.networks import FlatOutputNetwork
from seedline.models.training.methods.germination.tile_sampler import TileSampler
from seedline.models.training.nn.checkpoint import Checkpoint, CheckpointStore, TrainingState
from seedline.models.training.nn.device import enable_mixed_precision, get_training_device

# A seed's size in a patch follows the images within this range. Upscaling adds no detail, and leaves less margin for
# the root.
_PATCH_SEED_RANGE_PX = (32, 48)
_BATCH_SIZES = {"cpu": 3, "cuda": 9}  # in tiles
_MAX_GRADIENT_NORM = 5.0
_CALIBRATION_TILE_COUNT = 12
_STORED_SAMPLE_COUNT = 3


def train_detector(
    images: Sequence[AnnotatedImage],
    config: DetectorTrainingConfig,
    progress: ProgressCallback,
    checkpoints: CheckpointStore,
) -> Model[DishCard]:
    """Train a detector on `images` and quantize it. Training resumes from a checkpoint of the same data and config."""
    method = config.method
    torch.manual_seed(config.random_seed)
    network = FlatOutputNetwork(method.build_network())
    dishes = load_dishes(images, progress)
    original_seed_sizes_px = [dish.seed_px / dish.scale for dish in dishes]
    patch_seed_px = float(np.clip(np.median(original_seed_sizes_px), *_PATCH_SEED_RANGE_PX))
    relative_sizes = np.concatenate([compute_box_sizes(dish.boxes) / dish.seed_px for dish in dishes])
    anchors = method.compute_anchors(relative_sizes, patch_seed_px)
    sampler = TileSampler(dishes, patch_seed_px, method.augmentation)
    grid = AnchorGrid(anchors)
    data_arrays = [array for dish in dishes for array in (dish.boxes, dish.germinated, dish.pyramid.levels[-1])]
    checkpoint = checkpoints.get_checkpoint(config, *data_arrays)
    fit_network(network, sampler, grid, config, checkpoint=checkpoint, progress=progress)

    progress("Quantizing", 0)
    calibration_batch = sampler.sample_batch(_CALIBRATION_TILE_COUNT, np.random.default_rng(config.random_seed))
    tiles = np.stack([tile.image for tile in calibration_batch])
    quantized = quantize_graph(
        export_float_graph(network, tiles.shape[1:]),
        tiles,
        compute_disagreement_rate,
        max_disagreement=MAX_DISAGREEMENT_RATE,
    )
    progress("Quantizing", 1)
    card = DishCard(
        method=method.name,
        anchors=anchors,
        patch_seed_px=patch_seed_px,
        min_seed_px=min(original_seed_sizes_px),
        min_seed_fraction=min(dish.seed_px / dish.pyramid.size.max() for dish in dishes),
        provenance=build_provenance(
            photographs=len(dishes),
            seeds=sum(len(dish.boxes) for dish in dishes),
            parameters=sum(parameter.numel() for parameter in network.parameters()),
            steps=config.step_count,
            seed=config.random_seed,
            quantization=quantized.metadata,
            **method.to_provenance(),
        ),
    )
    return Model(
        card, quantized.graphs, np.zeros(0, make_held_out_dtype(grid.logit_count)), tiles[:_STORED_SAMPLE_COUNT]
    )


def fit_network(
    network: FlatOutputNetwork,
    sampler: TileSampler,
    grid: AnchorGrid,
    config: DetectorTrainingConfig,
    *,
    checkpoint: Checkpoint,
    progress: ProgressCallback,
) -> None:
    """Run the optimizer for `config.step_count` steps, and leave `network` on the CPU in evaluation mode.

    Each step seeds its random numbers with its own index, so a resumed run equals an uninterrupted one.
    """
    method = config.method
    step_count = config.step_count
    device = get_training_device()
    network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    backbone = network.network.get_submodule("backbone")
    optimizer = method.build_optimizer(network.network)
    peak_learning_rates = [group["lr"] for group in optimizer.param_groups]
    step = 0
    title = "Training"
    if saved := checkpoint.load_state():
        network.load_state_dict(saved["network"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
        title = f"Training, resumed at {step / step_count:.0%}"

    def get_state() -> TrainingState:
        return {"network": network.state_dict(), "optimizer": optimizer.state_dict(), "step": step}

    while step < step_count:
        completed_fraction = (step + 0.5) / step_count
        is_trainable = not method.is_backbone_frozen(completed_fraction)
        backbone.train(is_trainable).requires_grad_(is_trainable)
        for group, peak_learning_rate in zip(optimizer.param_groups, peak_learning_rates, strict=True):
            group["lr"] = peak_learning_rate * method.compute_learning_rate_factor(completed_fraction)
        rng = np.random.default_rng([config.random_seed, step])
        batch = sampler.sample_batch(_BATCH_SIZES[device.type], rng)
        torch.manual_seed(rng.integers(2**32))  # for stochastic depth
        images = torch.from_numpy(np.stack([tile.image for tile in batch])).to(device)
        with enable_mixed_precision(device):
            logits = network(images.permute(0, 3, 1, 2).float())
        loss = compute_detection_loss(logits, [build_targets(tile, grid) for tile in batch], grid)
        if not loss.isfinite():
            raise InputError(f"Training diverged at step {step + 1} of {step_count}. Try again with another --seed.")
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        nn.utils.clip_grad_norm_(network.parameters(), _MAX_GRADIENT_NORM)
        optimizer.step()
        step += 1
        checkpoint.save_state(get_state, force=step == step_count)
        progress(title, step / step_count)
    network.cpu().eval()
