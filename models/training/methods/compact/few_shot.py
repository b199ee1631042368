"""Classifiers for a few seeds per class: frozen ImageNet layers with a linear discriminant."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from seedline.models.arrays import Array
from seedline.models.training.dataset import ProgressCallback
from seedline.models.training.metrics import fit_temperature
from seedline.models.training.nn.backbones import build_imagenet_adapter, load_resnet_18
from seedline.models.training.nn.compact_trainer import TrainingTask

_FEATURE_COUNT = 64 + 128  # the channels of the two stages
_BACKGROUND_LEVEL = 0.45  # as a fraction of white; on black, a dark seed would have no visible outline
_SHRINKAGE = 0.2
_BATCH_SIZE = 64
_GREY_CROPS_PER_BATCH = 20
_LUMA_BGR = torch.tensor([0.114, 0.587, 0.299])


class FrozenBackbone(nn.Module):
    """The first two stages of a pretrained ResNet-18."""

    def __init__(self) -> None:
        super().__init__()
        self.resnet = load_resnet_18(features_only=True, out_indices=(1, 2))
        self.adapter = build_imagenet_adapter()
        assert self.adapter.bias is not None
        # Composite the seed over grey, by adding (255 - alpha) * _BACKGROUND_LEVEL to each colour channel.
        background_weights = _BACKGROUND_LEVEL * self.adapter.weight.sum(dim=1)
        self.adapter.weight[:, 3] = -background_weights
        self.adapter.bias += 255 * background_weights.flatten()
        self.eval()

    def forward(self, crops: torch.Tensor) -> torch.Tensor:
        """Return the spatial means of both stages' activations, concatenated."""
        feature_maps = self.resnet(self.adapter(crops))
        return torch.cat([nn.functional.adaptive_avg_pool2d(maps, 1).flatten(1) for maps in feature_maps], 1)


@torch.no_grad()
def fit_linear_heads(
    backbone: FrozenBackbone, tasks: Sequence[TrainingTask], crops: Array, labels: Array, progress: ProgressCallback
) -> list[nn.Sequential]:
    """Return a network of `backbone` and a fitted linear layer for each of `tasks`.

    The first task must include the crops of all the others. The crops that the others omit calibrate the temperature.
    """
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    if not labels.any():  # with a single class, the logit is arbitrary
        return [nn.Sequential(backbone, _build_linear_layer(np.zeros((1, _FEATURE_COUNT + 1))))] * len(tasks)
    batches = []
    for start in range(0, len(crops), _BATCH_SIZE):
        inputs = _convert_first_to_grey(torch.from_numpy(crops[start : start + _BATCH_SIZE]), _GREY_CROPS_PER_BATCH)
        batches.append(backbone(inputs.permute(0, 3, 1, 2)))
        progress("Computing ImageNet features", (start + len(batches[-1])) / len(crops))
    features = torch.cat(batches).numpy()
    feature_std = features.std(axis=0) + 1e-3
    class_count = labels.max() + 1

    heads = []
    held_out_logits = []
    held_out_labels = []
    for task in tasks:
        discriminant = LinearDiscriminantAnalysis("lsqr", _SHRINKAGE, np.full(class_count, 1 / class_count))
        discriminant.fit(features[task.crop_indices] / feature_std, labels[task.crop_indices])
        head = np.column_stack([discriminant.coef_ / feature_std, discriminant.intercept_])
        if class_count == 2:  # scikit-learn returns only the difference of the two logits
            head = np.vstack([-head, head]) / 2
        heads.append(head)
        omitted = np.setdiff1d(tasks[0].crop_indices, task.crop_indices)
        held_out_logits.append(features[omitted] @ head[:, :-1].T + head[:, -1])
        held_out_labels.append(labels[omitted])
    logits = np.concatenate(held_out_logits)
    scale = 1 / logits.std(axis=1).mean()
    scale *= fit_temperature(scale * logits, np.concatenate(held_out_labels))
    return [nn.Sequential(backbone, _build_linear_layer(scale * (head - head.mean(axis=0)))) for head in heads]


def _convert_first_to_grey(crops: torch.Tensor, grey_count: int) -> torch.Tensor:
    """Return `crops` as floats, with the first `grey_count` converted to grey."""
    inputs = crops.float()
    inputs[:grey_count, ..., :3] = (inputs[:grey_count, ..., :3] @ _LUMA_BGR)[..., None]
    return inputs


def _build_linear_layer(head: Array) -> nn.Linear:
    """Build a layer from a weight matrix whose last column is the bias."""
    layer = nn.Linear(head.shape[1] - 1, len(head))
    layer.load_state_dict({"weight": torch.tensor(head[:, :-1]), "bias": torch.tensor(head[:, -1])})
    return layer
