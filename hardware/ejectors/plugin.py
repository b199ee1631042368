"""The interface of an ejector plugin, and its adapter to `OutputBank`."""

from collections.abc import Callable, Set
from contextlib import suppress
from typing import Protocol

from seedline.hardware.errors import wrap_plugin_error


class ValveOutputs(Protocol):
    """The connected device of an ejector plugin. No call may block for longer than the profile's `timeout_ms`."""

    def write_valves(self, open_valves: Set[int]) -> None:
        """Open the valves in `open_valves`, and close all others.

        Return only when the device has that state, and otherwise raise an exception without retrying. The current
        state is also repeated as a heartbeat.
        """

    def close(self) -> None:
        """Release the connection, and leave every valve closed."""


class PluginBank:
    """An `OutputBank` that connects to a plugin's device on first use, and again after each failure.

    It converts every exception of the plugin to `DeviceError`, so that the driver loop reports the fault, discards the
    queued pulses and closes the valves. The first write on every connection closes all valves.
    """

    def __init__(self, name: str, open_outputs: Callable[[], ValveOutputs]) -> None:
        self._name = name
        self._open_outputs = open_outputs
        self._outputs: ValveOutputs | None = None
        self._open_valves: Set[int] = frozenset()

    def reset_outputs(self) -> None:
        """Connect if necessary, and close every valve."""
        self.set_open_valves(frozenset())

    def close_all_valves(self) -> None:
        """Close every valve, and release the device, because this is the driver's last operation."""
        self.set_open_valves(frozenset())
        self._disconnect_device()

    def set_open_valves(self, open_valves: Set[int]) -> None:
        """Write the state of all valves."""
        self._open_valves = open_valves
        try:
            if self._outputs is None:
                self._outputs = self._open_outputs()
            self._outputs.write_valves(open_valves)
        except Exception as error:
            self._disconnect_device()
            raise wrap_plugin_error(self._name, error) from error

    def send_heartbeat(self) -> None:
        """Rewrite the current state."""
        self.set_open_valves(self._open_valves)

    def _disconnect_device(self) -> None:
        outputs = self._outputs
        self._outputs = None
        self._open_valves = frozenset()
        if outputs is not None:
            with suppress(Exception):  # the device may already be lost
                outputs.close()
