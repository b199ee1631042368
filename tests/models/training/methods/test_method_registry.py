import inspect
from importlib import import_module

import pytest
from lab_fixtures import write_class_directories

from seedline.models.errors import InputError
from seedline.models.training.configs import HybridConfig
from seedline.models.training.methods.registry import TRAINING_METHODS, train_model
from seedline.tools.cli.training.dispatch import TrainingMethodName


def test_registry_lists_same_methods_as_command_line():
    assert list(TRAINING_METHODS) == [name.value for name in TrainingMethodName]


@pytest.mark.training
@pytest.mark.parametrize("method", TRAINING_METHODS.values(), ids=TRAINING_METHODS)
def test_method_has_standard_signature_and_default_config(method):
    module = import_module(method.module_name, "seedline.models.training.methods")
    assert len(inspect.signature(module.train).parameters) == 4
    assert method.config_type().seed == 0


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("yolo", {}, "'yolo' is not a training method. Use one of: compact"),
        ("compact", {"efort": 2}, "efort: .* The options of CompactConfig are"),
        ("compact", {"mm_per_px": 0}, "mm_per_px: .*greater than 0"),
        ("compact", {"good_only": True, "initialization": "scratch"}, "needs ImageNet features"),
        (HybridConfig(), {"classifier": "rf"}, "cannot run RF"),
    ],
)
def test_invalid_method_or_option_raises_input_error(method, options, message):
    with pytest.raises(InputError, match=message):
        train_model("unused", method, **options)


@pytest.mark.training
def test_failed_training_writes_no_model(tmp_path):
    data = write_class_directories(tmp_path / "data", 2)
    with pytest.raises(InputError, match="no class 'oats'"):
        train_model(str(data), "hybrid", variety="oats", output_path=str(tmp_path / "m.model"))
    assert list(tmp_path.iterdir()) == [data]
