"""Trace files as instruments and spreadsheets save them, and `seedline ultrasound`."""

import csv
import json
import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.io import wavfile

from seedline.models.errors import InputError
from seedline.models.heat_damage.options import parse_band, parse_frequency
from seedline.models.heat_damage.trace import Trace
from seedline.models.heat_damage.trace_features import TraceAnalysisConfig
from seedline.models.heat_damage.trace_io import read_trace, write_trace
from seedline.tools.cli.commands.ultrasound import analyze_ultrasound
from seedline.tools.lab.ultrasound.analysis import TraceFileSettings, analyze_trace_files

VOLTS = np.round(np.sin(np.arange(64) * 0.7 + 1), 4)
TIMES = -2e-7 + np.arange(64) * 1e-8
FAST_SETTINGS = TraceFileSettings(TraceAnalysisConfig(trial_count=4))


def format_rows(row_format, head=""):
    rows = zip(TIMES.tolist(), VOLTS.tolist(), strict=True)
    return head + "".join(
        row_format.format(n=n, t=t, us=t * 1e6, v=v, mv=v * 1e3, w=-v) + "\n" for n, (t, v) in enumerate(rows)
    )


def prepend_metadata(metadata_rows, text):
    rows = text.splitlines()
    return "".join(
        f"{note},{row}\n" for note, row in zip(metadata_rows + [",,"] * (64 - len(metadata_rows)), rows, strict=True)
    )


KEYSIGHT = format_rows("{t:+.5E},{v:+.5E}", "x-axis,1\nsecond,Volt\n")
RIGOL = format_rows("{n},{v:.4e},{w:.4e},", "X,CH1,CH2,Start,Increment,\nSequence,Volt,Volt,-2.0e-07,1.0e-08\n")
TEKTRONIX = prepend_metadata(
    ["Record Length,6.4e+01,", "Sample Interval,1e-08,", "Source,CH2,"], format_rows("{t:15.12f},{v:9.5f},")
)
LECROY_HEAD = (
    "LECROYWS4024HD 1 Waveform\nSegments 1 SegmentSize 64\nSegment TrigTime\n#1 01-Jan-2024 10:00:00 0\nTime Ampl\n"
)
LECROY = format_rows("{t:.7g} {v:g}", LECROY_HEAD)
INFINIIUM_HEAD = "Start:,0\nPoints:,64\nXInc:,1.0E-08\nXUnits:,second\nData:,\n"
TEXT_FORMATS = {
    "keysight": KEYSIGHT,
    "keysight, with empty edges": KEYSIGHT.replace("Volt\n", "Volt\n-2.1E-07,\n") + "+4.4E-07,\n",
    "keysight, without the last line break": KEYSIGHT.rstrip(),
    "rigol": RIGOL,
    "rigol, with times": format_rows("{t:.9f},{v},{w}", "X,CH 1 (V),CH 2 (V)\n"),
    "rigol, with the step in the header": format_rows("{v},,", "CH1V,t0 = -2e-07,tInc = 1e-08\n"),
    "tektronix": TEKTRONIX,
    "tektronix, with notes above": format_rows("{t:g},{v}", "Model,MSO\nRecord Length,64\n\nTIME,CH1\n"),
    "lecroy": LECROY,
    "lecroy, in German": LECROY.replace(".", ","),
    "lecroy, two shots": LECROY.replace("Segments 1", "Segments 2") + format_rows("{t:.7g} {v:g}"),
    "no header": format_rows("{t:.18e} {v:.18e}"),
    "numpy's header": format_rows("{us:.2f} {v}", "# time (us) signal (V)\n"),
    "pandas's index": format_rows("{n},{t!r},{v}", ",time_s,volts\n"),
    "time last": format_rows("{v}\t{us:.2f}", "Signal\tTime [µs]\n"),
    "quoted": format_rows('"{t:g}","{v}"', '"t","u"\n'),
    "spreadsheet": format_rows("{us:.2f};{mv:.1f}", "\ufeffLot 7;\n;\nZeit;U\nµs;mV\n").replace(".", ",")
    + ";\nSumme;1\n",
    "a rate above": format_rows("{v}", "Sample rate: 100 MSa/s\n"),
    "keysight infiniium, voltages only": format_rows("{v}", INFINIIUM_HEAD),
    "tektronix, for Mathcad": format_rows("{v}", "64\n1e-008\n20\n0.0\n"),
    "thinned out": format_rows("{t:g},{v}", "Sample rate: 2.5 GSa/s\nTime,U\n"),
    "times in the unit that the rate shows": format_rows("{us:.2f},{v}", "Sample rate: 100 MHz\nTime,U\n"),
    "the times' unit above": format_rows("{us:.2f},{v}", "Time unit,us\nTime,U\n"),
    "the kernel's number first": format_rows("7,{t:g},{v}", "kernel,time_s,volts\n"),
    "a rate in groups of digits": format_rows("{v}", "Sample rate: 100 000 000 Hz\n"),
    "a rate in cells above one column": format_rows("{v}", "Sample rate;100;MHz\nU\n"),
    "a unit in the rate's name": format_rows("{v}", "# sample_rate_khz = 100000\n"),
    "a rate above an index": format_rows("{n},{v}", "Sampling frequency (MHz),100\nsample,value\n"),
}


