"""A system-wide lock that ensures that only one process drives a machine or a link."""

import contextlib
import errno
import hashlib
import socket
from collections.abc import Iterator

from seedline.hardware.errors import DeviceError


class DeviceInUseError(DeviceError):
    """Another Seedline process holds the lock on the machine or the link."""


@contextlib.contextmanager
def acquire_process_lock(lock_name: str) -> Iterator[None]:
    """Hold the lock `lock_name` during the block, or raise `DeviceInUseError` if another process holds it.

    The lock is an abstract Unix socket, so it needs no disk, and the kernel releases it however the process ends.
    """
    with socket.socket(socket.AF_UNIX) as lock_socket:
        try:
            lock_socket.bind(_build_socket_address(lock_name))
            lock_socket.listen(0)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            raise DeviceInUseError(f"Another Seedline process is using {lock_name}. Stop that one first.") from None
        yield


def is_process_lock_held(lock_name: str) -> bool:
    """Return whether any process holds the lock `lock_name`, without acquiring it."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(_build_socket_address(lock_name)) != errno.ECONNREFUSED


def _build_socket_address(lock_name: str) -> bytes:
    return b"\0seedline-" + hashlib.sha256(lock_name.encode(errors="surrogateescape")).hexdigest().encode()
