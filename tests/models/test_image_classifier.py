import cv2
import numpy as np
import pytest
from belt_harness import make_background, render_seed_image
from lab_fixtures import DEMO_MODEL
from speckle_harness import VIABILITY_MODEL

from seedline.models.classifier import ImageClassifier, classify_images
from seedline.models.errors import InputError
from seedline.tools.lab.sample_composition import SampleComposition


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_parallel_classification_matches_single_images_and_reports_damaged_file(tmp_path, rng):
    images = [
        render_seed_image("wheat", rng, columns=2),
        make_background((200, 200, 200)),
        render_seed_image("vetch", rng, columns=1),
    ]
    paths = [tmp_path / f"{index}.png" for index in range(3)]
    for path, image in zip(paths, images, strict=True):
        cv2.imwrite(str(path), image)
    classifier = ImageClassifier(DEMO_MODEL)

    def summarize_seeds(seeds):
        return [(seed.label, seed.x_px) for seed in seeds]

    expected = [summarize_seeds(next(classifier.classify_images([path]))) for path in paths]
    assert list(map(len, expected)) == [2, 0, 1]
    assert list(map(summarize_seeds, classifier.classify_images(paths * 70))) == expected * 70
    (tmp_path / "damaged.png").write_text("not an image")
    with pytest.raises(InputError, match="damaged.png: the file is damaged"):
        list(classifier.classify_images([*paths * 70, tmp_path / "damaged.png"]))


@pytest.mark.parametrize("channels", [slice(None), 2], ids=["color", "grey"])
def test_arrays_files_and_directories_give_equal_predictions(tmp_path, rng, channels):
    image = render_seed_image("wheat", rng, columns=3)[::-1, :, channels]  # not contiguous
    path = tmp_path / "seeds.png"
    cv2.imwrite(str(path), image)
    read_only_image = image.copy()
    read_only_image.flags.writeable = False
    expected = classify_images(DEMO_MODEL, image)
    assert len(expected) == 3

    seeds = classify_images(DEMO_MODEL, [read_only_image, str(path), tmp_path])
    assert [(seed.image_index, seed.path) for seed in seeds[::3]] == [(0, None), (1, path), (2, path)]
    assert [(seed.label, seed.x_px) for seed in seeds] == [(seed.label, seed.x_px) for seed in expected] * 3


@pytest.mark.parametrize("array", [np.zeros((9, 9, 3)), np.zeros((9, 9, 4), np.uint8), np.zeros((0, 9), np.uint8)])
def test_array_with_wrong_dtype_or_shape_is_rejected(array):
    with pytest.raises(InputError, match="Expected a non-empty uint8 array"):
        classify_images(DEMO_MODEL, [array])


def test_wrong_model_kind_or_scale_is_rejected():
    with pytest.raises(InputError, match="speckle model"):
        classify_images(VIABILITY_MODEL, [])
    with pytest.raises(InputError, match="mm_per_px: -1"):
        classify_images(DEMO_MODEL, [], mm_per_px=-1)


def test_unknown_object_keeps_its_label_but_is_counted_separately(rng):
    classes = DEMO_MODEL.card.classes

    class StubRuntime:
        def compute_logits(self, crops):
            return np.array([[3.0] + [0] * (len(classes) - 1) + [unknown_logit] for unknown_logit in (-5, 99)])

    seeds = classify_images(DEMO_MODEL, [render_seed_image("wheat", rng, columns=2)], runtime=StubRuntime())
    assert [(seed.label, seed.is_unknown) for seed in seeds] == [(classes[0], False), (classes[0], True)]
    assert seeds[0].probabilities == pytest.approx(seeds[1].probabilities)
    composition = SampleComposition(classes)
    composition.add_image(seeds)
    assert composition.to_json()["unknown"]["share"] == 0.5
    assert composition.to_json()["classes"][classes[0]]["share"] == 0.5
