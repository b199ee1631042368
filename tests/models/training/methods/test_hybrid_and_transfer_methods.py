import json
from dataclasses import replace

import numpy as np
import pytest
from lab_fixtures import CLASS_BACKGROUNDS, classify_new_seeds, ignore_progress, read_dataset, write_confounded_dataset
from lab_fixtures import command as command

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.training

from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC
from torch import nn

from seedline.models.decision import compute_thresholds
from seedline.models.errors import InputError
from seedline.models.model_file import CPU_GRAPH, FLOAT_GRAPH, CropCard, read_model
from seedline.models.runtimes.base import compute_softmax
from seedline.models.runtimes.onnx_runtime import open_cpu_runtime
from seedline.models.training.configs import HybridConfig
from seedline.models.training.graphs.export import export_float_graph
from seedline.models.training.graphs.ood_detection import compute_embeddings
from seedline.models.training.graphs.quantization import run_graph
from seedline.models.training.graphs.torch_runtime import TorchRuntime
from seedline.models.training.methods import transfer
from seedline.models.training.methods.hybrid import classifiers, features, splits
from seedline.models.training.methods.hybrid import train as hybrid
from seedline.models.training.methods.hybrid.features import FeatureExtractor, QuantizedFeatures
from seedline.models.training.methods.registry import train_model
from seedline.models.training.metrics import ClassificationMetrics
from seedline.models.training.nn import backbones
from seedline.models.training.nn.checkpoint import NO_CHECKPOINTS
from seedline.models.training.options import BackboneArchitecture, BackboneBlock, ClassifierType

UNSEEN_BACKGROUND = (90, 160, 40)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_confounded_dataset(
        tmp_path_factory.mktemp("data"), np.random.default_rng(1), image_count=5, columns=10
    )


@pytest.fixture
def backbone_requests(monkeypatch):
    """The architectures that were requested. Each is replaced by small random filters, which need no download."""
    requests = []

    def build_random_stages(architecture):
        requests.append(architecture)
        torch.manual_seed(0)
        layers = [nn.Conv2d(3, 24, 3, 3, 1), *(nn.Conv2d(24, 24, 3, stride, 1) for stride in (2, 1, 2, 1))]
        for layer in layers:
            nn.init.kaiming_normal_(layer.weight)
        return [nn.Sequential(layer, nn.ReLU()) for layer in layers]

    monkeypatch.setattr(features, "build_stages", build_random_stages)
    monkeypatch.setattr(transfer, "build_stages", build_random_stages)
    return requests


def run_successfully(command, *arguments):
    status, output = command(*arguments)
    assert status == 0, output
    return output


def measure_recall(model, seed_class, expected_label, rng):
    seeds = classify_new_seeds(model, seed_class, rng, UNSEEN_BACKGROUND)
    return np.mean([seed.label == expected_label for seed in seeds])


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("classifier", [ClassifierType.LR, ClassifierType.SVM])
def test_dual_fit_matches_scikit_learn_primal_fit(rng, monkeypatch, classifier, class_count):
    monkeypatch.setattr(classifiers, "_GRADIENT_TOLERANCE", 0.01)
    labels = rng.integers(0, class_count, 90)
    codes = (rng.integers(0, 40, (90, 300)) + rng.integers(0, 8, (3, 300))[labels] - 128).astype(np.int8)
    quantized = QuantizedFeatures(codes, 0.25)
    gram, divisor = quantized.compute_gram_matrix()
    _, model = classifiers.fit_linear_models(classifier, gram, labels, [np.arange(30, 90), np.arange(60)])
    layer = quantized.build_linear_layer(model.coefficients / divisor, model.bias)
    with torch.no_grad():
        logits = layer(torch.tensor(0.25 * (codes[60:] + 128.0)).float()).numpy()
    assert logits == pytest.approx(model.compute_logits(gram[60:]), abs=1e-3)

    rows = (codes - codes.mean(axis=0)) / divisor**0.5
    if classifier is ClassifierType.SVM:
        reference = SVC(C=classifiers.REGULARIZATION_C, kernel="linear", class_weight="balanced")
        reference.fit(rows[:60], labels[:60] == 1)
        assert logits[:, 1] == pytest.approx(reference.decision_function(rows[60:]), abs=0.01)
    else:
        rows = np.column_stack([rows, np.ones(90)])
        cost = classifiers.REGULARIZATION_C * (2 if class_count == 2 else 1)  # two classes share one weight vector
        reference = LogisticRegression(C=cost, class_weight="balanced", fit_intercept=False, tol=1e-8, max_iter=999)
        reference.fit(rows[:60], labels[:60])
        assert compute_softmax(logits) == pytest.approx(reference.predict_proba(rows[60:]), abs=0.01)


