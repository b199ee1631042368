"""The console's listening socket and token. Both are validated before the machine is opened."""

import contextlib
import ipaddress
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from seedline.edge.settings.services import ServiceSettings
from seedline.hardware.errors import DeviceError

DEFAULT_PORT = 8410
_MIN_TOKEN_LENGTH = 16
_SIGN_IN_REMEDY = "Make one with `openssl rand -hex 16 > token`, and set console.token_file."


@dataclass(frozen=True, slots=True)
class ConsoleListener:
    """A bound socket with the console's access settings. It is pickled into the gateway process."""

    server_socket: socket.socket
    token: str | None = field(repr=False)
    host_names: list[str]
    profile_path: Path

    @property
    def url(self) -> str:
        """The address to open in a browser."""
        host, port = self.server_socket.getsockname()[:2]
        if ipaddress.ip_address(host).is_unspecified:
            host = socket.gethostname()
        return f"http://{f'[{host}]' if ':' in host else host}:{port}/"


@contextlib.contextmanager
def open_listener(profile: ServiceSettings) -> Iterator[ConsoleListener]:
    """Bind the socket that `profile.console` describes. An address other than loopback requires a token."""
    settings = profile.console
    token = _read_token(profile)
    try:
        family, *_, address = socket.getaddrinfo(settings.host, 0, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        raise profile.make_error("console.host", f"'{settings.host}' is not an address of this computer.") from None
    host = str(address[0])
    if not token and not ipaddress.ip_address(host).is_loopback:
        raise profile.make_error(
            "console.host", f"other computers can reach {host}, so it needs a token. {_SIGN_IN_REMEDY}"
        )
    with _open_server_socket(host, settings.port, family) as server_socket:
        yield ConsoleListener(server_socket, token, [settings.host, *settings.names], profile.path)


def _open_server_socket(host: str, port: int | None, family: socket.AddressFamily) -> socket.socket:
    if port is None:
        with contextlib.suppress(OSError):  # a second machine on this computer must still start
            return socket.create_server((host, DEFAULT_PORT), family=family)
    try:
        return socket.create_server((host, port or 0), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise DeviceError(
            f"The console cannot listen on {host}:{port or 0}: {cause}. Check console.host and console.port."
        ) from None


def _read_token(profile: ServiceSettings) -> str | None:
    if (path := profile.console.token_file) is None:
        return None
    try:
        token = path.read_text("utf-8-sig", "replace").strip()
    except OSError as error:
        raise profile.make_error("console.token_file", f"{path}: {error.strerror}.") from None
    if len(token) < _MIN_TOKEN_LENGTH:
        raise profile.make_error(
            "console.token_file", f"a token has at least {_MIN_TOKEN_LENGTH} characters. {_SIGN_IN_REMEDY}"
        )
    return token
