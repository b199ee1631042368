"""Seedline's build code on NVIDIA's own parser and builder, which need no GPU in TensorRT-RTX."""

import cv2
import numpy as np
import pytest
from belt_harness import RECIPE, render_seed_image

from seedline.models.errors import InferenceError
from seedline.models.model_file import CPU_GRAPH, GPU_GRAPHS, CropCard, read_model
from seedline.models.runtimes.tensorrt.builder import build_plan
from seedline.models.training.configs import CompactConfig
from seedline.models.training.dataset import read_image_dataset

pytestmark = [pytest.mark.rtx, pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")]
DEMO_MODEL = read_model(RECIPE.model, CropCard)


@pytest.fixture(scope="module", params=["demo", "fixed-scale", "scale-free", "grayscale"])
def model(request, trt, tmp_path_factory):
    """A model from a few steps of the real training code. A graph's operators do not depend on its weights."""
    from seedline.models.training.methods.compact import train
    from seedline.models.training.nn.checkpoint import NO_CHECKPOINTS

    kind = request.param
    if kind == "demo":
        return DEMO_MODEL
    directory = tmp_path_factory.mktemp(kind)
    rng = np.random.default_rng(7)
    for label in ("wheat", "vetch"):
        (directory / label).mkdir()
        for index in range(2):
            image = render_seed_image(label, rng, (235, 235, 235), columns=3)
            cv2.imwrite(str(directory / label / f"{index}.png"), image[..., 1] if kind == "grayscale" else image)
    dataset = read_image_dataset([directory], lambda *_: None, None if kind == "scale-free" else 0.05)
    config = CompactConfig(initialization="scratch", effort=0.01, seed=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "_MIN_STEP_COUNT", 30)
        patch.setattr(train, "_check_convergence", lambda *_: None)
        model = train.train(dataset, config, lambda *_: None, NO_CHECKPOINTS)
    assert b"QuantizeLinear" in model.graphs[GPU_GRAPHS["int8"]]
    assert model.card.crop.is_color == (kind != "grayscale")
    assert (model.card.crop.mm_per_px is None) == (kind == "scale-free")
    return model


@pytest.mark.parametrize("precision", GPU_GRAPHS)
def test_every_model_kind_builds(trt, model, precision):
    assert build_plan(trt, model.graphs[GPU_GRAPHS[precision]], model.card.crop.shape, b"").plan


def test_build_succeeds_with_a_corrupt_timing_cache(trt):
    assert build_plan(trt, DEMO_MODEL.graphs[GPU_GRAPHS["int8"]], DEMO_MODEL.card.crop.shape, b"corrupt" * 50).plan


@pytest.mark.parametrize("graph", [DEMO_MODEL.graphs[CPU_GRAPH], b"not a graph"], ids=["asymmetric", "corrupt"])
def test_parse_error_includes_the_parser_message(trt, graph):
    with pytest.raises(InferenceError, match="could not read the model's graph: (?!no error was logged)"):
        build_plan(trt, graph, DEMO_MODEL.card.crop.shape, b"")


def test_build_error_includes_the_logged_cause(trt):
    with pytest.raises(InferenceError, match="could not build an engine: .*(?i:dimension)"):
        build_plan(trt, DEMO_MODEL.graphs[GPU_GRAPHS["fp16"]], (8, 8, 4), b"")


def test_methods_that_run_only_on_the_fake_exist_in_the_real_binding(trt):
    methods_by_class = {
        trt.Runtime: ["deserialize_cuda_engine"],
        trt.ICudaEngine: ["create_execution_context", "get_tensor_shape", "get_tensor_dtype"],
        trt.IExecutionContext: ["set_input_shape", "set_tensor_address", "execute_async_v3"],
    }
    assert all(hasattr(api_class, name) for api_class, names in methods_by_class.items() for name in names)
    assert (trt.nptype(trt.uint8), trt.nptype(trt.float32)) == (np.uint8, np.float32)
