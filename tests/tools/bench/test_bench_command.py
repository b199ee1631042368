"""Whole benchmarks and their comparison, through `seedline bench` and `run_benchmark`."""

import json
import socket
from dataclasses import replace

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from seedline.edge.settings.station import InferenceSettings
from seedline.hardware.host.latency import LatencyHistogram
from seedline.models.errors import InputError
from seedline.models.germination.detection.card import DishCard
from seedline.models.germination.detection.detector import DishDetector
from seedline.models.model_file import read_model
from seedline.tools.bench import model
from seedline.tools.bench.assessment import build_verdict
from seedline.tools.bench.config import BenchmarkConfig
from seedline.tools.bench.html_report import render_html_report
from seedline.tools.bench.regression import compare_files
from seedline.tools.bench.results import serialize_fields
from seedline.tools.bench.runner import run_benchmark
from seedline.tools.bench.stage_timings import StageTimings
from seedline.tools.cli.main import app
from seedline.tools.config_files import DEMO_MACHINE, DEMO_RECIPE, get_tray_demo_paths, load_belt_config

MODEL_PATH = load_belt_config(DEMO_MACHINE, DEMO_RECIPE)[1].model


def invoke_bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


@given(st.lists(st.tuples(st.floats(0, 10), st.floats(1e-5, 1)), min_size=1))
def test_merged_slices_equal_histogram_of_whole_run(events):
    timings = StageTimings(10)
    expected = LatencyHistogram()
    for time_s, duration_s in sorted(events):
        timings.get_slice(time_s)["find"].add_sample(duration_s)
        expected.add_sample(duration_s)
    summary = timings.summarize_stage("find")
    assert timings.merge_slices("find") == expected
    assert summary.p50 <= summary.p99 <= summary.p99_9 <= summary.worst >= max(summary.rounds["p99"])


def test_belt_benchmark_times_every_stage_without_connecting_to_valves(write_config, tmp_path):
    json_path = tmp_path / "bench.json"
    html_path = tmp_path / "bench.html"
    with socket.create_server(("127.0.0.1", 0)) as valve_server:
        machine, recipe = write_config(ejector={"port": valve_server.getsockname()[1]})
        invocation = invoke_bench(machine, recipe, "--seconds", 0.4, "--json", json_path, "--html", html_path)
        valve_server.setblocking(False)
        with pytest.raises(BlockingIOError):
            valve_server.accept()
    result = json.loads(json_path.read_text())
    assert set(result["stages_ms"]) == {"wait", "find", "follow", "crop", "classify", "aim", "link"}
    for summary in (*result["stages_ms"].values(), result["latency_ms"], result["valve_ms"]):
        assert 0 < summary["p50"] <= summary["p99"] <= summary["p99.9"] <= summary["worst"]
    assert result["highest_rates"][0]["trials"][0]["seconds"] > 0
    assert "Too few samples" in invocation.output
    assert "valve distance" in result["verdict"][-1]
    assert result["verdict"][-1] in html_path.read_text()
    assert invoke_bench("--compare", json_path, json_path).exit_code == 0


def test_dish_model_is_timed_from_file_to_count(monkeypatch):
    anchors = [{"stride_px": 8, "width_px": 9, "height_px": 9}]
    card = DishCard.model_validate(
        {
            "method": "",
            "provenance": {},
            "anchors": anchors,
            "look_px": 30,
            "least_seed_px": 30,
            "least_seed_share": 0.1,
        }
    )
    monkeypatch.setattr(model, "_DISH_IMAGE_SIZE_PX", (600, 400))
    monkeypatch.setattr(DishDetector, "detect_seeds", lambda _, image: image[:48])
    dish_model = replace(read_model(MODEL_PATH), card=card)
    measurement = model.benchmark_inference(dish_model, InferenceSettings(), BenchmarkConfig(0.01))
    assert list(measurement.stages_ms) == ["read", "detect", "file to count"]
    document = serialize_fields(measurement)
    assert (document["seeds_sown"], document["seeds_found"]) == (50, 48)
    assert "dishes an hour" in build_verdict(measurement)[-1]