def write_text_file(directory, text, name="trace.csv"):
    (directory / name).write_text(text)
    return directory / name


@pytest.mark.parametrize("file_format", TEXT_FORMATS)
def test_every_text_format_gives_same_trace(tmp_path, file_format):
    trace = read_trace(write_text_file(tmp_path, TEXT_FORMATS[file_format]), sample_rate_hz=5.0)
    assert trace.sample_rate_hz == 1e8
    assert trace.volts == pytest.approx(VOLTS)


@pytest.mark.parametrize(
    "text",
    [
        format_rows("{v}"),
        format_rows("{v}").replace(".", ","),
        format_rows("{n},{v}"),
        format_rows("{us:.2f},{v}"),
        format_rows("{t:.0e},{v}"),
    ],
    ids=["one column", "decimal commas", "an index", "times in no unit", "times rounded away"],
)
def test_missing_sample_rate_must_be_given(tmp_path, text):
    path = write_text_file(tmp_path, text)
    with pytest.raises(InputError, match="trace.csv: .*--sample-rate"):
        read_trace(path)
    trace = read_trace(path, 2e6)
    assert trace.sample_rate_hz == 2e6
    assert trace.volts == pytest.approx(VOLTS)


@pytest.mark.parametrize(
    "note", ["fs: 100", "FS 2 V", "Sample interval: 10", "Sample rate: 100,000,000 Hz", "dt 0.1 h"]
)
def test_metadata_in_unknown_unit_gives_no_sample_rate(tmp_path, note):
    with pytest.raises(InputError, match="--sample-rate"):
        read_trace(write_text_file(tmp_path, format_rows("{n},{v}", f"{note}\nn,U\n")))


@pytest.mark.parametrize("rate_hz", [250e6, 500])
def test_rigol_rounded_or_slow_times_give_rate_and_step_signal_is_not_axis(tmp_path, rate_hz):
    edge = np.tanh(np.arange(-300, 300) / 4).round(2).tolist()
    with_times = "X,CH 1 (V)\n" + "".join(f"{n / rate_hz:.8f},{volts}\n" for n, volts in enumerate(edge))
    with_index = f"X,CH1,CH2,Start,Increment\nSequence,Volt,Volt,0,{1 / rate_hz}\n"
    for text in with_times, with_index + "".join(f"{n},{volts},0\n" for n, volts in enumerate(edge)):
        trace = read_trace(write_text_file(tmp_path, text))
        assert trace.sample_rate_hz == pytest.approx(rate_hz, rel=1e-4)
        assert trace.volts.tolist() == edge


@pytest.mark.parametrize("head", [INFINIIUM_HEAD, '"Number of Data points =",64\n', "Record Length,Analog:64\n"])
def test_file_shorter_than_declared_length_is_rejected(tmp_path, head):
    rows = format_rows("{t:g},{v}").splitlines(keepends=True)
    with pytest.raises(InputError, match="truncated: it has 40 of 64"):
        read_trace(write_text_file(tmp_path, head + "".join(rows[:40])))


def test_incomplete_first_channel_is_reported_as_gap(tmp_path):
    rows = (
        format_rows("{t:g},{v},{w}").splitlines(keepends=True)[:5]
        + format_rows("{t:g},,{w}").splitlines(keepends=True)[5:]
    )
    with pytest.raises(InputError, match="line 6: there is a gap"):
        read_trace(write_text_file(tmp_path, "".join(rows)))


