"""The ultrasound sensor, in virtual time."""

import numpy as np
import pytest
from ultrasound_harness import HEAT_MODEL, UNDAMAGED_SEED, create_harness, serve_oscilloscope

from seedline.edge.tray.sensors.base import InvalidMeasurementError, MeasurementFailure
from seedline.hardware.errors import DeviceError
from seedline.hardware.sim.tray.sensor_window import SimulatedTraySeed
from seedline.models.decision import compute_accept_log_odds, compute_thresholds
from seedline.models.errors import InputError
from seedline.models.runtimes.onnx_runtime import open_cpu_runtime


@pytest.fixture
def harness(rng):
    return create_harness(rng)


@pytest.fixture
def tcp_harness(harness):
    with serve_oscilloscope(harness):
        yield harness


def test_ten_shots_over_tcp_take_ten_laser_pulses(tcp_harness):
    reading = tcp_harness.measure_pocket(
        tcp_harness.open_sensor(oscilloscope={"driver": "visa", "resource": tcp_harness.resource})
    )
    assert (
        HEAT_MODEL.card.classes[open_cpu_runtime(HEAT_MODEL).compute_logits(reading.model_input[None]).argmax()]
        == "sound"
    )
    assert tcp_harness.clock.get_time_s() == pytest.approx(10 / 20, abs=0.01)
    assert tcp_harness.laser_requests[-1] is False


def test_undamaged_kernels_pass_and_damaged_kernels_fail(harness):
    sensor = harness.open_sensor()
    thresholds = compute_thresholds(HEAT_MODEL.held_out, [HEAT_MODEL.card.classes.index("sound")], 0.02)
    samples = []
    for number in range(24):
        harness.window.contents = [(SimulatedTraySeed(number, True, 3 * (number % 2)),)]
        samples.append(harness.measure_pocket(sensor).model_input)
    passed = (
        compute_accept_log_odds(
            open_cpu_runtime(HEAT_MODEL).compute_logits(np.stack(samples)), thresholds.accepted_mask
        )
        >= thresholds.min_score
    )
    assert passed[::2].sum() >= 11
    assert not passed[1::2].any()


@pytest.mark.parametrize("card", [HEAT_MODEL.card, HEAT_MODEL.card.model_copy(update={"image": None})])
@pytest.mark.parametrize(
    ("pocket", "failure"),
    [((), MeasurementFailure.EMPTY), ((UNDAMAGED_SEED, UNDAMAGED_SEED._replace(number=2)), MeasurementFailure.DOUBLE)],
)
def test_laser_stays_off_for_empty_or_double_pocket(harness, card, pocket, failure):
    harness.window.contents = [pocket]
    assert harness.measure_pocket(harness.open_sensor(card)) is failure
    assert not any(harness.laser_requests)


def test_image_only_model_needs_no_oscilloscope(harness):
    sensor = harness.open_sensor(HEAT_MODEL.card.model_copy(update={"trace": None}), oscilloscope=None)
    assert len(harness.measure_pocket(sensor).model_input) == HEAT_MODEL.samples.shape[1] - 11
    assert not any(harness.laser_requests)


def test_missed_trigger_is_retried_on_next_pulse(harness):
    harness.window.faults.frame_loss_fraction = 0.3
    assert harness.measure_pocket(harness.open_sensor()).thumbnail.shape == (64, 64, 3)
    assert harness.clock.get_time_s() > 11 / 20


@pytest.mark.parametrize(
    ("fault", "value", "message"),
    [
        ("frame_loss_fraction", 1.0, "no trigger for 250 ms"),
        ("laser_power", 8.0, "clipped"),
        ("coupling", 0.0, "No echo"),
        ("coupling", 0.02, "No echo"),
    ],
)
def test_invalid_measurement_reports_cause(harness, fault, value, message):
    setattr(harness.window.faults, fault, value)
    with pytest.raises(InvalidMeasurementError, match=message):
        harness.measure_pocket(harness.open_sensor())


def test_echo_far_below_training_amplitude_is_invalid(harness):
    card = HEAT_MODEL.card.model_copy(
        update={"trace": HEAT_MODEL.card.trace.model_copy(update={"min_peak_to_peak_v": 5})}
    )
    with pytest.raises(InvalidMeasurementError, match="far below the weakest"):
        harness.measure_pocket(harness.open_sensor(card))


def test_band_above_nyquist_limit_is_rejected(harness):
    undersampled_card = HEAT_MODEL.card.model_copy(
        update={"trace": HEAT_MODEL.card.trace.model_copy(update={"sample_rate_hz": 8e6})}
    )
    with pytest.raises(InputError, match="high band .3 MHz to 5 MHz. goes above the Nyquist limit of 4 MHz"):
        harness.open_sensor(undersampled_card)
    with pytest.raises(DeviceError, match="1,000 samples at 1 MHz, so the low band.*Nyquist"):
        harness.measure_pocket(
            harness.open_sensor(oscilloscope={"commands": [":TIMebase:RANGe 1e-3", ":CHANnel1:RANGe 8"]})
        )
