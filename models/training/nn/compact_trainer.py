"""The training loop of the compact network, which converges in few steps by using the Muon optimizer."""

import hashlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from seedline.models.arrays import Array
from seedline.models.training.dataset import ProgressCallback
from seedline.models.training.nn.checkpoint import NO_CHECKPOINTS, Checkpoint, CheckpointStore
from seedline.models.training.nn.crop_augmentation import MILD_AUGMENTATION, CropAugmentation
from seedline.models.training.nn.device import enable_mixed_precision, get_training_device, has_fast_bfloat16

BATCH_SIZE = 64
_MUON_RATE = 0.035  # for convolution weights
_ADAMW_RATE = 4e-3  # for all other parameters
_WARM_UP_FRACTION = 0.1
_BATCH_NORM_BATCHES = 20


class TrainingTask(NamedTuple):
    """The data, the duration and the augmentation of one network's training."""

    title: str  # for the progress display
    crop_indices: Array
    step_count: int
    augmentation: CropAugmentation = MILD_AUGMENTATION


class Muon(torch.optim.Optimizer):
    """An optimizer that orthogonalizes the momentum, so that all singular directions are updated at the same rate.

    It is for convolutions that are followed by batch norm. Their weight norm does not affect the output, so it is held
    constant instead of using weight decay.
    """

    def __init__(self, weights: Iterable[torch.nn.Parameter]) -> None:
        super().__init__(weights, {"lr": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every weight from its gradient, with Nesterov momentum."""
        (group,) = self.param_groups
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            update = weight.grad.add(momentum.mul_(0.9).add_(weight.grad), alpha=0.9).reshape(len(weight), -1)
            update = update / (update.norm() + 1e-7)
            update = update.bfloat16() if has_fast_bfloat16(weight.device) else update
            for _ in range(4):  # Newton-Schulz iterations, which move every singular value toward 1
                gram = update @ update.T
                update = 3.4445 * update + (2.0315 * gram @ gram - 4.775 * gram) @ update
            weight.mul_(len(weight) ** 0.5 / weight.norm()).sub_(update.view(weight.shape), alpha=group["lr"])


def fit_networks(
    network_tasks: Sequence[tuple[nn.Module, TrainingTask]],
    crops: Array,
    labels: Array,
    rng: np.random.Generator,
    progress: ProgressCallback,
    checkpoints: CheckpointStore = NO_CHECKPOINTS,
) -> None:
    """Train each network of `network_tasks` on its task.

    Networks this small train faster in parallel than one at a time on shared cores.
    """
    thread_count = torch.get_num_threads()
    worker_count = min(thread_count, len(network_tasks))
    threads_per_worker = thread_count // worker_count
    stop_requested = threading.Event()
    crops_digest = checkpoints.directory and hashlib.sha256(crops.data).hexdigest()

    def train_network(network_task: tuple[nn.Module, TrainingTask], seed: int) -> None:
        network, task = network_task
        torch.set_num_threads(threads_per_worker)
        initial_weights = [parameter.detach().numpy() for parameter in network.parameters()]
        checkpoint = checkpoints.get_checkpoint(crops_digest, labels, *task, seed, network, *initial_weights)
        for step in _run_training_steps(network, crops, labels, task, seed, checkpoint):
            if stop_requested.is_set():
                return
            progress(task.title, (step + 1) / task.step_count)

    with ThreadPoolExecutor(worker_count) as pool:
        try:
            list(pool.map(train_network, network_tasks, rng.integers(2**32, size=len(network_tasks)).tolist()))
        finally:
            stop_requested.set()
            torch.set_num_threads(thread_count)


def _run_training_steps(
    network: nn.Module, crops: Array, labels: Array, task: TrainingTask, seed: int, checkpoint: Checkpoint
) -> Iterator[int]:
    """Train on class-balanced batches, and yield the index of each completed step.

    Each step seeds its own generator, so a resumed run reaches exactly the same weights.
    """
    _, crop_indices, step_count, augmentation = task
    weights = 1 / np.bincount(labels[crop_indices])[labels[crop_indices]]
    batches = np.random.default_rng(seed).choice(crop_indices, (step_count, BATCH_SIZE), p=weights / weights.sum())
    device = get_training_device()
    network.train().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    convolution_weights = [parameter for parameter in parameters if parameter.ndim == 4]
    other_parameters = [parameter for parameter in parameters if parameter.ndim != 4]
    optimizers_by_rate = {
        _MUON_RATE: Muon(convolution_weights),
        _ADAMW_RATE: torch.optim.AdamW(other_parameters, weight_decay=0.05, fused=True),
    }
    components: list[nn.Module | torch.optim.Optimizer] = [network, *optimizers_by_rate.values()]
    state = checkpoint.load_state() or {"steps": 0, "parts": []}
    for component, component_state in zip(components, state["parts"], strict=False):
        component.load_state_dict(component_state)

    def load_inputs(step: int) -> torch.Tensor:
        batch = augmentation.augment_batch(crops[batches[step]], np.random.default_rng([seed, step]))
        return torch.from_numpy(batch).to(device).float().permute(0, 3, 1, 2)

    for step in range(state["steps"], step_count):
        with enable_mixed_precision(device):
            logits = network(load_inputs(step))
        targets = torch.from_numpy(labels[batches[step]]).to(device)
        network.zero_grad()
        loss = nn.functional.cross_entropy(logits.float(), targets, label_smoothing=0.05)
        loss.backward()  # type: ignore[no-untyped-call]
        warm_up_factor = (step + 1) / (_WARM_UP_FRACTION * step_count)
        decay_factor = (step_count - step) / ((1 - _WARM_UP_FRACTION) * step_count)
        for rate, optimizer in optimizers_by_rate.items():
            optimizer.param_groups[0]["lr"] = rate * min(warm_up_factor, decay_factor)
            optimizer.step()
        state["steps"] = step + 1
        checkpoint.save_state(
            lambda: state | {"parts": [component.state_dict() for component in components]},
            force=step + 1 == step_count,
        )
        yield step
    # The running statistics of batch norm lag behind the weights, so they are measured again.
    torch.optim.swa_utils.update_bn(map(load_inputs, range(min(step_count, _BATCH_NORM_BATCHES))), network)
    network.eval().cpu()
