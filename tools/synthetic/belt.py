"""`seedline draw --for belt`: training images of the demo's synthetic seeds."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from seedline.hardware.sim.belt import synthetic_seeds


def write_seed_images(directory: Path, count: int, rng: np.random.Generator) -> str:
    """Write `count` RGBA images into one subdirectory of `directory` per class, and return a summary line."""
    for label in synthetic_seeds.SEED_CLASSES:
        (directory / label).mkdir()
        for index in range(count):
            pixels = synthetic_seeds.render_seed(label, rng).pixels[..., [2, 1, 0, 3]]
            image = Image.frombytes("RGBa", pixels.shape[1::-1], pixels.tobytes()).convert("RGBA")
            ImageOps.expand(image, 8).save(directory / label / f"{index}.png", compress_level=1)
    class_count = len(synthetic_seeds.SEED_CLASSES)
    return f"Drew {count} seeds of each of {class_count} classes, at {synthetic_seeds.MM_PER_PX} mm a pixel."
