"""A `seedline serve` process that tests command through its control socket."""

import signal
from contextlib import suppress

import cv2
import numpy as np
import yaml
from fake_modbus import DeviceServer, FakeIoModule, OutputRecorder, make_tcp_handler, wait_until

from seedline.edge.gateway.control_socket import send_control_request
from seedline.hardware.errors import DeviceError

FEEDER_COIL = 20
BELT_COIL = 21


class ServiceProcess:
    """A `seedline serve` process on a looping recording, with one fake module for the valves and the line I/O."""

    def __init__(self, seedline, write_config, recording):
        self.seedline = seedline
        self.outputs = OutputRecorder()
        self.process = None
        self.module = FakeIoModule(self.outputs)
        self.module.inputs = {0}
        self.server = DeviceServer(make_tcp_handler(self.module))
        self.machine, self.recipe = write_config(
            camera={"loop": True}, ejector={"port": self.server.port, "pulse_ms": 20}
        )
        cv2.imwrite(str(seedline.directory / "empty.png"), np.load(recording.path, mmap_mode="r")[0])
        self.update_profile(belt={"empty_image": "empty.png"})
        self.records_directory = seedline.directory / "machine-records"
        io = {
            "port": self.server.port,
            "timeout_ms": 1000,
            "feeder": FEEDER_COIL,
            "belt": BELT_COIL,
            "emergency_stop_ok": 0,
        }
        self.update_profile(io=io, supervisor={"spin_up_s": 0.1, "drain_s": 0.1, "recurring_faults": 50})

    def update_profile(self, **sections):
        profile = yaml.safe_load(self.machine.read_text())
        for name, keys in sections.items():
            profile[name] = profile.get(name, {}) | keys if isinstance(keys, dict) else keys
        self.machine.write_text(yaml.safe_dump(profile))

    def start_service(self):
        self.process = self.seedline.start_process("serve", self.machine, self.recipe)
        wait_until(lambda: self.get_status() or self.process.poll() is not None)
        assert self.process.poll() is None, self.process.stderr.read()

    def get_status(self):
        with suppress(DeviceError):
            return send_control_request(self.records_directory, "status", None)["status"]

    def start_sorting(self):
        assert send_control_request(self.records_directory, "start", None)["done"]
        wait_until(lambda: self.get_status()["lot_seeds"]["accepted"] > 0 and FEEDER_COIL in self.outputs.on)

    def stop_process(self, signal_number=signal.SIGTERM):
        self.process.send_signal(signal_number)
        return self.process.communicate(timeout=60)[1], self.process.returncode

    def close(self):
        if self.process and self.process.returncode is None:
            self.stop_process(signal.SIGKILL)
        self.server.close()
