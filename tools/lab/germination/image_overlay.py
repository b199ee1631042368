"""Drawing of each seed's germination state on an image."""

from collections.abc import Sequence

import cv2
import numpy as np

from seedline.models.arrays import Array, ImageArray
from seedline.models.germination.detection.boxes import compute_box_centres, compute_box_sizes

GERMINATED_BGR = (110, 200, 0)
UNGERMINATED_BGR = (200, 60, 235)
FLAGGED_BGR = (0, 200, 255)
TEXT_BGR = (255, 255, 255)
_TEXT_BACKGROUND_BGR = (35, 40, 31)
_FONT = cv2.FONT_HERSHEY_SIMPLEX
_MIN_SIDE_PX = 1000  # a smaller image is enlarged, so that its markers are legible


def draw_seed_markers(
    image: ImageArray, boxes: Array, germinated: Array, flagged: Array, *, max_side_px: int, labels: Sequence[str] = ()
) -> ImageArray:
    """Return a resized copy of `image` with a rectangle around each germinated seed and an ellipse around the others.

    The shapes differ so that the state does not depend on colour alone. `flagged` seeds are drawn in yellow.
    """
    zoom = np.clip(max(image.shape), _MIN_SIDE_PX, max_side_px) / max(image.shape)
    output = _resize_to_bgr(image, zoom)
    scaled_boxes = (boxes * zoom).round().astype(int)
    line_px = max(round(max(output.shape) / 900), 2)
    for box, is_germinated, is_flagged in zip(scaled_boxes, germinated, flagged, strict=True):
        if is_germinated:
            cv2.rectangle(output, box[:2], box[2:], FLAGGED_BGR if is_flagged else GERMINATED_BGR, line_px)
        else:
            ellipse = compute_box_centres(box[None])[0].tolist(), (1.1 * compute_box_sizes(box[None])[0]).tolist(), 0
            cv2.ellipse(output, ellipse, FLAGGED_BGR if is_flagged else UNGERMINATED_BGR, line_px, cv2.LINE_AA)
    for box, label in zip(scaled_boxes, labels, strict=False):
        (width, height), _ = cv2.getTextSize(label, _FONT, 0.5, 1)
        left = int(box[0])
        bottom = max(int(box[1]) - 2, height + 5)
        cv2.rectangle(output, (left, bottom - height - 5), (left + width + 3, bottom), _TEXT_BACKGROUND_BGR, cv2.FILLED)
        cv2.putText(output, label, (left + 2, bottom - 3), _FONT, 0.5, TEXT_BGR, 1, cv2.LINE_AA)
    return output


def add_caption(image: ImageArray, parts: Sequence[tuple[str, tuple[int, int, int]]]) -> ImageArray:
    """Return `image` with one line of text below it, made of (text, BGR colour) `parts`."""
    scale = image.shape[1] / 1700
    caption = np.full((round(56 * scale) + 1, image.shape[1], 3), _TEXT_BACKGROUND_BGR, np.uint8)
    thickness = max(round(1.6 * scale), 1)
    left = 20 * scale
    for text, colour in parts:
        cv2.putText(caption, text, (round(left), round(38 * scale)), _FONT, 0.9 * scale, colour, thickness, cv2.LINE_AA)
        left += cv2.getTextSize(text, _FONT, 0.9 * scale, thickness)[0][0] + 36 * scale
    return np.vstack([image, caption])


def encode_jpeg(image: ImageArray) -> bytes:
    """Encode `image` as a JPEG of quality 85."""
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()


def _resize_to_bgr(image: ImageArray, zoom: float) -> ImageArray:
    size = [max(round(side * zoom), 1) for side in image.shape[1::-1]]
    resized = cv2.resize(image, size, interpolation=cv2.INTER_AREA if zoom < 0.5 else cv2.INTER_LINEAR)
    return cv2.cvtColor(resized, cv2.COLOR_GRAY2BGR) if resized.ndim == 2 else resized
