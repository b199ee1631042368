"""Whitening of the input patches of a network's first convolution, during training only.

Nearly all the variance of a patch is in its mean brightness, so a convolution on raw pixels is slow to learn faint
texture such as a crack. Whitening is linear, so it is folded into the weights afterwards and is free at inference.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.utils import parametrize

_NOISE_FLOOR_LEVELS = 4.0  # a direction with a smaller standard deviation is mostly noise, and is not amplified further


class _WhitenedWeight(nn.Module):
    """A parametrization that multiplies each flattened kernel by a fixed matrix."""

    matrix: torch.Tensor

    def __init__(self, matrix: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix)

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return (weight.flatten(1) @ self.matrix).view(weight.shape)


def compute_whitening_matrix(inputs: torch.Tensor, kernel_size: int) -> torch.Tensor:
    """Return the ZCA matrix, with a norm of 1, for the square patches of the channels-first `inputs`."""
    patches = nn.functional.unfold(inputs, kernel_size, stride=kernel_size).transpose(1, 2).flatten(0, 1)
    variances, eigenvectors = torch.linalg.eigh(torch.cov(patches.T.double()))
    matrix: torch.Tensor = (eigenvectors * (variances + _NOISE_FLOOR_LEVELS**2).rsqrt()) @ eigenvectors.T
    return (matrix / matrix.square().sum().sqrt()).float()


@contextmanager
def whiten_input_patches(convolution: nn.Module, matrix: torch.Tensor) -> Iterator[None]:
    """Train `convolution` on patches that `matrix` whitens. On exit, it is a plain convolution on raw patches."""
    parametrize.register_parametrization(convolution, "weight", _WhitenedWeight(matrix))
    try:
        yield
    finally:
        parametrize.remove_parametrizations(convolution, "weight")
