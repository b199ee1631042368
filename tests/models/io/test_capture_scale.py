import pytest

from seedline.models.errors import InputError
from seedline.models.io.capture_metadata import resolve_capture_scale, write_capture_scale


def test_conflicting_scale_for_captured_images_is_refused(tmp_path):
    write_capture_scale(tmp_path / "captured", 0.05)
    captured = tmp_path / "captured/1.png"
    unscaled = tmp_path / "plain/1.png"
    assert resolve_capture_scale([captured], None) == 0.05
    assert resolve_capture_scale([unscaled], None) is None
    assert resolve_capture_scale([captured, unscaled], 0.05) == 0.05
    with pytest.raises(InputError, match="captured at 0.05 mm a pixel, not 0.036"):
        resolve_capture_scale([captured, unscaled], 0.036)
    with pytest.raises(InputError, match="plain has no known scale"):
        resolve_capture_scale([captured, unscaled], None)
