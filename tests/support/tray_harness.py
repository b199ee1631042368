"""A simulated tray station in virtual time, with error-free sensors and models, so any error is the station's."""

from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
from belt_harness import MachineHarness

from seedline.edge.records.writer import RecordWriter
from seedline.edge.request_handler import RequestHandler
from seedline.edge.settings.recipe import Recipe
from seedline.edge.settings.tray import TrayProfile
from seedline.edge.supervision.state_machine import AT_REST_STATES
from seedline.edge.tray.classifiers import SensorClassifier, TrayClassifiers
from seedline.edge.tray.factory import open_tray_devices
from seedline.edge.tray.machine import TrayMachine
from seedline.edge.tray.sensors.base import InvalidMeasurementError, MeasurementFailure, SensorReading
from seedline.hardware.clock import VirtualClock
from seedline.hardware.errors import DeviceError
from seedline.hardware.sim.tray.world import TraySensorWindow
from seedline.models.model_file import ModelCard, make_held_out_dtype

CLASSES = {"speckle": ("dead", "viable"), "ultrasound": ("damaged", "sound")}
RECIPE = Recipe(model="speckle.model", accept="viable", also={"model": "ultrasound.model", "accept": "sound"})
SHOT_DURATION_S = 0.03


def build_tray_profile(directory, **overrides):
    simulated = {"driver": "simulated"}
    sections = {
        "carrier": simulated | {"gate_at": 9, "step_ms": 30, "gate_ms": 20, "fall_ms": 20, "patience_s": 0.3},
        "speckle": {"at": 2, "rows": 2, "columns": 2, "settle_s": 0.04, "camera": simulated | {"fps": 30}},
        "ultrasound": {"at": 7, "settle_s": 0.02, "camera": simulated},
        "simulation": {"seeds": None, "empty_share": 0.1, "double_share": 0.1},
        "supervisor": {"recurring_faults": 1000},
        "records": {"folder": directory},
    }
    return TrayProfile.model_validate({name: keys | overrides.get(name, {}) for name, keys in sections.items()})


def build_held_out(good_scores, bad_scores):
    rows = np.zeros(len(good_scores) + len(bad_scores), make_held_out_dtype(2))
    rows["label"][: len(good_scores)] = 1
    rows["source"] = np.arange(len(rows))
    rows["area_mm2"] = np.nan
    rows["logits"][:, 1] = np.concatenate([good_scores, bad_scores])
    return rows


class IdentityRuntime:
    name = "identity"

    def compute_logits(self, samples):
        return samples

    def close(self):
        pass


def build_classifier(sensor_name, scores=None):
    card = ModelCard(kind=sensor_name, method="ground-truth", classes=CLASSES[sensor_name], provenance={})
    return SensorClassifier(
        f"{sensor_name}.model", "0" * 64, card, build_held_out(*scores or ([9] * 50, [-9] * 50)), [1], IdentityRuntime()
    )


class GroundTruthSensor:
    """Reads the simulated ground truth while its laser is on, and records which seeds it has measured."""

    def __init__(self, name, window, clock, measured_seeds):
        self.name = name
        self.window = window
        self.clock = clock
        self.measured_seeds = measured_seeds

    def open(self):
        if self.window.faults.unplugged:
            raise DeviceError("The ground-truth sensor is unplugged.")

    def measure_pockets(self, pocket_mask):
        pockets = self.window.get_pockets()
        for _ in range(3):
            yield True
            self.clock.sleep_until(self.clock.get_time_s() + SHOT_DURATION_S)
            self.open()
            if not self.window.is_laser_on(self.clock.get_time_s()) or self.window.faults.laser_power < 1:
                raise InvalidMeasurementError("The laser is off or too weak.")
        yield False
        return [self._read_pocket(pocket) for pocket in pockets]

    def _read_pocket(self, pocket):
        if len(pocket) != 1:
            return MeasurementFailure.DOUBLE if pocket else MeasurementFailure.EMPTY
        (seed,) = pocket
        is_good = seed.viable if self.name == "speckle" else not seed.damage
        self.measured_seeds.add((self.name, seed.number))
        stored_record = np.array([seed.number]) if self.name == "speckle" else None
        return SensorReading(
            np.array([0, 9 if is_good else -9], np.float32), np.zeros((8, 8, 3), np.uint8), stored_record
        )

    def close(self):
        pass


class TrayHarness(MachineHarness):
    """A simulated station whose world persists when its machine is killed and restarted."""

    def __init__(self, profile):
        self.profile = profile
        self.clock = VirtualClock()
        self.world = None
        self._stack = ExitStack()
        self.measured = set()
        self.discharged = []
        self.accepted = []
        self.start_machine()
        self.faults = self.world.faults
        self.world.on_discharge = self._record_discharge

    def create_sensor(self, name, card):
        settings = self.profile.sensors[name]
        return GroundTruthSensor(
            name, TraySensorWindow(self.world, name, settings.at, settings.pocket_count), self.clock, self.measured
        )

    def start_machine(self):
        devices = self._stack.enter_context(open_tray_devices(self.profile, self.clock, self.world))
        self.world = devices.world
        record_writer = self._stack.enter_context(
            closing(RecordWriter(self.profile.records_directory, self.profile.records))
        )
        with patch(
            "seedline.edge.tray.machine.load_classifiers",
            return_value=TrayClassifiers({name: build_classifier(name) for name in CLASSES}),
        ):
            self.machine = TrayMachine(
                self.profile, RECIPE, replace(devices, sensor_factory=self), record_writer, print
            )
        self.handler = RequestHandler(self.machine, print)

    def kill_machine(self):
        """Simulate a crash: nothing more is recorded, and the link switches the outputs off."""
        self._stack.close()
        self.machine.lot_recorder.record_interval = lambda counts: None
        self.machine.close()

    def close(self):
        self.machine.close()
        self._stack.close()

    def stop_and_drain(self):
        assert self.send_request("stop").done
        self.run_for(30, until=lambda: self.state in AT_REST_STATES)
        assert self.state in AT_REST_STATES

    def set_faults(self, **faults):
        self.world.process_due_events()
        for name, value in faults.items():
            setattr(self.faults, name, value)

    def inject_uncommanded_step(self):
        self.world.process_due_events()
        self.world._begin_step(self.clock.get_time_s())  # noqa: SLF001

    @property
    def active_lasers(self):
        self.world.process_due_events()
        return [name for name, on in self.world.coils.items() if on and name.endswith("laser")]

    def is_good_pocket(self, pocket):
        return len(pocket) == 1 and pocket[0].viable and not pocket[0].damage

    def list_false_accepts(self):
        return [
            pocket
            for pocket in self.accepted
            if not (self.is_good_pocket(pocket) and all((name, pocket[0].number) in self.measured for name in CLASSES))
        ]

    def _record_discharge(self, pocket, accepted):
        self.discharged.append(pocket)
        if accepted:
            self.accepted.append(pocket)


@contextmanager
def open_tray_harness(directory, **overrides):
    with closing(TrayHarness(build_tray_profile(directory, **overrides))) as tray:
        tray.send_request("lot", "peas")
        assert tray.send_request("start").done
        yield tray
