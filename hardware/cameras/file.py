"""A camera that plays a recording, in real time or at full speed on a virtual clock."""

import itertools
from collections.abc import Iterable

import numpy as np

from seedline.hardware.cameras.base import Frame, FramePacer, Image
from seedline.hardware.clock import Clock
from seedline.hardware.host.prefetch import prefetch_items

_GRAYSCALE_TEST_FRAMES = 12


class FileCamera:
    """A `Camera` that delivers the images of `recording` at `fps`, decoded ahead by a background thread."""

    incomplete_count = 0  # a damaged recording raises an error instead

    def __init__(
        self, recording: Iterable[Image], clock: Clock, fps: float, delivery_delay_s: float = 0.0, *, loop: bool
    ) -> None:
        self._recording = recording
        self._pacer = FramePacer(clock, fps, delivery_delay_s)
        self._is_grayscale = all(map(_is_grayscale, itertools.islice(recording, _GRAYSCALE_TEST_FRAMES)))
        repetitions = itertools.repeat(recording) if loop else [recording]
        images = map(self._drop_duplicate_channels, itertools.chain.from_iterable(repetitions))
        self._prefetched = prefetch_items(images, "decoder")
        self._numbered_images = enumerate(self._prefetched)

    def capture_preview(self, count: int) -> list[Image]:
        """Return the first `count` images of the recording, without advancing the stream."""
        return [self._drop_duplicate_channels(image) for image in itertools.islice(self._recording, count)]

    def read(self) -> Frame | None:
        """Wait until the next frame is due and return it, or return None at the end of the recording."""
        # Decode before the pacer starts, so that the time to open the file does not delay frame 0.
        numbered_image = next(self._numbered_images, None)
        number, exposed_s = self._pacer.schedule_next_exposure()
        while numbered_image and numbered_image[0] < number:
            numbered_image = next(self._numbered_images, None)
        if numbered_image is None:
            return None
        self._pacer.wait_for_readout(exposed_s)
        return Frame(number, exposed_s, numbered_image[1])

    def close(self) -> None:
        """Stop the decoder thread."""
        self._prefetched.close()

    def _drop_duplicate_channels(self, image: Image) -> Image:
        """Keep one channel of a grayscale video, which decodes to three equal channels."""
        return np.ascontiguousarray(image[..., :1] if self._is_grayscale else image)


def _is_grayscale(image: Image) -> bool:
    sample = image[::3, ::3]
    return bool((sample == sample[..., :1]).all())
