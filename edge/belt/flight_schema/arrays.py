"""Arrays inside `flight.json`."""

import base64
import io

import numpy as np

from seedline.models.arrays import Array


def encode_array(array: Array) -> str:
    """Return the `.npy` encoding of `array`, in Base64."""
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return base64.b64encode(buffer.getvalue()).decode()


def decode_array(text: str) -> Array:
    """Return the array that `encode_array` encoded as `text`."""
    array: Array = np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False)
    return array
