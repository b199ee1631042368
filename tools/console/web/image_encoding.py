"""Encoding of snapshots and figures as data URLs."""

import base64

import cv2

from seedline.calibration.technician import EncodedFigure
from seedline.tools.console.messages import BeltSnapshot, TraySnapshot

_JPEG_QUALITY = 80


def serialize_snapshot(snapshot: BeltSnapshot | TraySnapshot) -> dict[str, object]:
    """Return the JPEG image and the verdict boxes of `snapshot` as JSON data.

    The page draws the boxes itself, so they are sharp at any size and a class name can be in any script.
    """
    jpeg = cv2.imencode(".jpg", snapshot.pixels, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1]
    height_px, width_px = snapshot.shape[:2]
    boxes = [box.to_json() for box in snapshot.boxes]
    return {"picture": _encode_data_url("image/jpeg", jpeg.tobytes()), "size": [width_px, height_px], "marks": boxes}


def encode_figure_url(figure: EncodedFigure) -> str:
    """Return `figure` as a data URL."""
    return _encode_data_url(figure.media_type, figure.data)


def _encode_data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
