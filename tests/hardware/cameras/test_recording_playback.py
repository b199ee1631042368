from pathlib import Path

import cv2
import numpy as np
import pytest

from seedline.hardware.cameras.file import FileCamera
from seedline.hardware.cameras.recording import Recording
from seedline.hardware.clock import VirtualClock
from seedline.hardware.errors import RecordingError


@pytest.mark.parametrize(("dtype", "white"), [(np.float64, 1), (np.float64, 4095), (np.float32, 1), (np.int32, 10**6)])
def test_tiff_of_any_dtype_is_converted_to_8_bits(tmp_path: Path, dtype, white):
    pages = [np.full((16, 20), fraction * white, dtype) for fraction in (0.2, 1, 0.6)]
    cv2.imwritemulti(str(path := tmp_path / "recording.tif"), pages)
    assert np.array_equal(list(Recording(path).read_raw_frames()), np.array(pages)[..., None])
    assert [frame.max() for frame in Recording(path)] == [51, 255, 153]
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(RecordingError, match="truncated"):
        list(Recording(path))


def test_replayed_stack_is_mapped_once(tmp_path):
    np.save(path := tmp_path / "recording.npy", np.zeros((3, 8, 8), np.uint8))
    recording = Recording(path)
    assert np.shares_memory(next(iter(recording)), next(iter(recording)))


def test_file_camera_drops_frames_during_reader_stall():
    clock = VirtualClock()
    camera = FileCamera([np.full((8, 8, 1), n, np.uint8) for n in range(50)], clock, 100, loop=True)
    camera.read()
    clock.sleep_until(0.605)
    frame = camera.read()
    assert (frame.number, frame.exposed_s, frame.pixels[0, 0, 0]) == (53, 0.53, 3)
