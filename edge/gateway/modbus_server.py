"""The Modbus TCP server for a PLC. docs/plant-links.md lists its registers."""

import logging

from pymodbus.constants import ExcCodes
from pymodbus.server import ModbusTcpServer
from pymodbus.simulator import DataType, SimData, SimDevice

from seedline.edge.gateway.actions import MachineAction
from seedline.edge.gateway.messages import PLC_REQUESTER, MachineRequest, MachineStatus
from seedline.edge.gateway.process import GatewayClient
from seedline.edge.settings.services import PlcSettings
from seedline.edge.supervision.state_machine import PackMlCommand
from seedline.hardware.errors import DeviceError

COMMAND_REGISTER = 100
RECIPE_REGISTER = 101
CLEAN_OUT_REGISTER = 102
_READ_FUNCTION_CODES = (3, 4)
_WRITE_FUNCTION_CODES = (6, 16)


def encode_registers(status: MachineStatus) -> list[int]:
    """Encode `status` as the status registers, starting at address 0."""
    codes = [alarm.code for alarm in status.alarms]
    seed_counts = status.lot_seed_counts
    alarm_bits = sum(1 << code for code in codes)
    counts = (
        sum(seed_counts.values()),
        seed_counts["accepted"],
        seed_counts["ejected"],
        seed_counts["missed"],
        round(1e3 * status.lot_uninspected_s),
    )
    rates = status.seeds_per_s, 1e4 * status.reject_fraction, status.belt_speed_mm_s, 100 * status.feed_rate
    return [
        int(status.state),
        status.frame_count & 0xFFFF,
        status.recipe_number,
        min(codes, default=0),
        *_encode_uint32(alarm_bits, *counts),
        *(min(round(rate), 0xFFFF) for rate in rates),
        *_encode_uint32(alarm_bits >> 32, alarm_bits >> 64, alarm_bits >> 96),
    ]


def _encode_uint32(*values: int) -> list[int]:
    """Encode the lowest 32 bits of each value as two registers, high word first."""
    return [value >> shift & 0xFFFF for value in values for shift in (16, 0)]


def _decode_request(address: int, value: int) -> MachineRequest | None:
    """Return the request that writing `value` to `address` stands for, or None if the write is invalid."""
    if address == COMMAND_REGISTER and value in list(PackMlCommand):
        return MachineRequest(MachineAction.PACKML_COMMAND, PackMlCommand(value), PLC_REQUESTER)
    if address == RECIPE_REGISTER:
        return MachineRequest(MachineAction.LOAD_LISTED_RECIPE, value, PLC_REQUESTER)
    if address == CLEAN_OUT_REGISTER and value == 1:
        return MachineRequest(MachineAction.CONFIRM_CLEAN_OUT, None, PLC_REQUESTER)
    return None


async def serve_plc(settings: PlcSettings, gateway: GatewayClient) -> object:
    """Start the Modbus server and return it. Raise DeviceError if it cannot listen."""

    async def handle_access(
        function_code: int,
        _start_address: int,
        address: int,
        _count: int,
        registers: list[int],
        written: list[int] | list[bool] | None,
    ) -> ExcCodes | None:
        if gateway.status is None:
            return ExcCodes.DEVICE_BUSY
        if function_code in _READ_FUNCTION_CODES:
            status_registers = encode_registers(gateway.status)
            registers[: len(status_registers)] = status_registers
            return None
        if not settings.writable or function_code not in _WRITE_FUNCTION_CODES:
            return ExcCodes.ILLEGAL_FUNCTION
        if not written or (written == [0] and address >= COMMAND_REGISTER):  # a PLC writes 0 between commands
            return None
        if address < COMMAND_REGISTER or len(written) != 1:
            return ExcCodes.ILLEGAL_ADDRESS
        request = _decode_request(address, written[0])
        return None if request and (await gateway.send_request(request)).done else ExcCodes.ILLEGAL_VALUE

    logging.getLogger("pymodbus").setLevel(logging.CRITICAL)
    block = SimData(0, count=CLEAN_OUT_REGISTER + 1, values=0, datatype=DataType.REGISTERS)
    server = ModbusTcpServer(
        SimDevice(id=0, simdata=[block], action=handle_access), address=(settings.host, settings.port)
    )
    try:
        await server.serve_forever(background=True)
    except (RuntimeError, OSError):
        raise DeviceError(
            f"The PLC server cannot listen on {settings.host}:{settings.port}. Check plc.host and plc.port."
        ) from None
    return server
