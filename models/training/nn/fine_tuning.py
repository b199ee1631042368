"""The epoch loop that fine-tunes an ImageNet network. A `TrainingSchedule` holds what differs between the papers."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import nn

from seedline.models.arrays import Array
from seedline.models.errors import InputError
from seedline.models.training.metrics import ClassificationMetrics, compute_classification_metrics, fit_temperature
from seedline.models.training.nn.backbones import TransferNetwork
from seedline.models.training.nn.checkpoint import Checkpoint, TrainingState
from seedline.models.training.nn.device import enable_mixed_precision, get_training_device

BATCH_SIZE = 32


class TrainingSchedule(Protocol):
    """The hyperparameters of fine-tuning.

    `history` is the validation metrics of the completed epochs. A schedule has no other state, so training can resume.
    """

    @property
    def epochs(self) -> int:
        """The maximum number of epochs."""

    @property
    def patience(self) -> int:
        """The number of epochs after the best one at which training stops."""

    @property
    def seed(self) -> int:
        """The random seed."""

    def count_frozen_stages(self, history: Sequence[ClassificationMetrics], /) -> int:
        """Return how many backbone stages are frozen in the next epoch."""

    def compute_learning_rates(self, history: Sequence[ClassificationMetrics]) -> tuple[float, float]:
        """Return Adam's learning rates in the next epoch, for the backbone and for the head."""

    def augment_crops(self, crops: Array, rng: np.random.Generator) -> Array:
        """Return a randomly augmented copy of a training batch."""

    def compute_loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Return the mean loss of a batch."""

    def compute_selection_metric(self, metrics: ClassificationMetrics) -> tuple[float, ...]:
        """Return an epoch's sort key. The epoch with the highest key is kept."""


class FineTuningData(NamedTuple):
    """Labelled crops, with the indices of the training and validation sets."""

    crops: Array
    labels: Array
    training: Array
    validation: Array
    epoch_size: int | None = None  # in crops; default: each training crop once


def fine_tune_network(
    network: TransferNetwork,
    schedule: TrainingSchedule,
    data: FineTuningData,
    progress: Callable[[float], None],
    checkpoint: Checkpoint,
) -> list[ClassificationMetrics]:
    """Train `network` in place, and return the validation metrics of each epoch.

    Afterwards `network` is on the CPU, has the weights of its best epoch, and is calibrated to output log odds.
    """
    state = checkpoint.load_state() or {"history": [], "step": 0}
    network.to(get_training_device(), memory_format=torch.channels_last)  # type: ignore[call-overload]
    if "finished" not in state:
        _run_epochs(network, schedule, data, progress, checkpoint, state)
        checkpoint.save_state(
            lambda: {"finished": True, "best": state["best"], "history": state["history"]}, force=True
        )
    network.load_state_dict(state["best"])
    validation_logits = predict_logits(network, data.crops[data.validation])
    network.scale_logits(fit_temperature(validation_logits, data.labels[data.validation]))
    network.cpu()
    progress(1)
    return [ClassificationMetrics(*values) for values in state["history"]]


def find_best_epoch(schedule: TrainingSchedule, history: Sequence[ClassificationMetrics]) -> int:
    """Return the number, from 1, of the first epoch with the highest selection metric."""
    return 1 + max(range(len(history)), key=lambda index: schedule.compute_selection_metric(history[index]))


@torch.no_grad()
def predict_logits(network: nn.Module, crops: Array) -> Array:
    """Run `network` on `crops` in evaluation mode, on its current device."""
    network.eval()
    batches = (crops[start : start + BATCH_SIZE] for start in range(0, len(crops), BATCH_SIZE))
    return np.concatenate([_run_forward_pass(network, batch).cpu().numpy() for batch in batches])


def evaluate_logits(schedule: TrainingSchedule, logits: Array, labels: Array) -> ClassificationMetrics:
    """Return the metrics of `logits`, with the loss function of `schedule`."""
    loss = schedule.compute_loss(torch.from_numpy(logits), torch.from_numpy(labels).long())
    return compute_classification_metrics(logits, labels, float(loss))


def _run_epochs(
    network: TransferNetwork,
    schedule: TrainingSchedule,
    data: FineTuningData,
    progress: Callable[[float], None],
    checkpoint: Checkpoint,
    state: TrainingState,
) -> None:
    """Train from `state`, and update it. Each step seeds its own generators, so a resumed run gives the same result."""
    crops, labels, training, validation, epoch_size = data
    optimizer = torch.optim.Adam([{"params": part.parameters()} for part in (network.stages, network.head)], fused=True)
    if "network" in state:
        network.load_state_dict(state.pop("network"))
        optimizer.load_state_dict(state.pop("optimizer"))
    history = [ClassificationMetrics(*values) for values in state["history"]]
    epoch_size = epoch_size or len(training)
    step_count = math.ceil(epoch_size / BATCH_SIZE)
    for epoch in range(len(history), schedule.epochs):
        network.freeze_stages(schedule.count_frozen_stages(history))
        for group, rate in zip(optimizer.param_groups, schedule.compute_learning_rates(history), strict=True):
            group["lr"] = rate
        order = np.random.default_rng([schedule.seed, epoch]).permutation(training)
        batches = np.array_split(np.resize(order, epoch_size), step_count)
        for step in range(state["step"], step_count):
            rng = np.random.default_rng([schedule.seed, epoch, step + 1])
            torch.manual_seed(int(rng.integers(2**62)))
            logits = _run_forward_pass(network, schedule.augment_crops(crops[batches[step]], rng))
            targets = torch.as_tensor(labels[batches[step]], dtype=torch.long, device=logits.device)
            optimizer.zero_grad()
            schedule.compute_loss(logits, targets).backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            state["step"] = step + 1
            checkpoint.save_state(
                lambda: state | {"network": network.state_dict(), "optimizer": optimizer.state_dict()}
            )
            progress((epoch + (step + 1) / step_count) / schedule.epochs)
        metrics = evaluate_logits(schedule, predict_logits(network, crops[validation]), labels[validation])
        if not math.isfinite(metrics.loss):
            raise InputError(
                f"Training diverged in epoch {epoch + 1}: the validation loss is {metrics.loss}. "
                "Try another --seed, or freeze more of the network."
            )
        history.append(metrics)
        state.update(step=0, history=[tuple(entry) for entry in history])
        epochs_since_best = len(history) - find_best_epoch(schedule, history)
        if epochs_since_best == 0:
            state["best"] = {name: tensor.to("cpu", copy=True) for name, tensor in network.state_dict().items()}
        elif epochs_since_best >= schedule.patience:
            return


def _run_forward_pass(network: nn.Module, crops: Array) -> torch.Tensor:
    device = next(network.parameters()).device
    with enable_mixed_precision(device):
        logits: torch.Tensor = network(torch.from_numpy(crops).to(device).float().permute(0, 3, 1, 2))
    return logits.float()
