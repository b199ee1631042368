"""The recipe's model against MobileNetV3-small in FP32, on crops of the same size and one core of ONNX Runtime."""

import numpy as np

from benchmarks.comparison import SpeedComparison, compare_speed, make_timer
from benchmarks.mobilenet import export_mobilenet
from seedline import Recipe
from seedline.edge.belt.sorter_builder import read_belt_model
from seedline.models.runtimes.onnx_runtime import open_cpu_runtime, open_session

_BATCH_SIZE = 32
_CALL_COUNT = 20


def run_comparisons(recipe: Recipe, round_count: int) -> list[SpeedComparison]:
    """Compare the inference time per seed."""
    model = read_belt_model(recipe)
    crops = model.samples[np.arange(_BATCH_SIZE) % len(model.samples)]
    images = np.ascontiguousarray(crops[..., :3].transpose(0, 3, 1, 2), np.float32) / 255
    runtime = open_cpu_runtime(model)
    peer_session = open_session(export_mobilenet(*crops.shape[1:3], len(model.card.classes)))
    time_seedline = make_timer(lambda: runtime.compute_logits(crops), _CALL_COUNT, _BATCH_SIZE)
    time_peer = make_timer(lambda: peer_session.run(None, {"images": images}), _CALL_COUNT, _BATCH_SIZE)
    task = f"A seed by {model.card.method} in {runtime.name.rpartition(' ')[2]}"
    return [compare_speed(task, "MobileNetV3-small", time_seedline, time_peer, round_count)]