@pytest.mark.parametrize(("channel", "factor"), [(None, 1), ("1", 1), ("2", -1), ("ch2", -1), ("mean", 0)])
def test_channel_selection_defaults_to_first(tmp_path, channel, factor):
    np.save(tmp_path / "trace.npy", np.stack([TIMES, VOLTS, -VOLTS]))
    wavfile.write(tmp_path / "trace.wav", 10**8, np.round(np.column_stack([VOLTS, -VOLTS]) * 32767).astype(np.int16))
    for path in write_text_file(tmp_path, RIGOL), tmp_path / "trace.npy", tmp_path / "trace.wav":
        trace = read_trace(path, channel=channel)
        assert trace.sample_rate_hz == 1e8
        assert trace.volts == pytest.approx(factor * VOLTS, abs=1e-4)
        with pytest.raises(InputError, match="no channel '3'"):
            read_trace(path, channel="3")


@given(st.sampled_from([KEYSIGHT, RIGOL, TEKTRONIX, LECROY]), st.integers(0, 1800))
def test_truncated_file_never_gives_wrong_sample(tmp_path_factory, text, removed_length):
    path = write_text_file(tmp_path_factory.getbasetemp(), text[: -removed_length - 4])
    try:
        volts = read_trace(path).volts
    except InputError as error:
        message = str(error)
    else:  # between two rows of a file that does not state its length
        assert text in (KEYSIGHT, RIGOL) or len(volts) == 64
        assert volts == pytest.approx(VOLTS[: len(volts)])
        return
    assert message.startswith(str(path))


@pytest.mark.parametrize("removed_length", [3, 6, 13, 15, 25])
def test_truncated_last_row_is_reported_with_line_number(tmp_path, removed_length):
    with pytest.raises(InputError, match="trace.csv, line 66: .*truncated"):
        read_trace(write_text_file(tmp_path, KEYSIGHT[:-removed_length]))


@pytest.mark.parametrize("row", [0, 30, 63])
@pytest.mark.parametrize(
    "broken", ["{t},nan", "{t},", "{t},#N/A", "{t},inf", ",0.5", "NA,0.5", "{t} s?,0.5", "{t},9.9e37"]
)
def test_missing_value_is_reported_with_location(tmp_path, row, broken):
    rows = format_rows("{t!r},{v}").splitlines()
    rows[row] = broken.format(t=TIMES[row])
    with pytest.raises(InputError, match=f"trace.csv, (line {row + 2}|sample {row + 1}): there is a gap"):
        read_trace(write_text_file(tmp_path, "time,volts\n" + "\n".join(rows) + "\n"))


@pytest.mark.parametrize("file_format", ["keysight", "rigol", "pandas's index", "no header", "spreadsheet"])
def test_text_in_first_time_cell_is_not_parsed_as_header(tmp_path, file_format):
    rows = TEXT_FORMATS[file_format].splitlines()
    first = next(index for index, row in enumerate(rows) if re.match(r"-?\d", row))
    rows[first] = re.sub(r"^[^;]*(?=;)|^[^, ]*", "redo", rows[first], count=1)
    with pytest.raises(InputError, match=f"line {first + 1}: there is a gap: 'redo'"):
        read_trace(write_text_file(tmp_path, "\n".join(rows) + "\n"))


@pytest.mark.parametrize("word", ["Second", "it's", "min"])
def test_rigol_unit_row_text_does_not_change_sample_rate(tmp_path, word):
    assert read_trace(write_text_file(tmp_path, RIGOL.replace("Sequence", word))).sample_rate_hz == 1e8


@pytest.mark.parametrize("text", [KEYSIGHT, RIGOL], ids=["times", "index"])
def test_missing_row_is_reported_with_line_number(tmp_path, text):
    rows = text.splitlines(keepends=True)
    with pytest.raises(InputError, match="line 41: there is a gap"):
        read_trace(write_text_file(tmp_path, "".join(rows[:40] + rows[41:])))


def test_empty_row_is_error_only_without_time_column(tmp_path):
    assert len(read_trace(write_text_file(tmp_path, KEYSIGHT.replace("\n", "\n\n", 9))).volts) == 64
    with pytest.raises(InputError, match="line 2: .*could be a gap"):
        read_trace(write_text_file(tmp_path, format_rows("{v}").replace("\n", "\n\n", 1)), 1e8)


def test_corrupt_binary_file_error_names_file(tmp_path):
    np.save(tmp_path / "cut.npy", VOLTS)
    wavfile.write(tmp_path / "cut.wav", 48_000, VOLTS.astype(np.float32))
    for path in tmp_path / "cut.npy", tmp_path / "cut.wav":
        content = path.read_bytes()
        for size in len(content) - 16, 30, 0:
            path.write_bytes(content[:size])
            with pytest.raises(InputError, match=f"{path.name}: the file is truncated"):
                read_trace(path, 1e8)
    np.save(tmp_path / "nan.npy", np.where(np.arange(64) == 9, np.nan, VOLTS))
    with pytest.raises(InputError, match="nan.npy, sample 10"):
        read_trace(tmp_path / "nan.npy", 1e8)


