"""A controller that times valve pulses itself. docs/timed-controller.md defines its registers.

The module has no imports and accesses no pin, so the same file runs on the board and in the simulator.
"""

IDENTITY = 0x5D01  # identifies the register map and its version
STATUS_ADDRESS = 0x0000
ARM_ADDRESS = 0x0010
BATCH_ADDRESS = 0x0100
STATUS_SIZE = 10
MAX_BATCH_SIZE = 30

DISARMED = 0
ARMED = 1
TRIPPED = 2

TICKS_PERIOD = 1 << 30  # the clock counts microseconds and wraps at this value, as MicroPython's does
LENGTH_UNIT_US = 10
MAX_LEAD_TIME_US = 30_000_000
QUEUE_SIZE = 512

_READ_REGISTERS = 3
_WRITE_COILS = 15
_WRITE_REGISTERS = 16
_ILLEGAL_FUNCTION = 1
_ILLEGAL_ADDRESS = 2
_ILLEGAL_VALUE = 3


def compute_elapsed_ticks(start: int, end: int) -> int:
    """Return the signed number of microseconds from `start` to `end`, also across a wrap of the clock."""
    return ((end - start + TICKS_PERIOD // 2) & (TICKS_PERIOD - 1)) - TICKS_PERIOD // 2


class Board:
    """The hardware interface that the controller needs."""

    def read_ticks_us(self) -> int:
        """Return the clock, in microseconds modulo `TICKS_PERIOD`."""
        raise NotImplementedError

    def set_valve(self, valve: int, on: bool) -> None:
        """Open or close one valve."""
        raise NotImplementedError

    def set_feeder_permit(self, on: bool) -> None:
        """Switch the feeder permit output."""
        raise NotImplementedError


class ValveController:
    """The register map, the pulse queue and the watchdog. It starts disarmed, with every output off."""

    def __init__(self, board: Board, valve_count: int) -> None:
        self._board = board
        self._valve_count = valve_count
        self._queue: list[tuple[int, int, int]] = []  # opening ticks, length and valve; the next to open is last
        self._open_valves: dict[int, tuple[int, int]] = {}  # the opening and closing ticks of each open valve
        self._state = DISARMED
        self._session = 0
        self._watchdog_us = 0
        self._max_on_us = 0
        self._last_batch_ticks = 0
        self._reset_counters()
        for valve in range(valve_count):
            board.set_valve(valve, False)
        board.set_feeder_permit(False)

    def update_outputs(self) -> int:
        """Switch the outputs that are due. Return the microseconds until the next event, or -1 if not armed."""
        if self._state != ARMED:
            return -1
        now = self._board.read_ticks_us()
        wait_us = self._watchdog_us - compute_elapsed_ticks(self._last_batch_ticks, now)
        if wait_us <= 0:
            self._enter_safe_state(TRIPPED)
            return -1
        queue = self._queue
        while queue and compute_elapsed_ticks(queue[-1][0], now) >= 0:
            self._start_pulse(now, *queue.pop())
        if queue:
            wait_us = min(wait_us, compute_elapsed_ticks(now, queue[-1][0]))
        for valve in list(self._open_valves) if self._open_valves else ():  # an idle loop must not allocate
            remaining_us = compute_elapsed_ticks(now, self._open_valves[valve][1])
            if remaining_us > 0:
                wait_us = min(wait_us, remaining_us)
            else:
                self._board.set_valve(valve, False)
                del self._open_valves[valve]
        return wait_us

    def handle_request(self, request: bytes) -> bytes:
        """Execute a Modbus request and return the reply. Both are without unit ID and checksum."""
        function = request[0]
        if function not in (_READ_REGISTERS, _WRITE_REGISTERS):
            return bytes((function | 0x80, _ILLEGAL_FUNCTION))
        self.update_outputs()  # an expired watchdog must trip before this request can reset it
        header = [request[offset] << 8 | request[offset + 1] for offset in (1, 3) if offset + 1 < len(request)]
        if len(header) < 2 or len(request) != (5 if function == _READ_REGISTERS else 6 + 2 * header[1]):
            return bytes((function | 0x80, _ILLEGAL_VALUE))
        address, count = header
        if function == _READ_REGISTERS and 0 < count <= STATUS_SIZE - address:
            return bytes((_READ_REGISTERS, 2 * count)) + self._encode_status()[2 * address : 2 * (address + count)]
        if function == _READ_REGISTERS or address not in (ARM_ADDRESS, BATCH_ADDRESS):
            return bytes((function | 0x80, _ILLEGAL_ADDRESS))
        values = [request[offset] << 8 | request[offset + 1] for offset in range(6, len(request), 2)]
        is_valid = self._handle_arm_block(values) if address == ARM_ADDRESS else self._handle_batch_block(values)
        return request[:5] if is_valid else bytes((function | 0x80, _ILLEGAL_VALUE))

    def _encode_status(self) -> bytes:
        now = self._board.read_ticks_us()
        words = [IDENTITY, self._valve_count, self._state, self._session, now >> 16, now]
        words += [self._sequence, self._fired_count, self._late_count, self._refused_count]
        return bytes([word >> shift & 0xFF for word in words for shift in (8, 0)])

    def _reset_counters(self) -> None:
        self._sequence = 0
        self._fired_count = 0
        self._late_count = 0
        self._refused_count = 0

    def _handle_arm_block(self, values: list[int]) -> bool:
        if len(values) != 3:
            return False
        session, watchdog_ms, max_on_ms = values
        if session and not (watchdog_ms and max_on_ms):
            return False
        if session == 0:
            self._enter_safe_state(DISARMED)
        elif session != self._session:  # a repeated request must not rearm a session that has ended
            self._enter_safe_state(DISARMED)
            self._session = session
            self._watchdog_us = 1000 * watchdog_ms
            self._max_on_us = 1000 * max_on_ms
            self._reset_counters()
            self._last_batch_ticks = self._board.read_ticks_us()
            self._state = ARMED
            self._board.set_feeder_permit(True)
        return True

    def _enter_safe_state(self, state: int) -> None:
        self._board.set_feeder_permit(False)
        for valve in self._open_valves:
            self._board.set_valve(valve, False)
        self._open_valves = {}
        self._queue = []
        self._state = state

    def _handle_batch_block(self, values: list[int]) -> bool:
        if len(values) < 3 or len(values) != 3 + 4 * values[2]:
            return False
        session = values[0]
        sequence = values[1]
        if self._state != ARMED or session != self._session or not 0 < (sequence - self._sequence) & 0xFFFF < 0x8000:
            return True  # a stale or repeated batch is acknowledged and ignored
        self._sequence = sequence
        self._last_batch_ticks = self._board.read_ticks_us()
        for offset in range(3, len(values), 4):
            valve = values[offset]
            open_ticks = (values[offset + 1] & 0x3FFF) << 16 | values[offset + 2]
            lead_time_us = compute_elapsed_ticks(self._last_batch_ticks, open_ticks)
            queue = self._queue
            if valve >= self._valve_count or lead_time_us > MAX_LEAD_TIME_US or len(queue) >= QUEUE_SIZE:
                self._refused_count += 1
                continue
            index = 0
            while index < len(queue) and compute_elapsed_ticks(open_ticks, queue[index][0]) > 0:
                index += 1
            queue.insert(index, (open_ticks, values[offset + 3] * LENGTH_UNIT_US, valve))
            if self.update_outputs() < 0:  # a long batch must not delay the edges that become due during it
                break
        return True

    def _start_pulse(self, now: int, open_ticks: int, length_us: int, valve: int) -> None:
        if compute_elapsed_ticks(open_ticks, now) > length_us // 2:  # the seed has passed
            self._late_count += 1
            return
        self._fired_count += 1
        start_ticks, close_ticks = self._open_valves.get(valve, (now, now))
        on_us = max(
            compute_elapsed_ticks(start_ticks, close_ticks), compute_elapsed_ticks(start_ticks, open_ticks) + length_us
        )
        self._open_valves[valve] = (start_ticks, (start_ticks + min(on_us, self._max_on_us)) & (TICKS_PERIOD - 1))
        self._board.set_valve(valve, True)


def update_crc16(crc: int, byte: int) -> int:
    """Return the Modbus CRC-16 `crc` after one more `byte`."""
    crc ^= byte
    for _ in range(8):
        crc = crc >> 1 ^ 0xA001 if crc & 1 else crc >> 1
    return crc


class RtuPort:
    """Modbus RTU framing for a controller. It processes one byte per call, so that it never delays an edge for long."""

    def __init__(self, controller: ValveController, board: Board, unit: int, silence_us: int) -> None:
        self._controller = controller
        self._board = board
        self._unit = unit
        self._silence_us = silence_us
        self._crc_table = [update_crc16(0, byte) for byte in range(256)]
        self._frame = bytearray()
        self._crc = 0xFFFF
        self._last_byte_ticks = 0

    def receive_byte(self, byte: int) -> bytes:
        """Process one received byte. Return the reply if it completes a valid request, and otherwise empty bytes."""
        if not 0 <= compute_elapsed_ticks(self._last_byte_ticks, self._board.read_ticks_us()) < self._silence_us:
            self._start_frame()
        frame = self._frame
        reply = b""
        if len(frame) < 256:
            frame.append(byte)
            self._crc = self._crc >> 8 ^ self._crc_table[(self._crc ^ byte) & 0xFF]
        if len(frame) >= 8:
            expected_length = 9 + frame[6] if frame[1] == _WRITE_COILS or frame[1] == _WRITE_REGISTERS else 8
            if len(frame) == expected_length and self._crc == 0:
                self._start_frame()
                if frame[0] == self._unit:
                    reply = self._append_crc(bytes((self._unit,)) + self._controller.handle_request(bytes(frame[1:-2])))
        self._last_byte_ticks = self._board.read_ticks_us()
        return reply

    def _start_frame(self) -> None:
        self._frame = bytearray()
        self._crc = 0xFFFF

    def _append_crc(self, message: bytes) -> bytes:
        crc = 0xFFFF
        for byte in message:
            crc = crc >> 8 ^ self._crc_table[(crc ^ byte) & 0xFF]
        return message + bytes((crc & 0xFF, crc >> 8))