def test_tray_benchmark_opens_no_real_device(tmp_path):
    station = yaml.safe_load(DEMO_MACHINE.with_name("tray.yaml").read_text())
    link = {"driver": "modbus", "transport": "rtu", "device": "/nowhere"}
    coils = {"step": 0, "feeder": 1, "gate": 2, "speckle_laser": 3, "ultrasound_laser": 4}
    inputs = {"step_count": 0, "gate_at_reject": 0, "interlock_closed": 1}
    station["carrier"] = {"gate_at": 18} | link | coils | inputs
    station["speckle"] |= {"camera": {"driver": "v4l2", "device": "nowhere", "fps": 30}, "rows": 1, "settle_s": 0}
    station["ultrasound"] |= {"camera": {"driver": "v4l2", "device": "nowhere", "fps": 30}, "laser_hz": 200}
    station["ultrasound"]["oscilloscope"] = {"driver": "visa", "resource": "ASRL/nowhere::INSTR"}
    (tmp_path / "tray.yaml").write_text(yaml.safe_dump(station))
    result = run_benchmark(tmp_path / "tray.yaml", get_tray_demo_paths("both")[1], duration_s=0.1, warn=print)
    tray = result.measurement
    seeds_per_group = {name: sensor.seed_count / sensor.group_count for name, sensor in tray.sensors.items()}
    assert seeds_per_group == {"speckle": 4, "ultrasound": 1}
    assert tray.stages_ms["speckle frame"].sample_count >= 64
    assert 0 < tray.seeds_per_s < 1 / (0.35 + 63 / 30 / 4)
    assert b"seeds an hour" in render_html_report(result)


def test_model_is_timed_alone_and_its_name_is_escaped(tmp_path):
    path = tmp_path / "<b>.model"
    path.write_bytes(MODEL_PATH.read_bytes())
    result = run_benchmark(str(path), duration_s=0.05, runtime="onnxruntime", precision="fp32")
    assert result.measurement.runtime.endswith("FP32")
    assert list(result.measurement.stages_ms) == ["batch of 1", "batch of 32"]
    assert b"&lt;b&gt;.model" in render_html_report(result)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"duration_s": 0}, "duration_s must be a positive number"),
        ({"seeds_per_s": float("nan")}, "seeds_per_s must be a positive number"),
        ({"link_ms": -1}, "link_ms must be 0 or"),
        ({"precision": "fp8"}, "precision cannot be 'fp8'"),
        ({"path": MODEL_PATH, "link_ms": 1}, "apply only to a belt"),
    ],
)
def test_run_benchmark_rejects_invalid_argument(arguments, message):
    with pytest.raises(InputError, match=message):
        run_benchmark(**arguments)


def write_result(path, seed, slowdown=1.0, **overrides):
    """Write a result with a heavy tail, a random offset, and a period of other load."""
    rng = np.random.default_rng(seed)
    timings = StageTimings(10)
    durations_s = 0.002 * slowdown * rng.uniform(0.93, 1.07) * rng.lognormal(0, 0.2, 1000)
    durations_s[(start := rng.integers(700)) : start + 300] *= rng.uniform(1, 1.3)
    durations_s[rng.integers(1000, size=rng.integers(20))] += 0.05
    for index, duration_s in enumerate(durations_s):
        timings.get_slice(index / 100)["find"].add_sample(duration_s)
    document = {
        "format": 1,
        "load": "drawn",
        "computer": "",
        "power_mode": None,
        "model": "",
        "runtime": "",
        "versions": {},
        "stages_ms": {"find": serialize_fields(timings.summarize_stage("find"))},
        "memory_mb": {"most": 300 + seed},
    }
    path.write_text(json.dumps(document | overrides))
    return path


def test_comparison_ignores_noise_and_detects_slowdown(tmp_path):
    for seed in range(30):
        before = write_result(tmp_path / "before.json", seed)
        assert not compare_files(before, write_result(tmp_path / "same.json", seed + 1), 0.25).regressions
        slower = write_result(tmp_path / "slower.json", seed + 1, slowdown=2)
        assert "find p50, ms" in compare_files(before, slower, 0.25).regressions
    assert [invoke_bench("--compare", *pair).exit_code for pair in ((before, slower), (slower, before))] == [1, 0]


def test_invalid_input_is_rejected_before_measuring(tmp_path):
    before = write_result(tmp_path / "before.json", 0)
    for arguments, message in [
        (("--compare", before, write_result(tmp_path / "load.json", 0, load="recorded")), "with the same load"),
        (("--compare", before, write_result(tmp_path / "key.json", 0, memory_mb={})), "key memory_mb.most is missing"),
        (("--compare", before, write_result(tmp_path / "new.json", 0, format=2, stages_ms=[])), "newer Seedline"),
        (("--compare", before, DEMO_MACHINE), "not a benchmark's result"),
        (("--compare", before, MODEL_PATH), "not UTF-8"),
        (("--compare", before, tmp_path / "none.json"), "cannot be read"),
        ((DEMO_MACHINE,), "name a recipe"),
        ((DEMO_RECIPE, DEMO_MACHINE), "Name the machine profile first"),
        ((before,), "not a Seedline model"),
        (("--html", DEMO_MACHINE), "already uses that file"),
        (("--json", tmp_path), "this is a directory"),
    ]:
        with pytest.raises(InputError, match=message):
            invoke_bench(*arguments)
