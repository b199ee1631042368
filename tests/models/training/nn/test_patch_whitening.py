"""The whitening of the first convolution's input patches."""

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.training

from seedline.models.training.nn.patch_whitening import compute_whitening_matrix, whiten_input_patches


@pytest.fixture
def inputs(rng):
    """Images whose brightness varies far more than their texture."""
    return torch.from_numpy(rng.normal(128, 200, (500, 1, 1, 1)) + rng.normal(0, 20, (500, 4, 8, 8))).float()


def test_whitening_equalizes_brightness_and_texture(inputs):
    patches = inputs[..., :2, :2].flatten(1)
    assert torch.linalg.cond(torch.cov(patches.T)) > 1000
    assert torch.linalg.cond(torch.cov((patches @ compute_whitening_matrix(inputs, 2)).T)) < 3


def test_matrix_is_folded_into_plain_convolution(inputs):
    convolution = torch.nn.Conv2d(4, 8, 2, 2, bias=False)
    matrix = compute_whitening_matrix(inputs, 2)
    expected = inputs[..., :2, :2].flatten(1) @ matrix @ convolution.weight.flatten(1).T
    with whiten_input_patches(convolution, matrix):
        torch.testing.assert_close(convolution(inputs)[..., 0, 0], expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(convolution(inputs)[..., 0, 0], expected, atol=1e-3, rtol=0)
    assert list(convolution.state_dict()) == ["weight"]
