"""The board's two files under real MicroPython, with fakes for its pins and its UART."""

import os
import shutil
import signal
import subprocess
import sys
import tty
from pathlib import Path

import pytest
from fake_modbus import wait_until

from seedline.hardware import firmware

MICROPYTHON = shutil.which("micropython")
pytestmark = pytest.mark.skipif(not MICROPYTHON and not os.environ.get("CI"), reason="needs micropython")

FIRMWARE_DIRECTORY = Path(firmware.__file__).parent
VALVE_PIN = "5"  # of valve 3
FEEDER_PERMIT_PIN = "22"
WATCHDOG_MS = 400

# The board logs "pin level ticks" for each edge, and "rx 0 ticks" for each received byte.
BOARD_SCRIPT = """
import select, sys, time

class machine:
    class Pin:
        OUT = 1
        def __init__(self, number, mode=None, value=0):
            self.number = number
            self.level = value
        def value(self, level):
            if level != self.level:
                self.level = level
                print(self.number, int(level), time.ticks_us(), file=sys.stderr)

    class UART:
        def __init__(self, *_, **settings):
            self.poller = select.poll()
            self.poller.register(sys.stdin, select.POLLIN)
        def any(self):
            return bool(self.poller.poll(1))
        def readinto(self, buffer):
            print("rx", 0, time.ticks_us(), file=sys.stderr)
            return sys.stdin.buffer.readinto(buffer)
        def write(self, reply):
            sys.stdout.buffer.write(reply)

    class WDT:
        def __init__(self, timeout):
            pass
        def feed(self):
            pass

class utime:
    @staticmethod
    def ticks_us():
        return time.ticks_us() & 0x3FFFFFFF

sys.modules["machine"] = machine
sys.modules["utime"] = utime
import main
main.SILENCE_US = 300_000  # this board shares its CPU with other processes
main.main()
"""

HOST_SCRIPT = """
import sys, time
from seedline.edge.devices.link_factory import open_links
from seedline.edge.settings.belt import BeltProfile
from seedline.hardware.clock import MonotonicClock
from seedline.hardware.ejectors.ejector import Pulse

if __name__ == "__main__":
    keys = dict(driver="modbus-timed", transport="rtu", device=sys.argv[1], baud=460800, timeout_ms=2000)
    keys |= dict(valves=20, pitch_mm=4, distance_mm=100, watchdog_ms=sys.argv[2], max_on_ms=650)
    camera = dict(driver="file", path="none", fps=1)
    profile = BeltProfile(camera=camera, belt=dict(mm_per_px=1, speed_mm_s=1), ejector=keys)
    with open_links(profile, MonotonicClock()) as (ejector, _):
        while True:
            ejector.schedule_pulses([Pulse(3, time.monotonic() + 0.2, time.monotonic() + 0.8)])
            time.sleep(1)
            ejector.poll_missed_pulses()
"""


def test_firmware_fires_pulses_and_enters_safe_state_when_the_host_is_killed(tmp_path):
    log_path = tmp_path / "board.log"
    master, slave = os.openpty()
    tty.setraw(slave)
    (tmp_path / "host.py").write_text(HOST_SCRIPT)

    def read_events():
        *complete_lines, _partial_line = log_path.read_text().split("\n")
        return [line.split() for line in complete_lines if line.count(" ") == 2]

    def read_levels():
        return {pin: level for pin, level, _ in read_events()}

    def are_both_outputs(level):
        levels = read_levels()
        return levels.get(VALVE_PIN) == levels.get(FEEDER_PERMIT_PIN) == level

    with log_path.open("w") as log:
        board = subprocess.Popen(
            [MICROPYTHON, "-c", BOARD_SCRIPT],
            cwd=FIRMWARE_DIRECTORY,
            stdin=master,
            stdout=master,
            stderr=log,
        )
    host = subprocess.Popen(
        [sys.executable, tmp_path / "host.py", os.ttyname(slave), str(WATCHDOG_MS)], start_new_session=True
    )
    try:
        wait_until(lambda: are_both_outputs("1") or host.poll() or board.poll())
        assert (host.poll(), board.poll()) == (None, None), log_path.read_text()[-500:]
        os.killpg(host.pid, signal.SIGKILL)  # the link process too, so that only the watchdog can disarm the board
        wait_until(lambda: are_both_outputs("0"))
        safe_events = read_events()
        safe_ticks = int(safe_events[-1][2])
        # Bytes that are not Modbus make the board log its clock, which proves that its loop ran for 0.5 s more.
        wait_until(lambda: (int(read_events()[-1][2]) - safe_ticks) % 2**30 > 500_000, lambda: os.write(slave, b"\xff"))
        assert {pin for pin, _, _ in read_events()[len(safe_events) :]} == {"rx"}
        assert read_levels() == {"rx": "0", VALVE_PIN: "0", FEEDER_PERMIT_PIN: "0"}
    finally:
        for process in (host, board):
            process.kill()
            process.wait()
        os.close(master)
        os.close(slave)
