"""Simulated belt lines, recordings and images with known ground truth."""

import csv
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from seedline.edge.belt.factory import open_belt_machine
from seedline.edge.gateway.messages import MachineRequest
from seedline.edge.request_handler import RequestHandler
from seedline.edge.service import run_loop
from seedline.edge.settings.belt import BeltProfile
from seedline.edge.settings.recipe import Recipe
from seedline.edge.settings.yaml_loader import load_document
from seedline.edge.supervision.state_machine import AT_REST_STATES
from seedline.hardware.clock import VirtualClock
from seedline.hardware.sim.belt import synthetic_seeds
from seedline.tools.config_files import DEMO_RECIPE, use_temporary_records
from seedline.tools.runners.run_summary import summarize_belt_run

RECIPE = load_document(DEMO_RECIPE, Recipe)


def make_belt_profile(**changes):
    """Return the profile of a simulated belt, 48 mm wide and 3% slower than nominal, with `changes` by section."""
    sections = {
        "camera": {"driver": "simulated", "fps": 50, "across_px": 480, "along_px": 420},
        "belt": {"mm_per_px": 0.1, "speed_mm_s": 620},
        "ejector": {"driver": "simulated", "valves": 12, "pitch_mm": 4, "distance_mm": 240},
        "simulation": {"seconds": 2, "seeds_per_s": 100, "off_share": 0.2, "touching": 0, "slip": 0.002},
        "supervisor": {"spin_up_s": 0.1, "drain_s": 0.1},
        "records": {},
    }
    sections["simulation"] |= {"speed_mm_s": 600, "diverter": False}
    return BeltProfile.model_validate({name: keys | changes.get(name, {}) for name, keys in sections.items()})


@dataclass
class SimulatedRun:
    """The result of a simulated lot. `ground_truth` has a row per seed: x_mm, arrival_s, and 1 if it is good."""

    summary: dict
    verdicts: list
    pulses: list
    ground_truth: np.ndarray
    images: list

    def compute_position_errors_mm(self):
        """Return the distance from each true seed to the nearest reported one."""
        reported = np.array([(verdict.seed.x_mm, verdict.seed.arrival_s) for verdict in self.verdicts])
        offsets = (self.ground_truth[:, None, :2] - reported) * (1, self.summary["belt_speed_mm_s"])
        return np.linalg.norm(offsets, axis=2).min(axis=1)


class MachineHarness:
    """A complete machine on a simulated line, in virtual time."""

    def __init__(self, machine):
        self.machine = machine
        self.handler = RequestHandler(machine, print)
        self.clock = machine.devices.clock
        self.world = machine.devices.simulation.world
        self.faults = self.world.faults

    def send_request(self, action, value=None, requester="test"):
        return self.handler.handle_request(MachineRequest.parse_wire(action, value and str(value), requester))

    def run_for(self, seconds, until=lambda: False):
        """Run ticks for `seconds`, or until `until` returns True. Return the elapsed virtual time."""
        started_s = self.clock.get_time_s()
        while self.clock.get_time_s() < started_s + seconds and not until():
            self.machine.run_tick()
        return self.clock.get_time_s() - started_s

    @property
    def state(self):
        return self.machine.supervisor_state.state


@contextmanager
def open_belt_harness(profile, recipe=RECIPE):
    with ExitStack() as stack:
        if not profile.records.directory:
            profile = stack.enter_context(use_temporary_records(profile))
        yield MachineHarness(stack.enter_context(open_belt_machine(profile, recipe, VirtualClock(), print)))


def run_simulated_lot(profile, recipe=RECIPE, should_drop=lambda number: False):
    """Sort a simulated lot to its end. A frame is dropped if `should_drop` returns True for its number."""
    verdicts = []
    pulses = []
    images = []
    arrivals = []
    with open_belt_harness(profile, recipe) as harness:
        machine = harness.machine
        good_labels = harness.world.feeder.config.good_labels
        read_frame = machine.camera_monitor.read_frame
        process_frame = machine.sorter.process_frame

        def read_or_drop_frame(**options):
            frame = read_frame(**options)
            if frame:
                images.append(frame.pixels)
            return None if frame and should_drop(frame.number) else frame

        def process_and_record_frame(frame, **options):
            result = process_frame(frame, **options)
            verdicts.extend(result.verdicts)
            pulses.extend(result.pulses)
            return result

        machine.camera_monitor.read_frame = read_or_drop_frame
        machine.sorter.process_frame = process_and_record_frame
        harness.world.on_arrival = arrivals.append
        harness.send_request("start")
        run_loop(machine, None, harness.handler, lambda: harness.state in AT_REST_STATES)
    rows = [(arrival.seed.x_mm, arrival.time_s, arrival.seed.pose.label in good_labels) for arrival in arrivals]
    ground_truth = np.array(rows)
    return SimulatedRun(summarize_belt_run(machine).to_json(), verdicts, pulses, ground_truth, images)


@dataclass
class BeltRecording:
    path: Path
    ground_truth: np.ndarray


def record_simulated_lot(path, **changes):
    run = run_simulated_lot(make_belt_profile(**changes))
    np.save(path, np.stack(run.images))
    return BeltRecording(path, run.ground_truth - (0, run.summary["first_frame_monotonic_s"], 0))


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def make_background(color, shape=(200, 300), noise=1.5, seed=0):
    sensor_noise = np.random.default_rng(seed).normal(0, noise, (*shape, len(color)))
    return (sensor_noise + color).round().clip(0, 255).astype(np.uint8)


def draw_ellipses(image, ellipses, color=(90, 160, 210)):
    """Return `image` with antialiased `ellipses`, each given as (x, y, length, width, degrees)."""
    supersampled = np.zeros((image.shape[0] * 4, image.shape[1] * 4), np.uint8)
    for x, y, length, width, degrees in ellipses:
        cv2.ellipse(
            supersampled, ((4 * x - 0.5, 4 * y - 0.5), (4 * length - 1, 4 * width - 1), degrees), 255, cv2.FILLED
        )
    alpha = cv2.resize(supersampled, image.shape[1::-1], interpolation=cv2.INTER_AREA)[..., None] / 255
    return (image * (1 - alpha) + alpha * color[: image.shape[2]]).round().astype(np.uint8)


def render_seed_image(label, rng, background=(150, 80, 30), columns=1):
    """Return a BGR image of `columns` synthetic seeds in a row on a uniform background, at 0.05 mm per pixel."""
    image = make_background(background, (140, 260 * columns), seed=rng.integers(1000))
    for column in range(columns):
        seed = synthetic_seeds.render_seed(label, rng).pixels
        top = 70 - seed.shape[0] // 2
        left = 260 * column + 130 - seed.shape[1] // 2
        patch = image[top : top + seed.shape[0], left : left + seed.shape[1]]
        patch[:] = (patch * (1 - seed[..., 3:] / 255) + seed[..., :3]).clip(0, 255)
    return image
