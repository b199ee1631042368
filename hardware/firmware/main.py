"""Runs the valve controller on an RP2040 with MicroPython. Copy it and valve_controller.py to the board."""

import gc

from machine import UART, WDT, Pin
from utime import ticks_us
from valve_controller import Board, RtuPort, ValveController

VALVE_PINS = range(2, 22)  # each switches a valve driver, and needs a pull-down resistor for when the board resets
FEEDER_PERMIT_PIN = 22  # to a relay in series with the feeder's supply
TX_PIN = 0  # to an RS-485 transceiver with automatic direction control
RX_PIN = 1
BAUD = 460_800
UNIT = 1
SILENCE_US = 10_000  # ends an incomplete frame; longer than a garbage collection, shorter than the host's timeout

_MIN_IDLE_FOR_GC_US = 5000


class Rp2040Board(Board):  # type: ignore[misc]
    """The pins and the clock of an RP2040."""

    def __init__(self) -> None:
        self._valve_pins = [Pin(number, Pin.OUT, value=0) for number in VALVE_PINS]
        self._feeder_permit_pin = Pin(FEEDER_PERMIT_PIN, Pin.OUT, value=0)
        self.read_ticks_us = ticks_us

    def set_valve(self, valve: int, on: bool) -> None:
        """Open or close one valve."""
        self._valve_pins[valve].value(on)

    def set_feeder_permit(self, on: bool) -> None:
        """Switch the feeder permit output."""
        self._feeder_permit_pin.value(on)


def main() -> None:
    """Serve Modbus RTU and switch the valves, indefinitely."""
    board = Rp2040Board()
    controller = ValveController(board, len(VALVE_PINS))
    port = RtuPort(controller, board, UNIT, SILENCE_US)
    uart = UART(0, BAUD, tx=Pin(TX_PIN), rx=Pin(RX_PIN), rxbuf=512)
    watchdog = WDT(timeout=100)  # if this loop hangs, the reset releases every pin
    buffer = bytearray(1)
    needs_gc = False
    while True:
        watchdog.feed()
        idle_us = controller.update_outputs()
        if uart.any() and uart.readinto(buffer):
            if reply := port.receive_byte(buffer[0]):
                uart.write(reply)
                needs_gc = True
        elif needs_gc and not 0 <= idle_us < _MIN_IDLE_FOR_GC_US:  # collect now, so that it cannot delay an edge
            gc.collect()
            needs_gc = False


if __name__ == "__main__":
    main()
