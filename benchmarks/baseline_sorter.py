"""A minimal belt sorter, written with OpenCV and ONNX Runtime and without Seedline.

It is given the belt's travel per frame, and classifies each seed while it is in a band of that length, so it needs no
tracker. It does not split touching seeds, and it plans no valve pulses.
"""

import time
from collections.abc import Iterable

import cv2
import numpy as np
import onnxruntime

_MIN_CONTRAST = 30
_MIN_AREA_PX = 150


def sort_frames(
    frames: Iterable[np.ndarray], background: np.ndarray, graph: bytes, travel_px: float
) -> tuple[float, int]:
    """Return the seconds from the first frame to the last verdict, and the number of classified seeds."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # spinning would slow OpenCV's threads
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    row_count, column_count = session.get_inputs()[0].shape[2:]
    session.run(None, {"images": np.zeros((32, 3, row_count, column_count), np.float32)})
    band_top_px = (len(background) - travel_px) / 2
    labels = []
    started_s = time.perf_counter()
    for frame in frames:
        is_belt = cv2.inRange(cv2.absdiff(frame, background), (0, 0, 0), (_MIN_CONTRAST,) * 3)
        crops = []
        for contour in cv2.findContours(cv2.bitwise_not(is_belt), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
            (x, y), (width, height), angle = cv2.minAreaRect(contour)
            if width * height > _MIN_AREA_PX and 0 <= y - band_top_px < travel_px:
                transform = cv2.getRotationMatrix2D((x, y), angle + 90 if height > width else angle, 1)
                transform[:, 2] += column_count / 2 - x, row_count / 2 - y
                crops.append(cv2.warpAffine(frame, transform, (column_count, row_count)))
        if crops:
            images = np.ascontiguousarray(np.transpose(crops, (0, 3, 1, 2)), np.float32) / 255
            labels += session.run(None, {"images": images})[0].argmax(axis=1).tolist()
    return time.perf_counter() - started_s, len(labels)
