"""Checkpoints that let the same command resume an interrupted training."""

import hashlib
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from seedline.models.io.output import open_binary_output

TrainingState = dict[str, Any]
"""Tensors, numbers and strings in nested lists and dicts, which `torch.load` accepts with `weights_only`."""

_INTERVAL_S = 20.0


@dataclass(slots=True)
class Checkpoint:
    """The saved training state of one network. With no `path`, nothing is saved."""

    path: Path | None = None
    _last_save_s: float = field(default_factory=time.monotonic)

    def load_state(self) -> TrainingState | None:
        """Return the saved state, or None if the file is missing or damaged."""
        if self.path:
            with suppress(OSError, RuntimeError, EOFError, pickle.UnpicklingError):
                state: TrainingState = torch.load(self.path, map_location="cpu", weights_only=True)
                return state
        return None

    def save_state(self, get_state: Callable[[], TrainingState], *, force: bool = False) -> None:
        """Save `get_state()` if `force` is set or 20 s have passed since the last save. Call it at every step."""
        if self.path and (force or time.monotonic() - self._last_save_s > _INTERVAL_S):
            with open_binary_output(self.path) as file:
                torch.save(get_state(), file)
            self._last_save_s = time.monotonic()


@dataclass(frozen=True, slots=True)
class CheckpointStore:
    """A directory of checkpoints. With no `directory`, nothing is saved."""

    directory: Path | None = None

    def get_checkpoint(self, *key_parts: object) -> Checkpoint:
        """Return the checkpoint for `key_parts`, which must include every setting and array that affects the result."""
        digest = hashlib.sha256()
        for part in key_parts:
            digest.update(np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else repr(part).encode())
        return Checkpoint(self.directory and self.directory / f"{digest.hexdigest()[:20]}.checkpoint")


NO_CHECKPOINTS = CheckpointStore()


@contextmanager
def open_checkpoint_store(output_path: Path | None) -> Iterator[CheckpointStore]:
    """Yield a store in `<output_path>.unfinished`, and remove it if the block succeeds. None disables checkpoints."""
    if output_path is None:
        yield NO_CHECKPOINTS
        return
    directory = output_path.with_name(f"{output_path.name}.unfinished")
    yield CheckpointStore(directory)
    for path in directory.glob("*.checkpoint"):
        path.unlink()
    with suppress(OSError):
        directory.rmdir()
