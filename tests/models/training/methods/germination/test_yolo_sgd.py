"""The modules that YOLO-SGD adds, each against a loop implementation of its equation."""

import itertools

import numpy as np
import pytest

pytestmark = pytest.mark.training


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture
def yolo_modules():
    from seedline.models.training.methods.germination import yolo_sgd_modules

    return yolo_sgd_modules


def randomize_weights(module):
    """Randomize every weight, so that no initial value of 0 or 1 hides a term of the equation."""
    for weight in module.parameters():
        weight.data.normal_(0, 0.3)
    return module.double().eval().requires_grad_(False)


def count_parameters(torch, **added):
    from seedline.models.training.methods.germination.yolo_sgd import YoloSgd

    with torch.device("meta"):
        network = YoloSgd(3 * (80 + 5), **{"involution": False, "evc": False, "scp": False} | added)
    return sum(weight.numel() for weight in network.parameters())


def test_parameter_counts_match_the_documentation(torch):
    base = count_parameters(torch)
    added = [
        round((count_parameters(torch, **{module: True}) - base) / 1e6, 2) for module in ("involution", "evc", "scp")
    ]
    assert round(base / 1e6, 2) == 37.62
    assert added == [-0.02, 6.09, 0.69]


@pytest.mark.parametrize("stride", [1, 2])
def test_involution_applies_a_kernel_per_position(torch, yolo_modules, stride):
    module = randomize_weights(yolo_modules.Involution(32, stride))
    x = torch.randn(2, 32, 4, 6).double()
    kernels = module.kernel_generator(x).reshape(2, 2, 3, 3, 4 // stride, 6 // stride).numpy()
    padded = np.pad(x.numpy(), [(0, 0), (0, 0), (1, 1), (1, 1)])
    expected = np.empty((2, 32, 4 // stride, 6 // stride))
    for n, c, i, j in np.ndindex(expected.shape):
        neighbourhood = padded[n, c, stride * i : stride * i + 3, stride * j : stride * j + 3]
        expected[n, c, i, j] = (kernels[n, c // 16, :, :, i, j] * neighbourhood).sum()
    np.testing.assert_allclose(module(x), expected)


def test_codebook_matches_equation_3(torch, yolo_modules):
    module = randomize_weights(yolo_modules.Codebook(8))
    x = torch.randn(1, 8, 3, 2).double()
    codewords = module.codewords.numpy()
    scales = module.scales.numpy()
    expected = np.zeros_like(codewords)
    for pixel in x.numpy().reshape(8, -1).T:
        weights = np.exp(
            [-scale * np.sum((pixel - codeword) ** 2) for scale, codeword in zip(scales, codewords, strict=True)]
        )
        expected += (weights / weights.sum())[:, None] * (pixel - codewords)
    np.testing.assert_allclose(module(x)[0], expected)


def test_evc_matches_equations_1_and_2(torch, yolo_modules):
    module = randomize_weights(yolo_modules.ExplicitVisualCentre(16))
    x = torch.randn(1, 16, 3, 2).double()
    mlp = module.mlp
    lvc = module.lvc
    stem_output = module.stem(x)

    def apply_group_norm(values, norm):
        standardized = (values - values.mean()) / (values.var(correction=0) + norm.eps).sqrt()
        return standardized * norm.weight[:, None, None] + norm.bias[:, None, None]

    norm, depthwise, pointwise = mlp.depthwise
    separable = pointwise(apply_group_norm(stem_output, norm) * depthwise.weight[:, 0] + depthwise.bias[:, None, None])
    first = stem_output + mlp.depthwise_scale * separable
    second = first + mlp.mlp_scale * mlp.mlp[1:](apply_group_norm(first, mlp.mlp[0]))
    codes = lvc.norm(lvc.codebook(lvc.encoder(lvc.bottleneck(stem_output) + lvc.shortcut(stem_output))))[0]
    gate = (lvc.gate.weight @ codes.relu().mean(0) + lvc.gate.bias).sigmoid()
    np.testing.assert_allclose(module(x), torch.cat([second, stem_output * (1 + gate[:, None, None])], 1))


def test_scp_matches_equation_4_with_residual(torch, yolo_modules):
    module = randomize_weights(yolo_modules.SpatialContext(8))
    x = torch.randn(1, 8, 3, 2).double()
    pixels = x.reshape(8, -1).T
    keys = [(module.key.weight.flatten() @ pixel).exp() for pixel in pixels]
    context = module.projection(
        sum(key / sum(keys) * module.value(pixel) for key, pixel in zip(keys, pixels, strict=True))
    )
    gates = [(module.gate.weight.flatten() @ pixel + module.gate.bias).sigmoid() for pixel in pixels]
    expected = torch.stack([pixel + gate * context for pixel, gate in zip(pixels, gates, strict=True)])
    np.testing.assert_allclose(module(x).reshape(8, -1).T, expected)


def test_every_ablation_gives_three_maps_and_gradients_for_all_weights(torch):
    from seedline.models.training.methods.germination.yolo_sgd import YoloSgd

    for involution, evc, scp in itertools.product([False, True], repeat=3):
        network = YoloSgd(21, 0.1, 0.5, involution=involution, evc=evc, scp=scp)
        maps = network(torch.rand(2, 3, 64, 32))
        assert [tuple(level.shape) for level in maps] == [(2, 21, 8, 4), (2, 21, 4, 2), (2, 21, 2, 1)]
        sum(level.sum() for level in maps).backward()
        assert all(weight.grad is not None for weight in network.parameters())


def test_untrained_network_is_stable_under_input_noise(torch):
    """If noise of less than one grey level changed its output by half, it could not start to learn radicles."""
    from seedline.models.training.methods.germination.yolo_sgd import YoloSgd

    network = YoloSgd(18, 0.125, evc=False)
    tiles = torch.rand(3, 3, 96, 96)
    clean, noisy = (network(inputs)[0] for inputs in (tiles, tiles + 0.003 * torch.randn_like(tiles)))
    assert (clean - noisy).std() < 0.1 * clean.std((0, 2, 3)).mean()
