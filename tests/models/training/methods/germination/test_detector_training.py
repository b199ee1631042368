"""Training of dish models on synthetic dishes."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from seedline.models.errors import InputError
from seedline.models.germination.annotations.loader import load_annotations
from seedline.models.germination.detection.boxes import (
    AnnotatedImage,
    compute_box_centres,
    compute_box_sizes,
    compute_iou_matrix,
)
from seedline.models.germination.detection.card import DishCard
from seedline.models.germination.detection.decoding import CELL_FIELD_COUNT, AnchorGrid
from seedline.models.model_file import CPU_GRAPH, FLOAT_GRAPH, GPU_GRAPHS, read_model
from seedline.models.runtimes.tensorrt.builder import build_plan
from seedline.tools.cli.commands.germination import app
from seedline.tools.lab.germination.validation import split_held_out
from seedline.tools.synthetic.dishes import write_labelled_dishes


def ignore_progress(*_):
    pass


def run_train_command(*arguments):
    return CliRunner().invoke(app, ["train", *map(str, arguments)], catch_exceptions=False).output


@pytest.fixture(scope="module")
def synthetic_directory(tmp_path_factory):
    write_labelled_dishes(directory := tmp_path_factory.mktemp("synthetic"), 3, np.random.default_rng(1), (900, 900))
    return directory


@pytest.fixture(scope="module")
def dishes(synthetic_directory):
    from seedline.models.training.methods.germination.dataset import load_dishes

    return load_dishes(load_annotations([synthetic_directory]), ignore_progress)


@pytest.fixture
def yolo_setup(dishes):
    """The smallest YOLO-SGD method, with its tile sampler and its anchor grid."""
    from seedline.models.training.methods.germination.configs import YoloSgdMethod
    from seedline.models.training.methods.germination.tile_sampler import TileSampler

    method = YoloSgdMethod(width=0.05, depth=0.25)
    anchors = method.compute_anchors(compute_box_sizes(dishes[0].boxes) / dishes[0].seed_px, 32)
    return method, TileSampler(dishes, 32, method.augmentation), AnchorGrid(anchors)


@pytest.mark.training
def test_default_method_trained_on_two_dishes_counts_a_third(synthetic_directory, tmp_path):
    out = tmp_path / "dish.model"
    scores = tmp_path / "scores.json"
    output = run_train_command(
        synthetic_directory,
        "--check",
        synthetic_directory / "dish-3.jpg",
        "--out",
        out,
        "--effort",
        0.04,
        "--json",
        scores,
    )
    metrics = json.loads(scores.read_text())
    model = read_model(out, DishCard)
    assert "held-out images" in output and model.card.provenance["photographs"] == 2
    assert metrics["map50"] > 0.7 and metrics["count_error"] <= 3
    assert set(model.graphs) == {FLOAT_GRAPH, CPU_GRAPH, *GPU_GRAPHS.values()}
    assert set(tmp_path.iterdir()) == {out, scores}


@pytest.mark.training
def test_resumed_training_equals_uninterrupted_and_frozen_backbone_is_unchanged(yolo_setup, tmp_path, monkeypatch):
    import torch

    from seedline.models.training.methods.germination.configs import DetectorTrainingConfig
    from seedline.models.training.methods.germination.networks import FlatOutputNetwork
    from seedline.models.training.methods.germination.train import fit_network
    from seedline.models.training.nn import checkpoint

    monkeypatch.setattr(checkpoint, "_INTERVAL_S", 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # GPU reductions are not deterministic
    method, sampler, grid = yolo_setup
    config = DetectorTrainingConfig(method, effort=5 / method.default_step_count)
    backbones = []
    titles = []

    def run_training(path, stop_at=None):
        def record_progress(title, fraction):
            titles.append(title)
            backbones.append(next(network.network.backbone.parameters()).clone())
            if fraction == stop_at:
                raise KeyboardInterrupt

        torch.manual_seed(0)
        network = FlatOutputNetwork(method.build_network())
        fit_network(network, sampler, grid, config, checkpoint=checkpoint.Checkpoint(path), progress=record_progress)
        return network.state_dict()

    uninterrupted = run_training(None)
    assert [torch.equal(backbones[-1], weights) for weights in backbones] == [False, False, True, True, True]
    with pytest.raises(KeyboardInterrupt):
        run_training(tmp_path / "saved", 3 / 5)
    torch.testing.assert_close(run_training(tmp_path / "saved"), uninterrupted, rtol=0, atol=0)
    assert titles[8:] == ["Training, resumed at 60%"] * 2


@pytest.mark.training
def test_logits_equal_to_targets_decode_to_the_boxes_with_zero_loss(yolo_setup, rng):
    import torch

    from seedline.models.training.methods.germination.loss import build_targets, compute_detection_loss

    _, sampler, grid = yolo_setup
    for tile in sampler.sample_batch(3, rng):
        targets = build_targets(tile, grid)
        score_logits = np.column_stack([targets.positive_weights, targets.germinated]) * 40 - 20
        logits = np.hstack(
            [score_logits, targets.offsets, np.log(targets.sizes * grid.strides / grid.anchors)]
        ).reshape(1, -1)
        detections = grid.decode_logits(logits)[targets.positive_weights > 0]
        assert (compute_iou_matrix(tile.boxes[tile.detection_mask], detections.boxes).max(axis=1) > 0.99).mean() > 0.9
        assert compute_detection_loss(torch.from_numpy(logits), [targets], grid) < 0.01
        assert compute_detection_loss(torch.from_numpy(np.roll(logits, 3 * CELL_FIELD_COUNT)), [targets], grid) > 1


@pytest.mark.training
def test_boxes_stay_on_seeds_under_rotation_and_flip(dishes, rng):
    from seedline.models.training.methods.germination.tile_sampler import AugmentationConfig, TileSampler

    sampler = TileSampler(
        dishes, 32, AugmentationConfig(rotation_deg=45, saturation=0, brightness=0, noise=0, flips=True, stretch=0.1)
    )
    for tile in sampler.sample_batch(6, rng):
        columns, rows = compute_box_centres(tile.boxes[tile.detection_mask]).astype(int).T
        blue, _, red = tile.image[rows, columns].T
        assert (red > 1.3 * blue).sum() >= 0.9 * len(rows)


@pytest.mark.training
def test_painted_radicle_starts_inside_seed_and_passing_root_does_not(rng):
    import cv2

    from seedline.models.training.methods.germination.radicle_augmentation import (
        paint_passing_root,
        paint_radicle,
        sample_edge_point,
    )

    background = np.full((96, 96, 3), 120, np.uint8)
    loose_box = np.array([24.0, 24, 72, 72])
    seed = cv2.circle(background.copy(), (48, 48), 12, (40, 60, 100), -1)
    assert sample_edge_point(background, loose_box, rng) is None
    for _ in range(20):
        edge_point = sample_edge_point(seed, loose_box, rng)
        with_radicle = seed.copy()
        with_passing_root = seed.copy()
        distances = np.hypot(*(paint_radicle(with_radicle, edge_point, rng) - 48).T)
        assert distances[0] < 13.5 < distances[-1] and (with_radicle != seed).any()
        paint_passing_root(with_passing_root, edge_point, rng)
        assert (with_passing_root != seed).any() and (with_passing_root[44:52, 44:52] == seed[44:52, 44:52]).all()


@pytest.mark.rtx
@pytest.mark.parametrize("name", ["quick", "yolo-sgd"])
def test_both_networks_build_for_tensorrt(trt, synthetic_directory, name):
    from seedline.models.training.methods.germination.configs import DetectorTrainingConfig, QuickMethod, YoloSgdMethod
    from seedline.models.training.methods.germination.train import train_detector
    from seedline.models.training.nn.checkpoint import CheckpointStore

    method = QuickMethod() if name == "quick" else YoloSgdMethod(width=0.05, depth=0.25)
    model = train_detector(
        load_annotations([synthetic_directory]),
        DetectorTrainingConfig(method, effort=0.0001),
        ignore_progress,
        CheckpointStore(),
    )
    assert build_plan(trt, model.graphs[GPU_GRAPHS["int8"]], model.samples.shape[1:], b"").plan


def test_a_sixth_is_held_out_only_from_60_images():
    images = [AnnotatedImage(Path(f"{number}.jpg"), np.ones((2, 4)), np.array([True, False])) for number in range(60)]
    assert [len(part) for part in split_held_out(images, [], Path())] == [50, 10]
    assert [len(part) for part in split_held_out(images[:59], [], Path())] == [59, 0]
    assert [len(part) for part in split_held_out(images, images[:2], Path())] == [58, 2]
    with pytest.raises(InputError, match="leaves none to train on"):
        split_held_out(images, images, Path())
    with pytest.raises(InputError, match="dishes: no seed is labelled germinated"):
        split_held_out([replace(images[0], germinated=np.zeros(2, bool))], [], Path("dishes"))


def test_yolo_option_is_refused_for_quick_method(synthetic_directory, tmp_path):
    with pytest.raises(InputError, match="Add --method yolo-sgd"):
        run_train_command(synthetic_directory, "--out", tmp_path / "dish.model", "--no-evc")
