"""Activity maps, compared with their mathematical definitions."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from speckle_harness import compute_stack_map

from seedline.models.speckle.activity_maps import compute_series_map
from seedline.models.speckle.map_types import MapKind


def compute_reference_map(stack, kind):
    """Compute the map directly from its definition, in float64."""
    stack = stack.astype(float)
    differences = np.abs(np.diff(stack, axis=0))
    if kind is MapKind.WGD:
        means = differences.mean(axis=(1, 2))
        weights = 1 - np.exp(-((means - means.mean()) ** 2) / (2 * means.var())) if np.ptp(means) else 1 + 0 * means
        return np.tensordot(weights / weights.max(), differences, 1)
    if kind is MapKind.GD:
        first, second = np.triu_indices(len(stack), 1)
        return np.abs(stack[first] - stack[second]).mean(axis=0)
    with np.errstate(invalid="ignore"):
        if kind is MapKind.FUJII:
            return 200 * np.nan_to_num(differences / (stack[1:] + stack[:-1])).mean(axis=0)
        return np.nan_to_num(stack.std(axis=0) / stack.mean(axis=0))


STACK_SHAPES = st.tuples(st.integers(2, 12), st.integers(1, 6), st.integers(1, 6))


@pytest.mark.parametrize("kind", MapKind)
@given(stack=arrays(st.sampled_from([np.uint8, np.uint16]), STACK_SHAPES))
@example(stack=np.zeros((5, 3, 3), np.uint8))
@example(stack=np.full((5, 3, 3), 65535, np.uint16))
@example(stack=np.array([0, 255] * 3, np.uint8).reshape(6, 1, 1))
def test_map_matches_definition(kind, stack):
    np.testing.assert_allclose(compute_stack_map(stack, kind), compute_reference_map(stack, kind), rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("kind", MapKind)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("shape", [(4, 261, 509), (300, 3, 5)])
def test_map_matches_definition_across_tiles_and_for_long_stacks(rng, kind, dtype, shape):
    stack = rng.integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    np.testing.assert_allclose(compute_stack_map(stack, kind), compute_reference_map(stack, kind), rtol=1e-5)


@pytest.mark.parametrize("kind", MapKind)
@given(stack=arrays(st.sampled_from([np.uint8, np.uint16]), STACK_SHAPES))
@example(stack=np.zeros((5, 3, 3), np.uint8))
@example(stack=np.random.default_rng(0).integers(0, 256, (4, 3, 20_000), np.uint8))
def test_series_map_depends_only_on_selected_columns(kind, stack):
    row = len(stack[0]) // 2
    columns = stack.shape[2]
    actual = compute_series_map(stack.reshape(len(stack), -1), kind, row * columns, (row + 1) * columns)
    np.testing.assert_allclose(actual, compute_reference_map(stack[:, row : row + 1], kind)[0], rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("kind", MapKind)
@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 0), (np.float64, 1e4)])
def test_float_map_matches_definition(rng, kind, dtype, offset):
    stack = (offset + rng.exponential(0.01, (9, 70, 31))).astype(dtype)
    np.testing.assert_allclose(compute_stack_map(stack, kind), compute_reference_map(stack, kind), rtol=1e-5)
    assert not compute_stack_map(stack[[0] * 7], kind).any()


@pytest.mark.parametrize("kind", MapKind)
def test_constant_stack_has_exactly_zero_activity(rng, kind):
    assert not compute_stack_map(np.tile(rng.integers(0, 256, (9, 9), np.uint8), (7, 1, 1)), kind).any()
