"""The compact network's training loop, and the unknown score that is fitted on the trained network."""

import numpy as np
import pytest
from lab_fixtures import ignore_progress

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.training

from seedline.models.decision import compute_thresholds, compute_unknown_log_odds
from seedline.models.model_file import build_held_out
from seedline.models.runtimes.onnx_runtime import OnnxRuntime
from seedline.models.training.graphs.export import export_float_graph
from seedline.models.training.graphs.ood_detection import add_unknown_score, compute_embeddings, fit_mahalanobis_model
from seedline.models.training.graphs.quantization import make_disagreement_metric, quantize_graph, run_graph
from seedline.models.training.nn import checkpoint
from seedline.models.training.nn.compact_network import build_compact_network
from seedline.models.training.nn.compact_trainer import TrainingTask, fit_networks

CROP_SHAPE = 16, 24, 4
LABELS = np.arange(400) % 2
IS_GREY = np.arange(400) < 100


@pytest.fixture(autouse=True, params=["float32", "bfloat16"])
def training_precision(request, monkeypatch):
    """Runs each test in both precisions, whichever this CPU has. PyTorch emulates bfloat16 where necessary."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: request.param == "bfloat16")


def generate_crops(levels, rng):
    noisy = rng.normal(np.reshape(levels, (-1, 1, 1, 1)), 10, (len(levels), *CROP_SHAPE))
    return noisy.clip(0, 255).astype(np.uint8)


def train_network(checkpoint_directory, progress=ignore_progress):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    labels = LABELS[:200]
    network = build_compact_network(2)
    jobs = [(network, TrainingTask("", np.arange(200), 12))]
    crops = generate_crops(80 + 40 * labels, rng)
    fit_networks(jobs, crops, labels, rng, progress, checkpoint.CheckpointStore(checkpoint_directory))
    return network


def build_graph_with_unknown_score(rng, red_offset):
    """Return the graph, its held-out rows and their crops."""
    graph = export_float_graph(train_network(None), CROP_SHAPE)
    reference_crops = generate_crops(80 + 40 * LABELS, rng)
    test_crops = generate_crops(80 + 40 * LABELS, rng)
    for crops in (reference_crops, test_crops):
        crops[..., 2] += red_offset
        crops[IS_GREY, ..., :3] = crops[IS_GREY, ..., :1]
    model = fit_mahalanobis_model(compute_embeddings(graph, reference_crops)[0], LABELS, IS_GREY, 400)
    embeddings, logits = compute_embeddings(graph, test_crops)
    ood_scores = model.compute_ood_scores(embeddings, logits, IS_GREY)
    rows = build_held_out(np.column_stack([logits, ood_scores]), LABELS, np.arange(400))
    return *add_unknown_score(graph, model, rows), test_crops


def test_resumed_training_reaches_identical_weights(tmp_path, monkeypatch):
    def interrupt_halfway(_, fraction):
        if fraction == 0.5:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "_INTERVAL_S", 0)
    with pytest.raises(KeyboardInterrupt):
        train_network(tmp_path, interrupt_halfway)
    fractions = []
    resumed = train_network(tmp_path, lambda _, fraction: fractions.append(fraction))
    assert len(fractions) == 6
    torch.testing.assert_close(resumed.state_dict(), train_network(None).state_dict(), rtol=0, atol=0)


def test_graph_unknown_score_matches_held_out_rows(rng):
    graph, rows, crops = build_graph_with_unknown_score(rng, 0)
    runtime = OnnxRuntime(graph, "float")
    assert runtime.compute_logits(crops) == pytest.approx(rows["logits"], abs=0.02)
    assert np.mean(compute_unknown_log_odds(rows["logits"], 2) > 0) < 0.02
    thresholds = compute_thresholds(rows[~IS_GREY], [0, 1], 0.05)
    outlier_logits = runtime.compute_logits(generate_crops([20] * 20 + [200] * 20, rng))
    assert (thresholds.compute_scores(outlier_logits) < thresholds.min_score).all()


def test_faded_seed_from_color_camera_gets_higher_unknown_score(rng):
    graph, _, crops = build_graph_with_unknown_score(rng, 60)
    mono_crops = crops[IS_GREY]
    faded_crops = mono_crops.copy()
    faded_crops[:, :, ::4, 0] += 1  # a colour camera's noise
    for name, quantized_graph in quantize_graph(graph, crops, make_disagreement_metric(2)).graphs.items():
        mono_log_odds, faded_log_odds = (
            np.median(compute_unknown_log_odds(run_graph(name, quantized_graph, inputs), 2))
            for inputs in (mono_crops, faded_crops)
        )
        assert faded_log_odds > mono_log_odds + 1
