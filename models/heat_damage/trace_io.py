"""Reading and writing of trace files. The sample rate comes from the file or the caller, and has no default."""

import struct
import warnings
from pathlib import Path

import numpy as np

from seedline.models.arrays import Array
from seedline.models.errors import InputError
from seedline.models.heat_damage.scope_csv import read_text_trace
from seedline.models.heat_damage.trace import (
    SIMULATED_MARKER,
    Trace,
    TraceFileData,
    check_sample_count,
    derive_time_base,
    is_increasing,
    select_channels,
)
from seedline.models.io.listing import FileType

TRACE_FILES = FileType({".csv", ".txt", ".tsv", ".dat", ".prn", ".wav", ".npy"}, "traces in CSV, text, WAV or .npy")
_MAX_FILE_BYTES = 1 << 30
_MAX_VOLTS = 1e12  # oscilloscopes write 9.9e37 for a missing value


def read_trace(path: Path, sample_rate_hz: float | None = None, channel: str | None = None) -> Trace:
    """Read a text, WAV or .npy trace. `sample_rate_hz` applies only to a file that has no sample rate."""
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path}: the file is larger than 1 GB, the limit for a trace. Save a shorter one.")
        data = {".wav": _read_wav_trace, ".npy": _read_npy_trace}.get(path.suffix.lower(), read_text_trace)(
            path, channel
        )
    except OSError as error:
        raise InputError(f"{path}: the file cannot be read: {error.strerror}.") from None
    if (is_missing := np.abs(data.volts) > _MAX_VOLTS).any():
        raise InputError(
            f"{path}, sample {is_missing.argmax() + 1}: there is a gap, marked by a value above {_MAX_VOLTS:g} V."
        )
    if data.interval_s:
        sample_rate_hz = float(f"{1 / data.interval_s:.6g}")  # printed times have no more precision
    if sample_rate_hz is None:
        raise InputError(f"{path}: {data.missing_rate_reason}. Give the rate, as in --sample-rate 100MHz.")
    return Trace(data.volts, sample_rate_hz, data.start_s, data.simulated)


def write_trace(path: Path, trace: Trace) -> None:
    """Write `trace` as CSV, with its length, a time column and, if it is simulated, `SIMULATED_MARKER`."""
    times_s = trace.start_s + np.arange(len(trace.volts)) / trace.sample_rate_hz
    rows = (f"{time_s:.8e},{volts:.5e}\n" for time_s, volts in zip(times_s.tolist(), trace.volts.tolist(), strict=True))
    marker_line = f"# {SIMULATED_MARKER}\n" if trace.simulated else ""
    path.write_text(f"{marker_line}Record Length,{len(times_s)}\nTime (s),CH1 (V)\n{''.join(rows)}")


def _read_wav_trace(path: Path, channel: str | None) -> TraceFileData:
    from scipy.io import wavfile

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", "Reached EOF")
            rate_hz, stored = wavfile.read(path)
    except (ValueError, ArithmeticError, UnboundLocalError, struct.error, wavfile.WavFileWarning):
        raise InputError(f"{path}: the file is truncated, or is not an uncompressed WAV file. Save it again.") from None
    check_sample_count(path, len(stored))
    volts = _average_channels(path, stored.reshape(len(stored), -1), channel)
    if stored.dtype.kind in "iu":  # full scale counts as 1 V
        full_scale = 2.0 ** (8 * stored.itemsize - 1)
        offset = 1 if stored.dtype.kind == "u" else 0
        volts = volts / full_scale - offset
    return TraceFileData(volts, 1 / rate_hz if rate_hz else None)


def _read_npy_trace(path: Path, channel: str | None) -> TraceFileData:
    try:
        stored = np.load(path, mmap_mode="r")
    except (ValueError, EOFError):
        raise InputError(f"{path}: the file is truncated, or is not a .npy array of numbers. Save it again.") from None
    if isinstance(stored, np.ndarray) and "speckle_format" in (stored.dtype.names or ()):
        raise InputError(f"{path}: the file holds a seed's speckle maps, not a trace. Those are for --method speckle.")
    if not isinstance(stored, np.ndarray) or stored.ndim not in (1, 2) or stored.dtype.kind not in "iuf":
        raise InputError(f"{path}: a trace is an array of real numbers with one axis, or two for channels.")
    check_sample_count(path, max(stored.shape) if stored.size else 0)
    columns = stored[:, None] if stored.ndim == 1 else stored if len(stored) >= stored.shape[1] else stored.T
    if columns.shape[1] == 1 or not is_increasing(columns[:, 0].astype(np.float64)):
        return TraceFileData(_average_channels(path, columns, channel), None)
    volts = _average_channels(path, columns[:, 1:], channel)
    times = _average_channels(path, columns[:, :1], None)
    return derive_time_base(volts, times, None, lambda index: f"{path}, sample {index + 1}")


def _average_channels(path: Path, columns: Array, channel: str | None) -> Array:
    volts: Array = np.asarray(columns[:, select_channels(path, [""] * columns.shape[1], channel)], float).mean(axis=1)
    if not (is_finite := np.isfinite(volts)).all():
        raise InputError(f"{path}, sample {is_finite.argmin() + 1}: there is a gap: NaN or infinity. Save it again.")
    return volts
