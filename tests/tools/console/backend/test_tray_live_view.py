"""The console's image of a tray station's carrier."""

from tray_harness import open_tray_harness

from seedline.tools.console.backend.live_view import render_carrier


def test_carrier_image_marks_each_verdict(tmp_path):
    with open_tray_harness(tmp_path) as tray:
        labels = set()
        for _ in range(12):
            tray.run_for(0.4)
            image, boxes = render_carrier(tray.machine)
            labels |= {box.reject_label for box in boxes}
            assert all(right < image.shape[1] and bottom < image.shape[0] for (*_, right, bottom), _ in boxes)
    assert labels == {None, "dead", "damaged", "double"}
