"""Decoding of the next image in a background thread while the current one is processed."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from seedline.hardware.host.prefetch import prefetch_items
from seedline.models.arrays import ImageArray
from seedline.models.io.images import read_image


def prefetch_images(paths: Sequence[Path]) -> Iterator[ImageArray]:
    """Return an iterator over the decoded images at `paths`, which stays one image ahead of its consumer.

    Decoding starts at the call, not at the first iteration, so that it overlaps with loading the model.
    """
    return prefetch_items(map(read_image, paths), "image decoder", chunk_size=1, max_chunks=2, start_immediately=True)
