"""systemd service notifications (sd_notify). They have no effect outside systemd."""

import contextlib
import os
import socket


def send_notification(message: str) -> None:
    """Send `message` to `NOTIFY_SOCKET` without blocking, and ignore any error."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
            notify_socket.setblocking(False)
            notify_socket.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)


def extend_timeout() -> None:
    """Extend systemd's timeout to 15 minutes, because building a TensorRT engine can take several."""
    send_notification("EXTEND_TIMEOUT_USEC=900000000")