def test_frequencies_and_bands_parse_in_common_notations():
    assert [parse_frequency(text) for text in ("100MHz", "1e8", "0,1 GSa/s", "100m")] == [1e8] * 4
    assert [parse_band(text) for text in ("0.5-2MHz", "500kHz to 2 mhz", "5e5:2e6")] == [(5e5, 2e6)] * 3
    for parse, text in (
        (parse_frequency, "0"),
        (parse_frequency, "625,000"),
        (parse_band, "3-5"),
        (parse_band, "5-3MHz"),
    ):
        with pytest.raises(ValueError, match=text):
            parse(text)


def test_ultrasound_command_writes_features_and_omits_band_above_nyquist(tmp_path, seedline):
    (tmp_path / "traces").mkdir()
    for name, rate_hz in ("fast", 1e8), ("slow", 8e6):
        write_trace(tmp_path / f"traces/{name}.csv", Trace(np.sin(2 * np.pi * 2e6 * np.arange(400) / rate_hz), rate_hz))
    write_text_file(tmp_path / "traces", "file,samples,sample_rate_hz\n", "features.csv")
    process = seedline.start_process("ultrasound", "traces", "--csv", "traces/features.csv", "--json", "features.json")
    assert "slow.csv: the high band (3 MHz to 5 MHz) goes above the Nyquist limit" in process.communicate()[1]
    assert process.returncode == 0
    fast, slow = csv.DictReader((tmp_path / "traces/features.csv").read_text().splitlines())
    assert list(fast.values())[:3] == ["traces/fast.csv", "400", "100000000"]
    assert float(fast["crest_factor"]) == pytest.approx(math.sqrt(2), rel=0.02)
    assert [name for name, value in slow.items() if not value] == ["high_band_energy_v2s"]
    as_json = json.loads((tmp_path / "features.json").read_text())["traces"][1]
    assert (as_json["std_v"], as_json["high_band_energy_v2s"]) == (float(slow["std_v"]), None)


def test_explicit_band_above_nyquist_is_rejected_and_output_is_preserved(tmp_path):
    path = write_text_file(tmp_path, KEYSIGHT)
    table = write_text_file(tmp_path, "earlier", "out.csv")
    with pytest.raises(InputError, match="trace.csv: the high band.*Nyquist"):
        analyze_ultrasound([path], csv=table, high_band="40-60MHz")
    with pytest.raises(InputError, match="already uses"):
        analyze_trace_files([path], FAST_SETTINGS, csv_path=path)
    assert table.read_text() == "earlier"


def test_every_trace_is_plotted_including_flat_trace(tmp_path, capsys):
    paths = [
        write_text_file(tmp_path, KEYSIGHT, "$a^$.csv"),
        write_text_file(tmp_path, format_rows("{t},0.1"), "flat.csv"),
    ]
    analyze_trace_files(paths, FAST_SETTINGS, plot_path=tmp_path / "plots")
    assert "flat.csv: the trace is flat" in capsys.readouterr().err
    for path in paths:
        with Image.open(tmp_path / f"plots/{path.name}.png") as image:
            assert np.asarray(image).std() > 10


@settings(max_examples=200)
@given(
    st.sampled_from(list(TEXT_FORMATS.values())),
    st.integers(0, 300),
    st.integers(0, 40),
    st.text(',;\t\n" -e.0x', max_size=4),
)
def test_corrupted_file_is_read_or_rejected_with_path(tmp_path_factory, text, start, removed_length, replacement):
    path = write_text_file(tmp_path_factory.getbasetemp(), text[:start] + replacement + text[start + removed_length :])
    try:
        outcome = np.isfinite(read_trace(path, 1e8).volts).all()
    except InputError as error:
        outcome = str(error).startswith(str(path))
    assert outcome


def test_times_in_minutes_are_converted_to_seconds(tmp_path):
    rows = "".join(f"{number / 60e6:.9e},{volts}\n" for number, volts in enumerate(VOLTS.tolist()))
    (tmp_path / "trace.csv").write_text(f"Time (min),Volts\n{rows}")
    assert read_trace(tmp_path / "trace.csv").sample_rate_hz == pytest.approx(1e6)
