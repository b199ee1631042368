"""Valves that are switched by writing 0 or 1 to one file each, as Linux's sysfs GPIO and LED interfaces are."""

import os
from collections.abc import Set
from contextlib import ExitStack

from pydantic import model_validator

import seedline


class GpioEjectorSettings(seedline.PluginEjectorSettings):
    """The profile keys of the `gpio-files` ejector."""

    value_files: list[seedline.FilePath]

    @model_validator(mode="after")
    def _check_file_count(self) -> "GpioEjectorSettings":
        if len(self.value_files) != self.valves:
            raise ValueError(f"`value_files` must list {self.valves} files, one for each valve")
        return self

    @property
    def link_name(self) -> str:
        """The first value file, so that machines on different GPIO lines can run on one computer."""
        return str(self.value_files[0].resolve())

    def open_outputs(self) -> seedline.ValveOutputs:
        """Open the value files."""
        return GpioOutputs(self)


class GpioOutputs:
    """The open value files. A write to one of them does not block, so `timeout_ms` is not needed."""

    def __init__(self, settings: GpioEjectorSettings) -> None:
        self._descriptors: list[int] = []
        with ExitStack() as stack:
            for path in settings.value_files:
                self._descriptors.append(os.open(path, os.O_WRONLY | os.O_APPEND))
                stack.callback(os.close, self._descriptors[-1])
            self._open_files = stack.pop_all()

    def write_valves(self, open_valves: Set[int]) -> None:
        """Write the state of every valve."""
        for valve, descriptor in enumerate(self._descriptors):
            os.write(descriptor, b"1\n" if valve in open_valves else b"0\n")

    def close(self) -> None:
        """Close the value files."""
        self._open_files.close()
