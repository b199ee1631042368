import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lab_fixtures import ignore_progress

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.training

from torch import nn

from seedline.models.errors import InputError
from seedline.models.runtimes.onnx_runtime import OnnxRuntime
from seedline.models.training.graphs.export import export_float_graph
from seedline.models.training.methods.speckle import resnet_w
from seedline.models.training.methods.speckle.resnet_w import ResNetWSchedule, cross_validate, rotate_folds
from seedline.models.training.metrics import ClassificationMetrics
from seedline.models.training.nn import backbones, checkpoint
from seedline.models.training.nn.augmentation import augment_seed_crop, augment_speckle_map
from seedline.models.training.nn.backbones import TransferNetwork, WeightedPool, build_stages
from seedline.models.training.nn.checkpoint import NO_CHECKPOINTS, CheckpointStore
from seedline.models.training.nn.fine_tuning import predict_logits
from seedline.models.training.options import BackboneArchitecture


def build_small_stages(*_, **__):
    def build_stage(input_channels, *pool):
        return nn.Sequential(*pool, nn.Conv2d(input_channels, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())

    return [build_stage(3), build_stage(32, WeightedPool(32)), build_stage(32)]


@pytest.fixture(params=["float32", "bfloat16"])
def labelled_maps(request, monkeypatch, rng):
    """Dark and bright maps with their labels. It also installs a small backbone, and sets the training precision."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: request.param == "bfloat16")
    monkeypatch.setattr(resnet_w, "build_stages", build_small_stages)
    labels = np.arange(120) % 2
    crops = (rng.integers(0, 60, (120, 8, 8, 4)) + 150 * labels[:, None, None, None]).astype(np.uint8)
    crops[..., 3] = 255
    return crops, labels


def train_first_fold(labelled_maps, schedule, progress=ignore_progress, checkpoints=NO_CHECKPOINTS):
    return next(cross_validate(*labelled_maps, schedule, progress, checkpoints))


def test_resnet_w_initially_equals_resnet_d_and_exports_pools_as_convolutions(rng):
    crops = rng.integers(0, 256, (2, 36, 44, 4), dtype=np.uint8)  # the sides are odd from the second stage on
    torch.manual_seed(0)
    baseline = TransferNetwork(build_stages(BackboneArchitecture.RESNET_D, pretrained=False), 2).eval()
    weighted = TransferNetwork(build_stages(BackboneArchitecture.RESNET_W, pretrained=False), 2).eval()
    added_names = weighted.load_state_dict(baseline.state_dict(), strict=False).missing_keys
    assert [weighted.get_parameter(name).numel() for name in added_names] == [4, 4, 4]
    graph = export_float_graph(weighted.stages[:3].insert(0, weighted.adapter), crops.shape[1:])
    with torch.no_grad():
        inputs = torch.from_numpy(crops).float().permute(0, 3, 1, 2)
        assert torch.allclose(weighted(inputs), baseline(inputs), atol=1e-5)
        expected = baseline.stages[:3](baseline.adapter(inputs))
    assert np.allclose(OnnxRuntime(graph, "float").compute_logits(crops), expected, atol=1e-4)
    assert b"AveragePool" not in graph


def test_adapter_converts_bgra_to_imagenet_normalized_rgb():
    red_pixel = torch.tensor([0.0, 0, 255, 255]).reshape(1, 4, 1, 1)
    normalized = backbones.build_imagenet_adapter()(red_pixel)
    assert normalized.flatten().tolist() == pytest.approx([2.249, -2.036, -1.804], abs=1e-3)


def test_failed_weight_download_error_names_repository(monkeypatch):
    def fail_download(*_):
        raise FileNotFoundError

    monkeypatch.setattr(backbones, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(backbones, "hf_hub_download", fail_download)
    with pytest.raises(InputError, match="timm/vgg16.tv_in1k: .* could not be fetched"):
        build_stages(BackboneArchitecture.VGG16)


def test_frozen_stages_change_only_their_pool_weights(labelled_maps):
    torch.manual_seed(0)
    initial_state = TransferNetwork(build_small_stages(), 2).state_dict()
    result = train_first_fold(labelled_maps, ResNetWSchedule(frozen_stages=2, epochs=8))
    changed = {name for name, tensor in result.network.state_dict().items() if not tensor.equal(initial_state[name])}
    assert {name for name in changed if not name.startswith(("head", "stages.2"))} == {"stages.1.0.weight"}
    assert "stages.2.0.weight" in changed
    assert result.test_metrics.accuracy == 1


def test_early_stopping_restores_best_epoch(labelled_maps, monkeypatch):
    selection_metrics = {}

    def rank_second_epoch_highest(_, metrics):
        return (selection_metrics.setdefault(metrics, -abs(len(selection_metrics) - 1)),)

    monkeypatch.setattr(ResNetWSchedule, "compute_selection_metric", rank_second_epoch_highest)
    stopped = train_first_fold(labelled_maps, ResNetWSchedule(frozen_stages=0, patience=3))
    assert (stopped.best_epoch, len(stopped.history)) == (2, 5)
    two_epochs = train_first_fold(labelled_maps, ResNetWSchedule(frozen_stages=0, epochs=2))
    assert np.array_equal(stopped.test_logits, two_epochs.test_logits)


def test_resumed_fine_tuning_equals_uninterrupted_run(labelled_maps, monkeypatch, tmp_path):
    monkeypatch.setattr(checkpoint, "_INTERVAL_S", 0)
    schedule = ResNetWSchedule(frozen_stages=1, epochs=3)
    store = CheckpointStore(tmp_path)
    fractions = []

    def interrupt_training_halfway(_, fraction):
        if fraction > 0.5:
            raise KeyboardInterrupt

    def record_progress(_, fraction):
        fractions.append(fraction)

    with pytest.raises(KeyboardInterrupt):
        train_first_fold(labelled_maps, schedule, interrupt_training_halfway, store)
    resumed = train_first_fold(labelled_maps, schedule, record_progress, store)
    reloaded = train_first_fold(labelled_maps, schedule, record_progress, store)
    expected = train_first_fold(labelled_maps, schedule)
    assert fractions == pytest.approx([6 / 9, 7 / 9, 8 / 9, 1, 1, 1])
    assert resumed.history == reloaded.history == expected.history
    crops = labelled_maps[0]
    assert np.array_equal(predict_logits(resumed.network, crops), predict_logits(expected.network, crops))
    assert np.array_equal(reloaded.test_logits, expected.test_logits)


def test_learning_rate_matches_torch_plateau_scheduler(rng):
    optimizer = torch.optim.Adam([nn.Parameter(torch.zeros(1))], 1e-3)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 3, threshold=0)
    history = [ClassificationMetrics(1, f1, f1, f1, f1) for f1 in rng.random(30)]
    for epoch, metrics in enumerate(history, 1):
        scheduler.step(metrics.f1)
        assert ResNetWSchedule().compute_learning_rates(history[:epoch]) == (optimizer.param_groups[0]["lr"],) * 2
    assert optimizer.param_groups[0]["lr"] < 2e-4


def test_loss_is_focal_with_label_smoothing():
    loss = ResNetWSchedule().compute_loss(torch.tensor([[0.8, 0.2]]).log(), torch.tensor([0]))
    assert float(loss) == pytest.approx(0.2**2 * -(0.95 * np.log(0.8) + 0.05 * np.log(0.2)))


def test_ten_stratified_folds_rotate_in_ratio_7_2_1():
    labels = np.repeat([0, 1], [400, 200])
    splits = rotate_folds(labels, np.arange(600), seed=0)
    for split in splits:
        fractions = np.array([np.bincount(labels[indices]) for indices in split]) / [400, 200]
        assert fractions == pytest.approx(np.repeat([[0.7], [0.2], [0.1]], 2, axis=1), abs=0.01)
    for role, expected_count in enumerate((7, 2, 1)):
        assert set(np.bincount(np.concatenate([split[role] for split in splits]))) == {expected_count}


@given(st.lists(st.integers(1, 14), min_size=2, max_size=3), st.integers(0, 9))
def test_folds_keep_recordings_intact_and_contain_every_class(recording_counts, seed):
    labels = np.repeat(range(len(recording_counts)), np.multiply(recording_counts, 3))
    sources = np.arange(len(labels)) // 3 * 7
    if min(recording_counts) < 3:
        with pytest.raises(InputError, match="3 recordings or more"):
            rotate_folds(labels, sources, seed)
        return
    splits = rotate_folds(labels, sources, seed)
    assert len(splits) == min(*recording_counts, 10)
    for split in splits:
        assert sum(len(set(sources[indices])) for indices in split) == sum(recording_counts)
        assert all(len(set(labels[indices])) == len(recording_counts) for indices in split)


@given(st.integers(0, 999))
def test_augmentation_preserves_seed_area_and_map_level(seed):
    rng = np.random.default_rng(seed)
    crop = np.zeros((48, 48, 4), np.uint8)
    crop[16:32, 12:36] = (90, 120, 150, 255)
    assert augment_seed_crop(crop, rng, preserve_size=True).mean() == pytest.approx(crop.mean(), rel=0.02)
    augmented = augment_speckle_map(crop, rng)
    assert np.median(augmented[augmented[..., 3] == 255], axis=0) == pytest.approx((90, 120, 150, 255), rel=0.08)
