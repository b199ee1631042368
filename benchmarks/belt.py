"""`seedline sort` against the baseline script, on a synthetic recording of the dense line. Both may use every core."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np

from benchmarks.baseline_sorter import sort_frames
from benchmarks.comparison import SpeedComparison, compare_speed
from benchmarks.line_profile import FPS, build_dense_line
from benchmarks.mobilenet import export_mobilenet
from seedline import Recipe
from seedline.edge.belt.sorter_builder import read_belt_model
from seedline.models.runtimes.onnx_runtime import open_cpu_runtime
from seedline.tools.bench.belt.synthetic_frames import FrameRenderer, SyntheticFrames, build_seed_sprites

FRAME_COUNT = 200
_MAX_COUNT_DIFFERENCE = 0.1  # between the numbers of seeds that the two sorters classify


def run_comparisons(recipe: Recipe, round_count: int) -> list[SpeedComparison]:
    """Compare the time per frame."""
    return [compare_sorting_speed(recipe, round_count)[0]]


def compare_sorting_speed(recipe: Recipe, round_count: int) -> tuple[SpeedComparison, int]:
    """Return the times per frame, and the number of seeds that Seedline found in the FRAME_COUNT frames."""
    model = read_belt_model(recipe)
    line = build_dense_line(model.card.crop.mm_per_px)
    labels = open_cpu_runtime(model).compute_logits(model.samples).argmax(axis=1)
    is_good = np.isin(labels, recipe.find_accepted_indices(model.card.classes, recipe.model.name))
    renderer = FrameRenderer(line.geometry, line.speed_mm_s, FPS, build_seed_sprites(model, is_good, line.geometry))
    frames = renderer.render_frames(line.seeds_per_s)
    background = SyntheticFrames.from_empty_belt(line.geometry, line.speed_mm_s, FPS).render_frame(0)
    peer_graph = export_mobilenet(*model.card.crop.shape[:2], len(model.card.classes))
    seed_counts: dict[str, int] = {}

    def time_seedline() -> float:
        command = [sys.executable, "-m", "seedline", "sort", "machine.yaml", str(recipe.path.resolve())]
        outputs = ["--seeds", "seeds.csv", "--pulses", "pulses.csv", "--json", "sort.json"]
        subprocess.run([*command, *outputs], cwd=directory, check=True, stdout=subprocess.DEVNULL)  # noqa: S603
        result = json.loads((directory / "sort.json").read_text("utf-8"))
        seed_counts["Seedline"] = result["seeds"]
        return float(result["frames_s"]) / FRAME_COUNT

    def time_peer() -> float:
        stack = np.load(directory / "frames.npy", mmap_mode="r")
        travel_px = line.speed_mm_s / FPS / line.mm_per_px
        elapsed_s, seed_counts["the script"] = sort_frames(stack, background, peer_graph, travel_px)
        return elapsed_s / FRAME_COUNT

    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        _save_frames(frames, directory / "frames.npy")
        cv2.imwrite(str(directory / "background.png"), background)
        line.write_profile(
            directory / "machine.yaml",
            camera={"driver": "file", "path": "frames.npy"},
            belt={"empty_image": "background.png"},
        )
        task = f"A frame at {frames.seeds_per_s:,.0f} seeds a second"
        comparison = compare_speed(task, "OpenCV and MobileNetV3", time_seedline, time_peer, round_count)
    if min(seed_counts.values()) < (1 - _MAX_COUNT_DIFFERENCE) * max(seed_counts.values()):
        raise SystemExit(f"The two sorters did not do the same work. Seeds classified: {seed_counts}.")
    return comparison, seed_counts["Seedline"]


def _save_frames(frames: SyntheticFrames, path: Path) -> None:
    stack = np.lib.format.open_memmap(path, "w+", np.uint8, (FRAME_COUNT, *frames.geometry.shape))
    for frame_index in range(FRAME_COUNT):
        stack[frame_index] = frames.render_frame(frame_index)
    stack.flush()
