"""Import of external ONNX networks. Each test network compares an image with the mean features of each class."""

import json
from importlib.util import find_spec

import cv2
import numpy as np
import pytest
from belt_harness import RECIPE, make_belt_profile, run_simulated_lot
from lab_fixtures import CLASSES, write_class_directories
from lab_fixtures import command as command

from seedline.models.errors import InputError
from seedline.models.model_file import FLOAT_GRAPH, GPU_GRAPHS, CropCard, read_model
from seedline.models.runtimes.onnx_runtime import open_session
from seedline.models.runtimes.tensorrt.builder import build_plan

pytestmark = pytest.mark.training
SIZE = 24, 32
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
TORCHVISION = "--mean", "0.485,0.456,0.406", "--std", "[0.229, 0.224, 0.225]"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("export") / "data", 12)


@pytest.fixture(autouse=True)
def reduced_view_count(monkeypatch):
    monkeypatch.setattr("seedline.models.training.onnx_import.importer._VIEW_COUNT", 200)


def load_network_inputs(directory):
    images = [cv2.resize(cv2.imread(str(path)), SIZE[::-1], interpolation=3) for path in sorted(directory.glob("*/*"))]
    return ((np.array(images)[..., ::-1] / 255 - MEAN) / STD).transpose(0, 3, 1, 2).astype(np.float32)


def write_network(path, data, *, batch="n", channels_last=False, end="Identity", opset=17, sides=SIZE, order=(0, 1, 2)):
    """Write a nearest-mean classifier on the maximum and minimum of each channel."""
    import onnx
    from onnx import numpy_helper, parser

    pixels = load_network_inputs(data)
    features = np.hstack([pixels.max((2, 3)), (-pixels).max((2, 3))])
    means = features.reshape(3, -1, 6).mean(axis=1)[list(order)]
    shape = (batch, *sides, 3) if channels_last else (batch, 3, *sides)
    model = parser.parse_model(f"""
        <ir_version: 7, opset_import: ["": {opset}]>
        theirs (float[{",".join(map(str, shape))}] crops) => (float[{batch},3] logits) {{
            first = Transpose<perm={[0, 3, 1, 2] if channels_last else [0, 1, 2, 3]}>(crops)
            both = Conv(first, signs)
            peaks = GlobalMaxPool(both)
            flat = Reshape(peaks, shape)
            scores = Gemm<transB=1>(flat, weights, bias)
            logits = {end}(scores)
        }}""")
    constants = {
        "signs": np.vstack([np.eye(3), -np.eye(3)]).reshape(6, 3, 1, 1).astype(np.float32),
        "shape": np.array([-1 if batch == "n" else batch, 6]),
        "weights": 8 * means,
        "bias": -4 * (means**2).sum(axis=1),
    }
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    "export_format",
    [{"batch": 1, "opset": 11}, {"batch": 8, "channels_last": True, "opset": 19}, {"end": "Softmax"}, {"sides": "hw"}],
    ids=str,
)
def test_logits_are_independent_of_export_format(tmp_path, data, export_format):
    from seedline.models.training.onnx_import.network import read_external_network

    pixels = load_network_inputs(data)
    reference_path = write_network(tmp_path / "plain.onnx", data)
    network = read_external_network(write_network(tmp_path / "other.onnx", data, **export_format), SIZE)
    expected = open_session(reference_path.read_bytes()).run(None, {"crops": pixels})[0]
    assert network.session.run(None, {"pixels": pixels})[0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("upright", "tight", "bgr"), [(False, True, False), (True, True, True), (False, False, False)])
