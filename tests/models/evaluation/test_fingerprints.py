import cv2
import numpy as np
import pytest
from belt_harness import render_seed_image

from seedline.models.evaluation.fingerprints import compute_fingerprints, match_fingerprints
from seedline.models.segmentation.cutouts import extract_image_cutouts

TRANSFORMS = {
    "identical": lambda image: image,
    "re-encoded": lambda image: cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 75])[1], 1),
    "resized": lambda image: cv2.resize(image, None, fx=0.7, fy=0.7, interpolation=cv2.INTER_AREA),
    "mirrored": lambda image: image[::-1].copy(),
}


def fingerprint_image(image):
    return compute_fingerprints(extract_image_cutouts(image))


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transformed_copy_matches_and_other_seeds_do_not(rng, transform):
    image = render_seed_image("wheat", rng, columns=12)
    other_image = render_seed_image("wheat", rng, columns=12)
    references = fingerprint_image(image)
    assert match_fingerprints(fingerprint_image(transform(image)), references).tolist() == [True] * 12
    assert match_fingerprints(fingerprint_image(transform(other_image)), references).tolist() == [False] * 12


def test_empty_queries_or_references_give_no_match():
    assert match_fingerprints(compute_fingerprints([]), np.zeros((3, 49), np.uint8)).size == 0
    assert not match_fingerprints(np.zeros((3, 49), np.uint8), None).any()
