"""An ultrasound sensor and a simulated oscilloscope above one stationary pocket."""

import socketserver
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest

from seedline.edge.settings.tray_sensors import UltrasoundSettings
from seedline.edge.tray.sensors.device_factory import create_simulated_infrared_camera, open_oscilloscope
from seedline.edge.tray.sensors.ultrasound import UltrasoundSensor
from seedline.hardware.clock import VirtualClock
from seedline.hardware.sim.tray.oscilloscope import SimulatedOscilloscope
from seedline.hardware.sim.tray.sensor_window import SensorFaultInjection, SimulatedTraySeed, StaticSensorWindow
from seedline.models.heat_damage.card import FusionCard
from seedline.models.model_file import read_model
from seedline.tools.config_files import DEMO_RECIPE

HEAT_MODEL = read_model(DEMO_RECIPE.with_name("heat.model"), FusionCard)
UNDAMAGED_SEED = SimulatedTraySeed(1, viable=True, damage=0)


@dataclass
class UltrasoundHarness:
    window: StaticSensorWindow
    clock: VirtualClock
    instrument: SimulatedOscilloscope
    resource: str = ""
    modify_reply: object = staticmethod(lambda reply: reply)

    def open_sensor(self, card=HEAT_MODEL.card, oscilloscope=(), **overrides):
        settings = UltrasoundSettings(
            **{"at": 1, "camera": {"driver": "simulated"}} | overrides,
            oscilloscope=None if oscilloscope is None else {"driver": "simulated"} | dict(oscilloscope),
        )
        arguments = settings, self.window, self.clock, np.random.default_rng(3)
        sensor = UltrasoundSensor(
            settings,
            card,
            lambda: create_simulated_infrared_camera(*arguments),
            lambda: open_oscilloscope(*arguments),
            self.clock,
        )
        sensor.open()
        return sensor

    def measure_pocket(self, sensor):
        """Run a measurement as the station does, with the laser on only while the sensor requests it."""
        measurement = sensor.measure_pockets([True])
        self.laser_requests = []
        try:
            while True:
                self.window.laser_on = next(measurement)
                self.laser_requests.append(self.window.laser_on)
        except StopIteration as stop:
            return stop.value[0]


def create_harness(rng):
    window = StaticSensorWindow([(UNDAMAGED_SEED,)], SensorFaultInjection(), laser_on=False)
    clock = VirtualClock()
    return UltrasoundHarness(window, clock, SimulatedOscilloscope(window, clock, rng, 20))


@contextmanager
def serve_oscilloscope(harness):
    """Serve the harness's oscilloscope on a loopback socket, and yield the harness."""

    class ScpiHandler(socketserver.StreamRequestHandler):
        def handle(self):
            for line in self.rfile:
                self.wfile.write(harness.modify_reply(harness.instrument.handle_message(line)))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), ScpiHandler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        harness.resource = f"TCPIP::127.0.0.1::{server.server_address[1]}::SOCKET"
        try:
            yield harness
        finally:
            server.shutdown()


@pytest.fixture
def harness(rng):
    return create_harness(rng)