def test_crop_adapter_reproduces_training_image_framing(tmp_path, data, rng, upright, tight, bgr):
    from seedline.models.classifier import crop_seeds
    from seedline.models.training.graphs.editor import GraphEditor
    from seedline.models.training.onnx_import.crop_adapter import build_crop_graph, measure_seed_pose, select_framing
    from seedline.models.training.onnx_import.network import read_external_network
    from seedline.models.training.onnx_import.preprocessing import InputPreprocessing

    images = []
    for length, width in rng.integers((30, 10), (50, 22), (12, 2)).tolist():
        columns, rows = (round(1.4 * length), round(1.6 * width)) if tight else (70, 40)
        image = np.full((2 * rows + 1, 2 * columns + 1, 3), (160, 70, 20), np.uint8)
        cv2.ellipse(image, (columns, rows), (length, width), 0, 0, 360, (60, 170, 220), -1)
        images.append(image.swapaxes(0, 1).copy() if upright else image)
    network = read_external_network(write_network(tmp_path / "n.onnx", data), None)
    preprocessing = InputPreprocessing(bgr=bgr)
    scale_factors = np.array([preprocessing.compute_scale_factors(image, SIZE) for image in images])
    framing = select_framing(list(map(measure_seed_pose, images)), scale_factors, SIZE, 0.05, is_color=True)
    card = CropCard(method="", classes=CLASSES, crop=framing.crop, photo_mm_per_px=0.05, provenance={})
    editor = GraphEditor(build_crop_graph(network, preprocessing, framing))
    adapter = open_session(editor.serialize_graph(editor.nodes, {}, ["pixels"]))
    for image in images:
        adapted = adapter.run(None, {"crops": crop_seeds(image, card, None)[1]})[0][0].transpose(1, 2, 0)
        assert np.abs(adapted - preprocessing.resize_image(image, SIZE)[..., :: 1 if bgr else -1] / 255).mean() < 0.015


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
def test_imported_network_is_quantized_and_sorts_within_good_loss(command, tmp_path, data):
    network = write_network(
        tmp_path / "n.onnx", data, batch=1, channels_last=True, end="Softmax", opset=19, order=(2, 0, 1)
    )
    options = *TORCHVISION, "--classes", "wheat, Mouldy, vetch", "--mm-per-px", 0.05
    status, output = command("export", network, data, "--out", "m.model", *options)
    assert status == 0, output
    model = read_model(tmp_path / "m.model", CropCard)
    assert (model.card.classes, list(model.graphs)) == (("wheat", "Mouldy", "vetch"), [FLOAT_GRAPH])
    assert model.score_count == 4
    assert command("quantize", "m.model", data, "--out", "q.model", "--most-drift", 0.05)[0] == 0

    profile = make_belt_profile(simulation={"photos": data, "photo_mm_per_px": 0.05, "seconds": 1})
    summary = run_simulated_lot(
        profile, RECIPE.model_copy(update={"model": tmp_path / "q.model", "good_loss": 0.1})
    ).summary
    assert summary["off_types_ejected"] == pytest.approx(summary["expected_off_type_removal"], abs=0.2)
    assert summary["off_types_ejected"] > 0.5
    assert summary["good_lost"] < 0.2
    if find_spec("tensorrt_rtx_bindings"):
        import tensorrt_rtx_bindings

        graph = read_model(tmp_path / "q.model", CropCard).graphs[GPU_GRAPHS["fp16"]]
        assert build_plan(tensorrt_rtx_bindings, graph, model.card.crop.shape, b"").plan


@pytest.mark.parametrize(
    ("export_format", "options", "message"),
    [
        ({}, (), "with: --divisor 255 --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"),
        ({"order": (2, 0, 1)}, TORCHVISION, "--classes wheat,mouldy,vetch"),
        ({}, ("--classes", "a,b"), "it scores 3 classes, but 2 were given"),
        ({}, ("--classes", "wheat,vetch,oats"), "Give one directory for each class"),
        ({}, ("--mean", "0,5"), "--mean: give one number, or one for each"),
        ({}, ("--std", "0"), "--std: '0' is not valid"),
        ({}, ("--size", "64"), "the network takes images of 24x32, not 64x64"),
        ({"sides": "hw"}, (), "with --size"),
    ],
)
def test_invalid_options_are_reported_and_no_file_is_written(command, tmp_path, data, export_format, options, message):
    status, output = command(
        "export", write_network(tmp_path / "n.onnx", data, **export_format), data, "--out", "m", *options
    )
    assert (status, (tmp_path / "m").exists()) == (2, False)
    assert message in output


def test_size_dependent_network_requires_scale(command, tmp_path):
    import onnx

    for name, lengths in (("large", (40, 50)), ("small", (20, 28))):
        (tmp_path / "data" / name).mkdir(parents=True)
        for number, length in enumerate(range(*lengths)):
            image = np.zeros((96, 128, 3), np.uint8)
            cv2.ellipse(image, (64, 48), (length, length // 2), 0, 0, 360, (255, 255, 255), -1)
            cv2.imwrite(str(tmp_path / "data" / name / f"{number}.png"), image)
    network = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        by_area (float[n,3,24,32] pixels) => (float[n,1] odds) <float[3,1] w = {-20, -20, -20}, float[1] b = {9}> {
            means = GlobalAveragePool(pixels)
            flat = Flatten(means)
            odds = Gemm(flat, w, b)
        }""")
    onnx.save(network, tmp_path / "n.onnx")
    status, output = command("export", "n.onnx", "data", "--out", "m")
    assert (status, "depends on seed size" in output) == (2, True)
    assert command("export", "n.onnx", "data", "--out", "m", "--mm-per-px", 0.1, "--json", "x.json")[0] == 0
    assert json.loads((tmp_path / "x.json").read_text())["accuracy"]["their_crops"] == 1


@pytest.mark.parametrize("content", [b"", b"not a network", RECIPE.model.read_bytes()[:999]], ids=len)
def test_invalid_onnx_file_is_rejected(tmp_path, content):
    from seedline.models.training.onnx_import.network import read_external_network

    (tmp_path / "n.onnx").write_bytes(content)
    with pytest.raises(InputError, match="n.onnx: it cannot be read as an ONNX model"):
        read_external_network(tmp_path / "n.onnx", None)