@pytest.mark.parametrize("has_vnni", [True, False])
def test_gram_matrix_is_correct_with_and_without_vnni(rng, monkeypatch, has_vnni):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: has_vnni)
    codes = rng.integers(-128, 128, (600, 50)).astype(np.int8)
    gram, divisor = QuantizedFeatures(codes, 1).compute_gram_matrix()
    centred = codes - codes.mean(axis=0)
    assert np.allclose(gram, centred @ centred.T / divisor, atol=1e-6)
    assert gram.diagonal().mean() == pytest.approx(1)


@pytest.mark.parametrize(
    ("blocks", "expected"), [(list(BackboneBlock)[:3], [48_384, 20_480, 5120]), (list(BackboneBlock)[3:], [36_864] * 3)]
)
def test_feature_counts_match_paper(monkeypatch, blocks, expected):
    monkeypatch.setattr(backbones, "load_imagenet_weights", lambda *_: None)
    with torch.device("meta"):
        monkeypatch.setattr(features, "build_imagenet_adapter", lambda: nn.Conv2d(4, 3, 1))
        maps = torch.zeros(1, 4, 75, 170)
        assert [(maps := segment(maps)).numel() for segment in features.build_backbone_segments(blocks)] == expected


def test_int8_features_approximate_float_features(backbone_requests, rng):
    crops = rng.integers(0, 256, (8, 30, 40, 4), dtype=np.uint8)
    extractor = FeatureExtractor([BackboneBlock.VGG16_3, BackboneBlock.VGG16_5], crops)
    maps = torch.from_numpy(crops).float().permute(0, 3, 1, 2)
    block_codes = extractor.extract_features(crops)[1]
    for segment, codes, scale in zip(extractor.segments, block_codes, extractor.scales, strict=True):
        maps = segment(maps).detach()
        expected = maps.flatten(1).numpy()
        assert np.std((codes + 128.0) * scale - expected) < 0.1 * expected.std()


def test_layer_fitted_on_int8_features_is_unbiased_in_float(backbone_requests, rng):
    crops = np.zeros((12, 30, 40, 4), np.uint8)  # a uniform background has the same rounding error everywhere
    crops[:, 10:20, 10:30] = rng.integers(0, 256, (12, 10, 20, 4))
    extractor = FeatureExtractor([BackboneBlock.VGG16_3], crops)
    int8_embeddings, [codes] = extractor.extract_features(crops)
    layer = nn.Linear(codes.shape[1], 2)
    int8_logits = layer(torch.tensor((codes + 128.0) * extractor.scales[0]).float()).detach().numpy()
    embeddings, logits = compute_embeddings(export_float_graph(extractor.build_network(layer), crops.shape[1:]), crops)
    assert int8_embeddings.mean(axis=0) == pytest.approx(embeddings.mean(axis=0), abs=1e-4)
    assert logits.mean(axis=0) == pytest.approx(int8_logits.mean(axis=0), abs=5e-3)


def test_hybrid_model_recognizes_every_class_on_unseen_background(backbone_requests, tmp_path, rng):
    # With random filters, the weakest class reaches a recall of about 0.96 from 700 seeds, but only 0.85 from 50.
    write_confounded_dataset(tmp_path, rng, image_count=5, columns=140)
    model = train_model(tmp_path, "hybrid", mm_per_px=0.05, max_view_count=2100)
    for label in CLASS_BACKGROUNDS:
        assert measure_recall(model, label, label, rng) >= 0.9


def test_hybrid_model_is_quantized_and_usable_for_thresholds(backbone_requests, command, data_directory):
    options = "--mm-per-px", 0.05, "--views", 360
    run_successfully(command, "train", data_directory, "--method", "hybrid", "--out", "m", *options)
    model = read_model("m", CropCard)
    provenance = model.card.provenance
    assert (model.card.method, model.card.crop.shape, model.score_count) == ("hybrid", (75, 170, 4), 4)
    assert [provenance[key] for key in ("features", "head", "variety", "views")] == ["vgg16-3", "lr", None, 360]
    assert provenance["quantization"][CPU_GRAPH]["kept_in_float"] == []
    assert b"ai.onnx.ml" not in model.graphs[CPU_GRAPH]
    assert (len(set(model.held_out["source"])), set(model.held_out["grey"])) == (15, {False, True})
    assert compute_thresholds(model.held_out[~model.held_out["grey"]], [2], 0.1).expected_removal > 0.8
    stone = np.zeros_like(model.samples[:1])
    stone[:, 10:65, 20:150] = (200, 40, 200, 255)
    assert open_cpu_runtime(model).compute_logits(stone).argmax() == 3
    torch_logits = TorchRuntime(model.graphs[FLOAT_GRAPH], model.card.crop.shape, "cpu").compute_logits(model.samples)
    assert torch_logits == pytest.approx(run_graph(FLOAT_GRAPH, model.graphs[FLOAT_GRAPH], model.samples), abs=0.05)


