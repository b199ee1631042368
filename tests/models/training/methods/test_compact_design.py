"""The crop format, network and augmentation that the compact method derives from a data set."""

import math
from importlib.util import find_spec

import numpy as np
import pytest
from lab_fixtures import ignore_progress

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.training

from seedline.models.model_file import CPU_GRAPH, GPU_GRAPHS
from seedline.models.runtimes.tensorrt.builder import build_plan
from seedline.models.segmentation.cutouts import SeedCutout
from seedline.models.training.belt_rendering import RenderedViews
from seedline.models.training.dataset import ImageDataset
from seedline.models.training.graphs.export import export_float_graph
from seedline.models.training.graphs.quantization import quantize_graph, run_graph
from seedline.models.training.methods.compact.design import choose_crop_format, fit_augmentation, has_large_seeds
from seedline.models.training.methods.compact.from_scratch import fit_compact_networks
from seedline.models.training.nn import checkpoint
from seedline.models.training.nn.compact_trainer import TrainingTask

LABELS = np.arange(200) % 2
WIDTH_PX = 100
LOG_BRIGHTNESS_STD = 0.04
CROP_SHAPE = 16, 16, 4
SMALL_SEED_MM_PER_PX = 0.02
LARGE_SEED_MM_PER_PX = 0.07


def make_dataset(class_aspect_ratios, mm_per_px=LARGE_SEED_MM_PER_PX):
    lengths = WIDTH_PX * np.take(class_aspect_ratios, LABELS) * np.linspace(0.9, 1.1, len(LABELS))
    cutouts = [SeedCutout(np.zeros(CROP_SHAPE), 1, length, WIDTH_PX, 0.8 * length * WIDTH_PX) for length in lengths]
    return ImageDataset(
        ("sound", "spotted"),
        cutouts,
        LABELS,
        np.arange(len(LABELS)),
        source_names=[],
        is_color=True,
        image_count=len(LABELS),
        empty_images=[],
        mm_per_px=mm_per_px,
    )


def make_views(rng):
    """Return uniform seeds of random brightness. Those of class 1 have a dark spot of 2x2 pixels."""
    crops = np.full((len(LABELS), *CROP_SHAPE), 255, np.uint8)
    crops[..., :3] = 150 * np.exp(rng.normal(0, LOG_BRIGHTNESS_STD, (len(LABELS), 1, 1, 1)))
    for index in np.flatnonzero(LABELS):
        row, column = rng.integers(3, 11, 2)
        crops[index, row : row + 2, column : column + 2, :3] //= 2
    flags = np.zeros(len(LABELS), bool)
    return RenderedViews(crops, np.arange(len(LABELS)), np.ones(len(LABELS)), flags, flags)


def train_final_network(step_count, checkpoint_directory=None, progress=ignore_progress):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    tasks = [TrainingTask("final", np.arange(200), step_count), TrainingTask("fold", np.arange(100), step_count)]
    checkpoints = checkpoint.CheckpointStore(checkpoint_directory)
    return fit_compact_networks(make_dataset((1.2, 1.2)), tasks, make_views(rng), rng, progress, checkpoints)[0]


@pytest.mark.parametrize(
    ("mm_per_px", "expected"), [(None, False), (SMALL_SEED_MM_PER_PX, False), (LARGE_SEED_MM_PER_PX, True)]
)
def test_large_seeds_are_recognized_only_with_scale(mm_per_px, expected):
    assert has_large_seeds(make_dataset((2, 2), mm_per_px)) is expected


@pytest.mark.parametrize(
    ("mm_per_px", "min_margin", "max_margin"), [(SMALL_SEED_MM_PER_PX, 1.1, 1.25), (LARGE_SEED_MM_PER_PX, 0.97, 1.05)]
)
def test_crop_fits_longest_class_and_is_tight_for_large_seeds(mm_per_px, min_margin, max_margin):
    dataset = make_dataset((1, 1.8), mm_per_px)
    crop = choose_crop_format(dataset)
    max_length_mm = max(cutout.length_px for cutout in dataset.cutouts) * mm_per_px
    assert min_margin < crop.length_px * crop.mm_per_px / max_length_mm < max_margin


def test_classes_of_equal_proportions_get_lot_variation(rng):
    augmentation = fit_augmentation(make_dataset((1.2, 1.2)), make_views(rng))
    assert np.sqrt(augmentation.log_color_covariance) == pytest.approx(1.6 * LOG_BRIGHTNESS_STD, rel=0.2)
    assert augmentation.rotation_std_rad == math.pi


def test_classes_of_different_proportions_keep_size_and_color(rng):
    augmentation = fit_augmentation(make_dataset((2.5, 3.5)), make_views(rng))
    assert not np.any(augmentation.log_color_covariance)
    assert augmentation.log_size_std == augmentation.rotation_std_rad == 0
    assert augmentation.gamma_pivot_level == pytest.approx(150, abs=3)


def test_fine_network_finds_small_spot_in_int8(rng):
    crops = make_views(rng).crops
    network = train_final_network(20)
    kernels = network[0].weight.flatten(1).numpy()
    codes = 63 * kernels / np.abs(kernels).max(axis=1, keepdims=True)
    assert codes == pytest.approx(codes.round(), abs=1e-3)
    graph = export_float_graph(network, CROP_SHAPE)
    int8_graph = quantize_graph(graph, crops, max_disagreement=1, graph_names=[CPU_GRAPH]).graphs[CPU_GRAPH]
    assert np.mean(run_graph(CPU_GRAPH, int8_graph, crops).argmax(axis=1) == LABELS) > 0.95


@pytest.mark.parametrize("interrupted_title", ["fold", "final"])
def test_training_resumes_exactly_in_either_phase(tmp_path, monkeypatch, interrupted_title):
    def interrupt_halfway(title, fraction):
        if (title, fraction) == (interrupted_title, 0.5):
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "_INTERVAL_S", 0)
    with pytest.raises(KeyboardInterrupt):
        train_final_network(4, tmp_path, interrupt_halfway)
    titles = []
    resumed = train_final_network(4, tmp_path, lambda title, _: titles.append(title))
    assert titles.count(interrupted_title) == 2
    torch.testing.assert_close(resumed.state_dict(), train_final_network(4).state_dict(), rtol=0, atol=0)


@pytest.mark.rtx
@pytest.mark.skipif(not find_spec("tensorrt_rtx_bindings"), reason="needs the rtx extra")
@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
def test_tensorrt_builds_fine_network(rng):
    import tensorrt_rtx_bindings

    graph = export_float_graph(train_final_network(2), CROP_SHAPE)
    graphs = quantize_graph(graph, make_views(rng).crops, max_disagreement=1, graph_names=GPU_GRAPHS.values()).graphs
    for name in GPU_GRAPHS.values():
        assert build_plan(tensorrt_rtx_bindings, graphs[name], CROP_SHAPE, b"").plan
