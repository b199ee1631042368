"""Infrared texture: the kernel's patch, LBP, GLCM and Tamura's features."""

import cv2
import numpy as np
import pytest
from PIL import Image
from skimage.feature import graycomatrix, graycoprops, local_binary_pattern

from seedline.hardware.sim.tray.maize_model import SimulatedMaizeKernel, render_infrared_image
from seedline.models.heat_damage.infrared_patch import (
    PATCH_SIDE_PX,
    convert_to_grey,
    extract_patch,
    find_kernels,
    read_infrared_image,
)
from seedline.models.heat_damage.options import TextureDescriptor
from seedline.models.heat_damage.texture_features import (
    compute_glcm_features,
    compute_lbp_features,
    compute_tamura_features,
    compute_texture_features,
    quantize_grey_levels,
)

ROWS, COLUMNS = np.mgrid[:PATCH_SIDE_PX, :PATCH_SIDE_PX]


def extract_kernel_patch(image):
    grey = convert_to_grey(image)
    (kernel,) = find_kernels(grey)
    return extract_patch(grey, kernel)


def compute_correlation(patch_a, other):
    """Return the correlation of two patches, allowing for a rotation by 180 degrees."""
    return max(np.corrcoef(patch_a.ravel(), rotated.ravel())[0, 1] for rotated in (other, other[::-1, ::-1]))


@pytest.fixture
def image(rng):
    return render_infrared_image([SimulatedMaizeKernel.from_grade(3, 3)], 16, rng)


def test_lbp_and_glcm_match_scikit_image(image):
    patch = extract_kernel_patch(image)
    codes = local_binary_pattern(quantize_grey_levels(patch, 256), 8, 2, "uniform")[2:-2, 2:-2]
    assert compute_lbp_features(patch)[10:20] == pytest.approx(np.histogram(codes, np.arange(11), density=True)[0])
    pairs = graycomatrix(quantize_grey_levels(patch, 16), [3], [np.pi / 2], 16, symmetric=True, normed=True)
    names = "contrast", "homogeneity", "energy", "correlation", "entropy"
    assert compute_glcm_features(patch).reshape(5, 2, 4)[:, 1, 2] == pytest.approx(
        [graycoprops(pairs, name).item() for name in names]
    )


def test_stripe_features_match_closed_forms():
    stripes = 1 + 0.25 * (-1.0) ** COLUMNS  # one deviation on each side of the mean: levels 5 and 10
    across, along = compute_glcm_features(stripes).reshape(5, 2, 4)[:, 0, [0, 2]].T
    assert across == pytest.approx([25, 1 / 26, 0.5**0.5, -1, np.log(2)])
    assert along == pytest.approx([0, 1, 0.5**0.5, 1, np.log(2)])
    assert compute_lbp_features(stripes)[8:10] == pytest.approx([0.5, 0.5])  # a dark pixel has no darker neighbour


def test_tamura_features_track_coarseness_contrast_and_direction(rng):
    fine, coarse = (compute_tamura_features(1 + 0.25 * (-1.0) ** (ROWS // side + COLUMNS // side)) for side in (2, 12))
    assert fine[0] < 2.5 < 4 < coarse[0]
    assert fine[1] == coarse[1] == pytest.approx(0.25)
    assert (
        compute_tamura_features(np.sin(COLUMNS / 2))[2]
        == compute_tamura_features(np.sin((ROWS + COLUMNS) / 2))[2]
        == pytest.approx(1)
    )
    assert compute_tamura_features(rng.normal(size=ROWS.shape))[2] < 0.75


def test_blank_image_has_finite_features_and_no_kernel():
    blank = np.zeros((40, 60), np.float32)
    assert np.isfinite(compute_texture_features(extract_patch(blank, None), TextureDescriptor.ALL)).all()
    assert find_kernels(blank) == []


def test_patch_is_invariant_to_bit_depth_gain_size_and_rotation(image):
    patch = extract_kernel_patch(image)
    assert extract_kernel_patch((image >> 8).astype(np.uint8)) == pytest.approx(patch, abs=0.01)
    assert extract_kernel_patch(image // 4) == pytest.approx(patch, abs=1e-3)
    rotated = cv2.warpAffine(image, cv2.getRotationMatrix2D((80, 80), 70, 1), (160, 160), borderMode=cv2.BORDER_REFLECT)
    for other in rotated, cv2.resize(image, None, fx=4, fy=4), 30_000 + image // 100:
        assert compute_correlation(extract_kernel_patch(other), patch) > 0.9
    assert compute_correlation(-extract_kernel_patch(65_535 - image), patch) > 0.9


def test_noise_and_illumination_gradients_give_no_detection(rng):
    rows, columns = np.mgrid[-1:1:120j, -1:1:160j]
    for light in 0 * rows, 20 * columns, -20 * (rows**2 + columns**2):
        assert find_kernels(convert_to_grey(100 + light + rng.normal(size=rows.shape))) == []


def test_thermal_image_is_read_at_full_bit_depth(tmp_path, image):
    thermal = 30_000 + image // 300
    for name in "kernel.png", "kernel.tif":
        Image.fromarray(thermal).save(tmp_path / name)
        assert np.array_equal(read_infrared_image(tmp_path / name)[0], thermal)
