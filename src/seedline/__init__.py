"""Seedline sorts seeds with a camera, a quantized model and a row of air valves.

The names in `__all__` are the public API, which docs/api.md describes. The subpackages are internal. Each name is
imported on first use, so that `import seedline` and `seedline --help` load neither NumPy nor OpenCV.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "BeltInspectionProfile",
    "BeltProfile",
    "BeltRunResult",
    "BenchmarkResult",
    "CapturedImage",
    "Classifier",
    "DeviceError",
    "EvaluationResult",
    "FilePath",
    "GateRecord",
    "ImageSource",
    "InferenceError",
    "InputError",
    "LotFaultError",
    "LotReport",
    "LotResult",
    "LotSummary",
    "Model",
    "PluginCameraSettings",
    "PluginEjectorSettings",
    "Recipe",
    "RecordingError",
    "SeedPrediction",
    "SeedlineError",
    "SortResult",
    "TrayProfile",
    "TrayRunResult",
    "ValveOutputs",
    "classify_images",
    "evaluate_model",
    "list_lots",
    "load_model",
    "load_profile",
    "load_recipe",
    "read_gate_records",
    "read_lot_report",
    "read_order_warnings",
    "run_benchmark",
    "run_lot",
    "sort_recording",
    "train_model",
]

if TYPE_CHECKING:
    from seedline.api.classification import Classifier, classify_images, evaluate_model, load_model, train_model
    from seedline.api.configuration import load_profile, load_recipe
    from seedline.api.records import list_lots, read_gate_records, read_lot_report, read_order_warnings
    from seedline.api.sorting import run_lot, sort_recording
    from seedline.edge.records.reader import GateRecord, LotSummary
    from seedline.edge.settings.belt import BeltInspectionProfile, BeltProfile
    from seedline.edge.settings.cameras import PluginCameraSettings
    from seedline.edge.settings.devices import PluginEjectorSettings
    from seedline.edge.settings.recipe import Recipe
    from seedline.edge.settings.tray import TrayProfile
    from seedline.edge.settings.yaml_loader import FilePath
    from seedline.errors import SeedlineError
    from seedline.hardware.cameras.base import CapturedImage, ImageSource
    from seedline.hardware.ejectors.plugin import ValveOutputs
    from seedline.hardware.errors import DeviceError, RecordingError
    from seedline.models.classifier import SeedPrediction
    from seedline.models.errors import InferenceError, InputError
    from seedline.models.evaluation.results import EvaluationResult
    from seedline.models.model_file import Model
    from seedline.tools.bench.results import BenchmarkResult
    from seedline.tools.bench.runner import run_benchmark
    from seedline.tools.reports.lot_report import LotReport
    from seedline.tools.runners.live import LotFaultError, LotResult
    from seedline.tools.runners.run_summary import BeltRunResult, SortResult, TrayRunResult
else:  # hidden from type checkers, which would otherwise accept any misspelled name
    _NAMES_BY_MODULE = {
        "api.classification": ("Classifier", "classify_images", "evaluate_model", "load_model", "train_model"),
        "api.configuration": ("load_profile", "load_recipe"),
        "api.records": ("list_lots", "read_gate_records", "read_lot_report", "read_order_warnings"),
        "api.sorting": ("run_lot", "sort_recording"),
        "edge.records.reader": ("GateRecord", "LotSummary"),
        "edge.settings.belt": ("BeltInspectionProfile", "BeltProfile"),
        "edge.settings.cameras": ("PluginCameraSettings",),
        "edge.settings.devices": ("PluginEjectorSettings",),
        "edge.settings.recipe": ("Recipe",),
        "edge.settings.tray": ("TrayProfile",),
        "edge.settings.yaml_loader": ("FilePath",),
        "errors": ("SeedlineError",),
        "hardware.cameras.base": ("CapturedImage", "ImageSource"),
        "hardware.ejectors.plugin": ("ValveOutputs",),
        "hardware.errors": ("DeviceError", "RecordingError"),
        "models.classifier": ("SeedPrediction",),
        "models.errors": ("InferenceError", "InputError"),
        "models.evaluation.results": ("EvaluationResult",),
        "models.model_file": ("Model",),
        "tools.bench.results": ("BenchmarkResult",),
        "tools.bench.runner": ("run_benchmark",),
        "tools.reports.lot_report": ("LotReport",),
        "tools.runners.live": ("LotFaultError", "LotResult"),
        "tools.runners.run_summary": ("BeltRunResult", "SortResult", "TrayRunResult"),
    }

    def __getattr__(name: str) -> object:
        for module_name, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"seedline.{module_name}"), name)
        raise AttributeError(f"module 'seedline' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
