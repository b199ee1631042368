import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seedline.edge.belt.pipeline.geometry import CameraGeometry
from seedline.models.segmentation.blobs import BLOB_DTYPE


@given(
    st.sampled_from(["down", "up", "left", "right"]),
    st.floats(-0.12, 0.12),
    st.floats(-5, 5),
    st.floats(0, 30),
    st.floats(0, 30),
)
def test_projection_and_blob_location_are_inverse(direction, distortion, skew_deg, x_mm, along_mm):
    geometry = CameraGeometry((320, 400, 3), direction, 0.1, distortion, skew_deg, 1.5)
    blob = np.zeros(1, BLOB_DTYPE)
    blob["x"], blob["y"] = geometry.project_to_pixel(x_mm, along_mm)
    assert np.ravel(geometry.locate_blobs(blob)[:2]) == pytest.approx((x_mm, along_mm), abs=0.002)
