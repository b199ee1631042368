"""The Unix socket through which `seedline control` reaches a running machine.

The socket is in the records directory, so only users with write access there can command the machine. A request is
one line of JSON, `[action, value]`, and the response is a `ControlResponse`.
"""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypedDict

from seedline.edge.gateway.messages import MachineReply, MachineRequest, MachineStatus
from seedline.edge.gateway.process import GatewayClient
from seedline.hardware.errors import DeviceError
from seedline.models.errors import InputError

_REPLY_TIMEOUT_S = 900  # loading a recipe may build a TensorRT engine


class AlarmJson(TypedDict):
    """An active alarm in `StatusJson`."""

    code: int
    title: str
    reaction: str
    cause: str
    detail: str
    remedy: str


class StatusJson(TypedDict):
    """A `MachineStatus` as `seedline control --json` and the console's API give it."""

    station: str
    state: str
    alarms: list[AlarmJson]
    lot: str | None
    recipe: str
    recipe_number: int
    runtime: str
    lot_seeds: dict[str, int]
    lot_blind_s: float
    seeds: dict[str, int]
    temperature_c: float | None
    seeds_per_s: float
    reject_share: float
    frames: int
    activity: str
    lanes: Sequence[tuple[float, float]]
    belt_mm_s: float
    feed_rate: float
    frames_dropped: int
    pulses_fired: int
    pulses_missed: int
    latency_ms: dict[str, float]
    correction: dict[str, object] | None
    correction_text: str | None
    state_number: int


class ControlResponse(TypedDict):
    """The control socket's response. `status` is None while the machine is closed."""

    done: bool
    text: str
    status: StatusJson | None


async def serve_control_socket(records_directory: Path, gateway: GatewayClient) -> object:
    """Start the server in `records_directory` and return it, or return None if the directory is not writable."""

    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ValueError, TypeError, ConnectionError):
            action, value = json.loads(await reader.readline())
            try:
                request = MachineRequest.parse_wire(str(action), str(value) if value else None, "command line")
            except InputError as error:
                reply = MachineReply(False, str(error))
            else:
                reply = await gateway.send_request(request)
            status = serialize_status(gateway.status) if gateway.status else None
            writer.write(json.dumps(ControlResponse(done=reply.done, text=reply.text, status=status)).encode())
            await writer.drain()

    with contextlib.suppress(OSError):  # a failing disk has its own alarm, and does not stop sorting
        records_directory.mkdir(parents=True, exist_ok=True)
        with _open_socket_address(records_directory) as address:
            server = await asyncio.start_unix_server(handle_connection, address)
            Path(address).chmod(0o660)
            return server
    return None


def send_control_request(records_directory: Path, action: str, value: str | None) -> ControlResponse:
    """Send one action to the machine and return its response. Raise DeviceError if it cannot be reached."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, _open_socket_address(records_directory) as address:
            connection.settimeout(_REPLY_TIMEOUT_S)
            connection.connect(address)
            connection.sendall(json.dumps([action, value]).encode() + b"\n")
            with connection.makefile("rb") as stream:
                response: ControlResponse = json.load(stream)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "no response"
        raise DeviceError(f"The machine cannot be reached through {records_directory}: {cause}.") from None
    return response


def serialize_status(status: MachineStatus) -> StatusJson:
    """Convert `status` to JSON data, with the alarms ordered by code."""
    alarms = [
        AlarmJson(
            code=alarm.code,
            title=alarm.title,
            reaction=alarm.reaction.value,
            cause=alarm.cause,
            detail=detail,
            remedy=alarm.remedy,
        )
        for alarm, detail in sorted(status.alarms.items(), key=lambda item: item[0].code)
    ]
    return {
        "station": status.station,
        "state": status.state.name.capitalize(),
        "alarms": alarms,
        "lot": status.lot,
        "recipe": status.recipe,
        "recipe_number": status.recipe_number,
        "runtime": status.runtime,
        "lot_seeds": status.lot_seed_counts,
        "lot_blind_s": status.lot_uninspected_s,
        "seeds": status.seed_counts,
        "temperature_c": status.temperature_c,
        "seeds_per_s": status.seeds_per_s,
        "reject_share": status.reject_fraction,
        "frames": status.frame_count,
        "activity": status.activity,
        "lanes": status.lanes,
        "belt_mm_s": status.belt_speed_mm_s,
        "feed_rate": status.feed_rate,
        "frames_dropped": status.frames_dropped,
        "pulses_fired": status.pulses_fired,
        "pulses_missed": status.pulses_missed,
        "latency_ms": status.latency_ms,
        "correction": correction.to_json() if (correction := status.correction) else None,
        "correction_text": correction.format_summary() if correction else None,
        "state_number": int(status.state),
    }


@contextlib.contextmanager
def _open_socket_address(directory: Path) -> Iterator[str]:
    """Yield the socket's path through a directory descriptor, because the path is limited to 107 bytes."""
    descriptor = os.open(directory, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/control.sock"
    finally:
        os.close(descriptor)