def test_held_out_accuracy_is_near_chance_for_random_labels(backbone_requests, data_directory):
    dataset = read_dataset(data_directory)
    dataset = replace(
        dataset,
        classes=("even", "odd"),
        cutouts=[dataset.cutouts[index] for index in np.flatnonzero(dataset.labels == 2)],
        labels=np.arange(50) % 2,
        sources=np.arange(50),
    )
    config = HybridConfig(classifier=ClassifierType.SVM, max_view_count=120)
    rows = hybrid.train(dataset, config, ignore_progress, NO_CHECKPOINTS).held_out
    assert np.mean(rows["logits"][:, :2].argmax(axis=1) == rows["label"]) < 0.75  # 3.5 standard errors for 50 seeds


def test_vgg16_trains_one_variety_against_rest_and_removes_checkpoints(
    backbone_requests, command, data_directory, tmp_path, rng
):
    options = "--crop", "32x48", "--epochs", 6, "--epoch-views", 400, "--variety", "VETCH", "--network", "resnet-50"
    run_successfully(command, "train", data_directory, "--method", "vgg16", "--out", "m", "--mm-per-px", 0.05, *options)
    model = read_model("m", CropCard)
    provenance = model.card.provenance
    assert (model.card.classes, model.card.crop.shape) == (("vetch", "not-vetch"), (32, 48, 4))
    assert provenance["best_epoch"] == 1 + np.argmin([epoch["loss"] for epoch in provenance["history"]])
    assert len(set(model.held_out["source"])) == 3
    assert measure_recall(model, "vetch", "vetch", rng) >= 0.9
    assert measure_recall(model, "wheat", "not-vetch", rng) >= 0.9
    assert backbone_requests == [BackboneArchitecture.RESNET_50]
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_two_phase_schedule_unfreezes_backbone_and_decays_rate():
    schedule = transfer.TwoPhaseSchedule(BackboneArchitecture.VGG16, epochs=100, frozen_epochs=20)
    histories = [[ClassificationMetrics(1, 1, 1, 1, 1)] * epoch for epoch in range(100)]
    assert [schedule.count_frozen_stages(history) for history in histories] == [5] * 20 + [0] * 80
    rates = np.array([schedule.compute_learning_rates(history) for history in histories])
    assert rates[0, 1] == 1e-3
    assert (np.diff(rates, axis=0) < 0).all()


def test_compare_tests_every_combination_with_one_backbone_pass(backbone_requests, command, data_directory, tmp_path):
    options = "--features", "vgg16-5", "--features", "vgg16-4", "--variety", "vetch", "--all-classes"
    output = run_successfully(command, "compare", data_directory, "--json", "c.json", "--mm-per-px", 0.05, *options)
    comparison = json.loads((tmp_path / "c.json").read_text())
    accuracies = {(row["features"], row["variety"], row["head"]): row["accuracy"] for row in comparison["results"]}
    assert len(accuracies) == 2 * 2 * 6
    assert (comparison["training_seeds"], comparison["test_seeds"]) == (90, 60)
    assert all(accuracy > 0.8 for (_, variety, _), accuracy in accuracies.items() if variety)
    assert backbone_requests == [BackboneArchitecture.VGG16]
    assert "All classes" in output


def test_split_has_no_source_or_seed_on_both_sides(data_directory, tmp_path, rng):
    dataset = read_dataset(data_directory)
    split = splits.split_by_source(dataset)
    assert not set(dataset.sources[split.training]) & set(dataset.sources[split.test])

    write_confounded_dataset(tmp_path, rng, image_count=2, columns=4)
    (tmp_path / "wheat/renamed.png").write_bytes((data_directory / "wheat/0.png").read_bytes())
    split = splits.split_with_test_set(dataset, read_dataset(tmp_path))
    assert (len(split.training), len(split.test), split.excluded_count) == (150, 24, 10)
    with pytest.raises(InputError, match="every seed of 'mouldy' is also in the training data"):
        splits.split_with_test_set(dataset, dataset)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("hybrid", ("--classifier", "rf"), "cannot run RF"),
        ("hybrid", ("--variety", "oats"), "no class 'oats'. The directories give: mouldy, vetch, wheat"),
        ("vgg16", ("--crop", "16x224"), "from 32 to 512"),
        ("vgg16", ("--crop", "big"), "170x75"),
        ("vgg16", ("--epochs", 3, "--frozen-epochs", 4), "4 is more than the 3"),
    ],
)
def test_invalid_option_error_names_value(command, data_directory, method, options, message):
    status, output = command("train", data_directory, "--method", method, "--out", "m", *options)
    assert status == 2
    assert message in output


def test_check_set_needs_only_one_image_per_class(backbone_requests, command, data_directory, tmp_path, rng):
    write_confounded_dataset(tmp_path, rng, image_count=1, columns=4)
    options = "--features", "vgg16-5", "--classifier", "lr", "--most-seeds", 8
    assert "on 12 seeds" in run_successfully(command, "compare", data_directory, "--check", tmp_path, *options)


def test_check_set_with_different_classes_is_rejected(command, data_directory):
    status, output = command("compare", data_directory, "--check", data_directory / "wheat")
    assert status == 2
    assert "needs the same classes" in output
