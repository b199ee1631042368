"""Reading kernels, fusing their features, and the paper's tables."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from seedline.hardware.sim.tray.maize_model import SimulatedMaizeKernel, compute_echo
from seedline.models.decision import compute_thresholds
from seedline.models.errors import InputError
from seedline.models.heat_damage.card import FusionCard
from seedline.models.heat_damage.dataset import KernelSource, list_kernel_files, read_kernel_dataset
from seedline.models.heat_damage.options import (
    FusionClassifierType,
    FusionMode,
    SensorSelection,
    TraceFeatureSet,
)
from seedline.models.heat_damage.trace_features import TraceAnalysisConfig
from seedline.models.heat_damage.trace_io import read_trace, write_trace
from seedline.models.model_file import read_model
from seedline.models.runtimes.onnx_runtime import open_cpu_runtime
from seedline.tools.cli.commands.evaluate import evaluate_model_file
from seedline.tools.cli.training import fusion as command
from seedline.tools.synthetic.maize import write_maize_kernels

FAST_CONFIG = TraceAnalysisConfig(trial_count=2)
training = pytest.mark.training


def read_dataset(*directories, sensors=SensorSelection.AUTO, config=FAST_CONFIG):
    return read_kernel_dataset(KernelSource(directories, sensors), config, lambda *_: None)


@pytest.fixture(scope="module")
def maize_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("kernels")
    write_maize_kernels(directory, 32, np.random.default_rng(1))
    return directory


@pytest.fixture(scope="module")
def kernels(maize_directory):
    return read_dataset(maize_directory)


@pytest.fixture
def small_directory(maize_directory, tmp_path):
    for name, source in ("sound", "sound"), ("burnt", "damaged/grade-3"):
        (tmp_path / name).mkdir()
        for path in (maize_directory / source).glob("[0-7].*"):
            shutil.copy(path, tmp_path / name)
    return tmp_path


def rewrite_trace(path, **changes):
    write_trace(path, replace(read_trace(path), **changes))


def test_heat_damage_delays_and_attenuates_echo_with_overlapping_grades():
    times_s = 4e-6 + np.arange(1000) / 1e8
    echoes = np.abs(
        [
            [compute_echo(SimulatedMaizeKernel.from_grade(number, grade), times_s) for number in range(40)]
            for grade in range(4)
        ]
    )
    arrivals = echoes.argmax(axis=2)
    peaks = echoes.max(axis=2)
    assert (np.diff(np.median(arrivals, axis=1)) > 0).all()
    assert (np.diff(np.median(peaks, axis=1)) < 0).all()
    assert peaks[0].min() < peaks[1].max()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.with_suffix(".png").unlink(), "3.csv: it has no matching image"),
        (lambda path: path.unlink(), "3.png: it has no matching trace"),
        (lambda path: rewrite_trace(path, sample_rate_hz=5e7), "3.csv: its sample rate is 50 MHz"),
        (lambda path: rewrite_trace(path, volts=read_trace(path).volts[:600]), "3.csv: it has 600 samples"),
        (lambda path: rewrite_trace(path, volts=np.ones(1000)), "3.csv: the trace is flat"),
        (lambda path: path.write_text(path.read_text()[:9000]), "3.csv: the file is truncated"),
        (lambda path: path.with_suffix(".png").write_bytes(b"\x89PNG"), "3.png: the file is damaged"),
        (lambda path: shutil.copy(path.parent.parent / "burnt/0.csv", path), "3.csv is the same as .*another class"),
        (lambda path: [item.unlink() for item in path.parent.glob("[0-3].*")], "'sound' has 4 different kernels"),
    ],
)
def test_dataset_error_names_file(small_directory, corrupt, message):
    corrupt(small_directory / "sound/3.csv")
    with pytest.raises(InputError, match=message):
        read_dataset(small_directory)


def test_training_rejects_band_above_nyquist_limit(small_directory):
    for path in small_directory.glob("*/*.csv"):
        rewrite_trace(path, sample_rate_hz=8e6)
    with pytest.raises(InputError, match="0.csv: the high band.*Nyquist.*--high-band"):
        read_dataset(small_directory)


def test_duplicates_and_images_without_kernel_are_excluded(small_directory):
    shutil.copy(small_directory / "sound/1.csv", small_directory / "sound/2.csv")
    Image.new("L", (160, 160)).save(small_directory / "burnt/4.png")
    dataset = read_dataset(small_directory)
    assert np.bincount(dataset.labels).tolist() == [7, 7]
    assert "2.csv is a copy" in dataset.exclusion_reasons[0]
    assert "4.png shows no single kernel" in dataset.exclusion_reasons[1]


def test_shots_and_images_pair_by_name_across_directories(tmp_path):
    for name in (
        "traces/a/K1_shot1.csv",
        "traces/a/K1_shot2.csv",
        "pictures/a/k1.PNG",
        "traces/b/1.wav",
        "pictures/b/1.tif",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    classes, files = list_kernel_files([tmp_path / "traces", tmp_path / "pictures"], SensorSelection.AUTO)
    assert classes == ("a", "b")
    assert [(len(kernel.shot_paths), kernel.image_path.name) for kernel in files] == [(2, "k1.PNG"), (1, "1.tif")]


def test_one_simulated_file_marks_dataset_as_simulated(small_directory):
    for path in small_directory.glob("*/*.csv"):
        rewrite_trace(path, simulated=False)
    assert read_dataset(small_directory).simulated
    assert not read_dataset(small_directory, sensors=SensorSelection.TRACES).simulated
    rewrite_trace(small_directory / "sound/5.csv", simulated=True)
    assert read_dataset(small_directory, sensors=SensorSelection.TRACES).simulated


@training
def test_cca_matches_scikit_learn_and_sum_mode_adds_concatenated_variates(rng):
    from sklearn.cross_decomposition import CCA

    from seedline.models.training.methods.fusion.projection import compute_canonical_axes, fit_projection

    common = rng.normal(size=(300, 3))
    first, second = (common @ rng.normal(size=(3, size)) + rng.normal(size=(300, size)) for size in (3, 4))
    expected = np.corrcoef(*CCA(3, tol=1e-12, max_iter=5000).fit_transform(first, second), rowvar=False).diagonal(3)
    axes = compute_canonical_axes(first - first.mean(0), second - second.mean(0), ridge=0)
    assert np.corrcoef(first @ axes[0], second @ axes[1], rowvar=False).diagonal(3) == pytest.approx(expected, abs=1e-5)
    projections = (fit_projection([first, second], fusion) for fusion in FusionMode)
    joined, added = (item.standardize_rows(np.hstack([first, second])) @ item.matrix for item in projections)
    assert np.corrcoef(added.ravel(), (joined[:, :3] + joined[:, 3:]).ravel())[0, 1] == pytest.approx(1)


@training
def test_svm_graph_matches_scikit_learn_decision_function(rng):
    from sklearn.svm import SVC

    from seedline.models.training.methods.fusion.train import fit_pipeline

    rows = rng.normal(size=(80, 4)).astype(np.float32)
    labels = np.arange(80) % 2
    rows[:, 0] += labels
    logits = fit_pipeline([rows], labels, FusionMode.CONCAT, FusionClassifierType.SVM, 0).compute_logits([rows])
    scaled = (rows - rows.mean(0)) / rows.std(0) / 2
    expected = SVC(gamma=1).fit(scaled, labels).decision_function(scaled)
    assert np.corrcoef(logits[:, 1] - logits[:, 0], expected)[0, 1] > 0.99999


@training
@pytest.mark.parametrize("classifier_type", FusionClassifierType)
def test_classifier_separates_rings_and_predicts_unknown_for_outlier(rng, classifier_type):
    from seedline.models.training.methods.fusion.train import compute_balanced_accuracy, fit_pipeline

    labels = np.arange(150) % 3
    angles = rng.uniform(0, 7, 150)
    rows = ((labels + 0.1) * np.array([np.cos(angles), np.sin(angles)])).T.astype(np.float32)
    fitted = fit_pipeline([rows[:120]], labels[:120], FusionMode.CONCAT, classifier_type, 0)
    assert compute_balanced_accuracy(fitted.compute_logits([rows[120:]]), labels[120:]) > 0.9
    assert fitted.compute_logits([np.float32([[0, 0], [9, 9]])]).argmax(axis=1).tolist() == [0, 3]


@training
def test_particle_swarm_finds_maximum(rng):
    from seedline.models.training.methods.fusion.classifiers import run_particle_swarm

    assert run_particle_swarm(lambda position: -np.hypot(*(position - [1.5, -0.5])), rng) == pytest.approx([1.5, -0.5])


@training
def test_accuracy_is_at_chance_with_shuffled_labels(kernels, rng):
    from seedline.models.training.methods.fusion.comparison import FusionComparisonConfig, compare_fusion_variants
    from seedline.models.training.methods.fusion.config import FusionConfig
    from seedline.models.training.methods.fusion.train import train

    config = FusionConfig(classifier=FusionClassifierType.SVM)
    true_accuracy, *shuffled_accuracies = (
        train(replace(kernels, labels=labels), config, lambda *_: None).card.provenance["accuracy"]
        for labels in (kernels.labels, *(rng.permutation(kernels.labels) for _ in range(4)))
    )
    assert true_accuracy > 0.85
    assert np.mean(shuffled_accuracies) == pytest.approx(0.5, abs=0.07)
    cells = compare_fusion_variants(
        replace(kernels, patches=[]), [(0, 1)], None, FusionComparisonConfig(TraceFeatureSet.ALL, 3, True, 0), float
    )
    assert np.mean([cell.test_accuracy for cell in cells]) == pytest.approx(0.5, abs=0.1)


@training
@pytest.mark.parametrize("sensors", SensorSelection)
def test_train_writes_model_for_each_sensor_selection(small_directory, sensors, capsys):
    command.run_fusion_training(
        [small_directory], small_directory / "heat.model", sensors, classifier=FusionClassifierType.SVM, trials=2
    )
    model = read_model(small_directory / "heat.model", FusionCard)
    assert model.card.simulated
    assert (model.card.trace is None, model.card.image is None) == (
        sensors is SensorSelection.IMAGES,
        sensors is SensorSelection.TRACES,
    )
    assert open_cpu_runtime(model).compute_logits(model.samples)[[0, -1]].argmax(axis=1).tolist() == [0, 1]
    assert compute_thresholds(model.held_out, [1], 0.02).expected_removal > 0.5
    assert "Simulated" in capsys.readouterr().out


@training
@pytest.mark.parametrize("sensors", SensorSelection)
def test_evaluate_scores_new_kernels_and_excludes_training_kernels(
    small_directory, maize_directory, tmp_path_factory, sensors
):
    output_directory = tmp_path_factory.mktemp("evaluation")
    command.run_fusion_training(
        [small_directory], output_directory / "heat.model", sensors, classifier=FusionClassifierType.SVM, trials=2
    )
    shutil.copytree(maize_directory / "damaged/grade-3", small_directory / "burnt", dirs_exist_ok=True)
    Image.new("L", (160, 160)).save(small_directory / "burnt/20.png")
    evaluate_model_file(
        output_directory / "heat.model",
        [small_directory],
        output_directory / "page.html",
        output_directory / "figures.json",
    )
    result = json.loads((output_directory / "figures.json").read_text())
    assert (result["seeds"], result["duplicates"]["seeds"]) == (24 if sensors is SensorSelection.TRACES else 23, 16)
    assert result["accuracy"]["share"] > 0.7
    if sensors is not SensorSelection.IMAGES:
        rewrite_trace(small_directory / "sound/3.csv", sample_rate_hz=5e7)
        with pytest.raises(InputError, match="3.csv: .* at 50 MHz, and the model needs"):
            evaluate_model_file(output_directory / "heat.model", [small_directory])


@training
def test_compare_prints_three_tables(small_directory, capsys, monkeypatch):
    monkeypatch.setattr("seedline.models.training.methods.fusion.classifiers._PARTICLE_COUNT", 2)
    with pytest.raises(InputError, match="no class 'x'"):
        command.compare_fusion_configs([small_directory], control="x")
    command.compare_fusion_configs([small_directory], small_directory / "tables.json", trials=2)
    output = capsys.readouterr().out
    cells = json.loads((small_directory / "tables.json").read_text())["cells"]
    assert all(text in output for text in ("Table 1", "Table 2", "Table 3", "burnt against sound", "Simulated"))
    assert np.bincount([cell["table"] for cell in cells]).tolist() == [0, 3, 9, 18]
    assert np.mean([cell["test"] for cell in cells]) > 0.8
