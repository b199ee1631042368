import pytest

from seedline.edge.settings.devices import ValveSettings


@pytest.mark.parametrize("keys", [{"wired_to": {1: 2}}, {"delays_ms": [1]}, {"out_of_service": [8]}])
def test_invalid_per_lane_valve_settings_are_refused(keys):
    with pytest.raises(ValueError, match=next(iter(keys))):
        ValveSettings(valves=8, pitch_mm=4, distance_mm=100, **keys)
