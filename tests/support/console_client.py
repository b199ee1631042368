"""A small simulated machine under `seedline serve`, and a client for its console."""

import contextlib
import http.client
import json
import signal
import sqlite3
import time
from typing import NamedTuple
from urllib.parse import urlsplit

import cv2
import numpy as np
import yaml
from fake_modbus import DeviceServer, FakeIoModule, OutputRecorder, make_tcp_handler, wait_until

from seedline.edge.records.database import open_for_reading
from seedline.models.errors import InputError
from seedline.tools.config_files import DEMO_RECIPE

TIMEOUT_S = 120
FEEDER_COIL = 20
BELT_COIL = 21
EMERGENCY_STOP_OK_INPUT = 0
COMMAND_HEADERS = {"Content-Type": "application/json", "X-Seedline": "1"}
WHEAT_RECIPE = {"model": str(DEMO_RECIPE.with_name("wheat.model")), "accept": ["wheat"], "good_loss": 0.01}


def write_profile_and_recipe(directory, **changes):
    """Write a simulated machine with `changes` by section, where None removes a key. Return both paths.

    The belt is slow and the valves are far downstream, so that a busy computer still meets every deadline.
    """
    sections = {
        "camera": {"driver": "simulated", "fps": 15, "across_px": 480, "along_px": 360},
        "belt": {"mm_per_px": 0.1, "speed_mm_s": 150},
        "ejector": {"driver": "simulated", "valves": 12, "pitch_mm": 4, "distance_mm": 160, "pulse_ms": 10},
        "simulation": {"seconds": None, "seeds_per_s": 30, "off_share": 0.2, "touching": 0, "diverter": False},
        "supervisor": {"spin_up_s": 0.1, "drain_s": 0.1, "recurring_faults": 1000},
        "console": {"port": 0},
    }
    for name, keys in changes.items():
        is_section = isinstance(keys, dict)
        sections[name] = sections.get(name, {}) | keys if is_section else keys
        if is_section:
            sections[name] = {key: value for key, value in sections[name].items() if keys.get(key, 0) is not None}
    machine = directory / "machine.yaml"
    recipe = directory / "wheat.yaml"
    machine.write_text(yaml.safe_dump(sections))
    recipe.write_text(yaml.safe_dump(WHEAT_RECIPE))
    return machine, recipe


@contextlib.contextmanager
def open_wired_machine(write_config):
    """Yield a profile that loops a recording, with one fake module for the valves and the line I/O."""
    module = FakeIoModule(outputs := OutputRecorder())
    module.inputs = {EMERGENCY_STOP_OK_INPUT}
    with contextlib.closing(DeviceServer(make_tcp_handler(module))) as server:
        ejector = {"port": server.port, "pulse_ms": 20}
        machine, recipe = write_config(camera={"loop": True}, belt={"empty_image": "empty.png"}, ejector=ejector)
        frames = np.load(yaml.safe_load(machine.read_text())["camera"]["path"], mmap_mode="r")
        cv2.imwrite(str(machine.with_name("empty.png")), frames[0])
        io = {
            "port": server.port,
            "timeout_ms": 1000,
            "feeder": FEEDER_COIL,
            "belt": BELT_COIL,
            "emergency_stop_ok": EMERGENCY_STOP_OK_INPUT,
        }
        extra_sections = {"io": io, "supervisor": {"spin_up_s": 0.1, "drain_s": 0.1, "recurring_faults": 1000}}
        machine.write_text(machine.read_text() + yaml.safe_dump(extra_sections | {"console": {"port": 0}}))
        yield machine, recipe, module, outputs


def poll_until_truthy(get_value):
    """Call `get_value` until it returns a truthy value, and return that value."""
    value = None

    def poll_once():
        nonlocal value
        value = get_value()
        if not value:
            time.sleep(0.05)
        return value

    wait_until(poll_once)
    return value


class HttpResponse(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class ConsoleClient:
    def __init__(self, process, machine):
        self.process = process
        self.machine = machine
        self.url = next((line.split()[-1] for line in process.stdout if line.startswith("The console is at")), None)
        assert self.url, process.stderr.read()
        self.port = urlsplit(self.url).port

    def send_request(self, path, payload=None, headers=None):
        if headers is None:
            headers = {} if payload is None else COMMAND_HEADERS
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_S)) as connection:
            body = payload if payload is None or isinstance(payload, bytes) else json.dumps(payload)
            connection.request("GET" if payload is None else "POST", path, body, headers)
            response = connection.getresponse()
            return HttpResponse(response.status, response.headers, response.read())

    def get_json(self, path):
        response = self.send_request(f"/api/{path}")
        assert response.status == 200, response.body
        return response.json

    def send_command(self, action, value=""):
        return self.send_request("/api/command", {"action": action, "value": value}).json

    def execute_command(self, action, value=""):
        reply = self.send_command(action, value)
        assert reply["done"], reply["text"]

    def wait_for_status(self, predicate=lambda status: True):
        return poll_until_truthy(
            lambda: (status := self.get_json("state").get("status")) and predicate(status) and status
        )

    def wait_until_unavailable(self, kind):
        return poll_until_truthy(
            lambda: (
                (unavailable := self.get_json("state").get("absence")) and unavailable["kind"] == kind and unavailable
            )
        )

    def wait_for_task_field(self, field):
        """Wait until the service task has a `question` or an `ending`, and return it."""
        return poll_until_truthy(lambda: (self.get_json("service/task") or {}).get(field))

    def query_records(self, query):
        """Return the rows of `query`, or none if the machine has not created its records yet."""
        directory = self.machine.with_name("machine-records")
        with (
            contextlib.suppress(InputError, sqlite3.OperationalError),
            contextlib.closing(open_for_reading(directory)) as database,
        ):
            return database.execute(query).fetchall()
        return []

    def read_changes(self):
        return [text for (text,) in self.query_records("SELECT text FROM events WHERE kind = 'change' ORDER BY rowid")]

    def stop_server(self):
        self.process.send_signal(signal.SIGTERM)
        _, errors = self.process.communicate(timeout=TIMEOUT_S)
        assert (self.process.returncode, "Traceback" in errors) == (0, False), errors


@contextlib.contextmanager
def serve_console(seedline, machine, *arguments, command="serve"):
    with seedline.start_process(command, *filter(None, [machine]), *arguments) as process:
        try:
            client = ConsoleClient(process, machine)
            yield client
            if process.poll() is None:
                client.stop_server()
        finally:
            process.kill()
