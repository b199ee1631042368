"""Atomic writing of output files. Opening an output before the work starts reports a bad path early."""

import csv
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from seedline.models.errors import InputError

CsvRow = Sequence[object]


def check_outputs_distinct(outputs: Iterable[Path | None], inputs: Iterable[Path | None] = ()) -> None:
    """Raise InputError if one of `outputs` is the same file as another output or as one of `inputs`."""
    used_files = {_get_file_identity(path) for path in inputs if path}
    for path in outputs:
        if path and not path.is_char_device():
            identity = _get_file_identity(path)
            if identity in used_files:
                raise InputError(f"{path}: this command already uses that file. Choose another output path.")
            used_files.add(identity)


def _get_file_identity(path: Path) -> object:
    """Return a key that is equal for every path to the same file, even if the file does not exist yet."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` only if the block succeeds."""
    if path.is_dir():
        raise InputError(f"{path}: this is a directory. Give the path of a file to write.")
    if path.exists() and not path.is_file():  # a device such as /dev/stdout cannot be replaced
        yield path
        return
    target = path.resolve()
    temporary_path = target.with_name(f".{os.getpid()}.{target.name}")
    try:
        temporary_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.touch()
    except OSError as error:
        raise InputError(f"{path}: it cannot be written: {error.strerror}.") from None
    try:
        yield temporary_path
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def open_binary_output(path: Path | None) -> Iterator[BinaryIO]:
    """Open `path` for atomic binary writing. If it is None, the output is discarded."""
    with write_atomically(path or Path(os.devnull)) as temporary_path, temporary_path.open("wb") as file:
        yield file


@contextmanager
def open_json_output(path: Path | None) -> Iterator[Callable[[Mapping[str, object]], object]]:
    """Open `path` like `open_binary_output`, and yield a function that writes a dictionary to it as JSON."""
    with open_binary_output(path) as file:
        yield lambda document: file.write(json.dumps(document, indent=1).encode() + b"\n")


@contextmanager
def open_csv_output(path: Path | None, header: CsvRow) -> Iterator[Callable[[Iterable[CsvRow]], None]]:
    """Open `path` like `open_binary_output`, write `header`, and yield a function that writes CSV rows."""
    with open_binary_output(path) as file, io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="") as text_file:
        writer = csv.writer(text_file)
        writer.writerow(header)
        yield writer.writerows


def escape_csv_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would otherwise evaluate it as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def create_empty_directory(path: Path) -> None:
    """Create the output directory `path`. Raise InputError if it already exists and is not empty."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{path}: the directory cannot be created: {error.strerror}.") from None
    if any(path.iterdir()):
        raise InputError(f"{path}: the directory is not empty. Choose a new one.")
