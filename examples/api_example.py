"""Classify an image and sort a simulated line from Python. Run it in an empty directory: it writes its files there."""

from importlib.resources import files
from pathlib import Path

import cv2
import numpy as np

import seedline

MACHINE = """
camera: {driver: simulated, fps: 100, across_px: 960, along_px: 540}
belt: {mm_per_px: 0.1, speed_mm_s: 1500}
ejector: {driver: simulated, valves: 24, pitch_mm: 4, distance_mm: 140}
simulation: {seconds: 2, seeds_per_s: 300}
"""
RECIPE = """
model: wheat.model
accept: [wheat]
good_loss: 0.02
"""


def main() -> None:
    Path("wheat.model").write_bytes(files("seedline").joinpath("tools/demo/wheat.model").read_bytes())
    Path("machine.yaml").write_text(MACHINE, "utf-8")
    Path("recipe.yaml").write_text(RECIPE, "utf-8")

    model = seedline.load_model("wheat.model")
    print("Classes:", ", ".join(model.card.classes))

    image = np.full((300, 400, 3), (150, 80, 30), np.uint8)  # a blue belt, in BGR
    cv2.rectangle(image, (150, 110), (250, 190), (40, 40, 220), cv2.FILLED)  # a piece of red plastic
    for seed in seedline.classify_images(model, [image]):
        print(f"Object at ({seed.x_px:.0f}, {seed.y_px:.0f}):", "unknown" if seed.is_unknown else seed.label)

    result = seedline.sort_recording("machine.yaml", "recipe.yaml", seeds_path="seeds.csv")
    print(f"Offline: {result.seed_count} seeds, {result.rejected_count} rejected")

    lot = seedline.run_lot("machine.yaml", "recipe.yaml")
    report = seedline.read_lot_report("machine.yaml", lot.lot)
    print(f"Live: {report.statistics.lot.seen} seeds, {report.statistics.lot.ejected} ejected")
    Path("report.html").write_text(report.to_html(), "utf-8")


if __name__ == "__main__":  # required, because run_lot starts child processes that import this module
    main()
