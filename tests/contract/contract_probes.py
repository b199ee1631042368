"""Probes that run the `seedline` command and collect the external names that it shows or writes.

A probe returns a set of strings, one per name. `fixtures/names.json` holds the sets that release 0.1.0 returned.
Nothing here imports Seedline, so the probes do not depend on its Python names.
"""

import contextlib
import json
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
import urllib.request
import zipfile
from functools import partial
from pathlib import Path

FIXTURES = Path(__file__).with_name("fixtures")
EXECUTABLE = shutil.which("seedline", path=Path(sys.executable).parent)
TIMEOUT_S = 600

# The keys of these JSON objects are class names, verdict reasons or alarm titles, and so depend on the input.
DATA_KEYED_OBJECTS = {"labels", "reasons", "accept_bin", "reject_bin", "kept_in_float"}


class Workspace:
    """A writable copy of the fixtures, in which commands run."""

    def __init__(self, directory):
        self.directory = Path(shutil.copytree(FIXTURES, directory, dirs_exist_ok=True))
        flight_directory = self.directory / "flight"
        shutil.copy(FIXTURES / "small.model", flight_directory / "flight.model")
        with zipfile.ZipFile(flight_directory / "frames.npz") as archive:
            archive.extract("frames.npy", flight_directory)

    def start_process(self, command_line):
        return subprocess.Popen(
            [EXECUTABLE, *command_line.split()],
            cwd=self.directory,
            env=os.environ | {"COLUMNS": "200"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run_command(self, command_line, expected_statuses=(0,)):
        """Run `seedline command_line`, check its exit status and return its output."""
        with self.start_process(command_line) as process:
            try:
                output, _ = process.communicate(timeout=TIMEOUT_S)
            finally:
                process.kill()
        assert process.returncode in expected_statuses, f"seedline {command_line}\n{output}"
        return output

    def read_json(self, name):
        return json.loads((self.directory / name).read_text())

    @contextlib.contextmanager
    def serve_machine(self, profile, recipe):
        """Run `seedline serve` on free loopback ports, and yield the console's URL and the metrics' URL."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            metrics_port = listener.getsockname()[1]
        with (self.directory / profile).open("a") as file:
            file.write(f"console: {{port: 0}}\nmetrics: {{port: {metrics_port}}}\n")
        with self.start_process(f"serve {profile} {recipe}") as process:
            try:
                console_url = next(match[0] for line in process.stdout if (match := re.search(r"http://[\d.:]+", line)))
                wait_until(lambda: "status" in fetch_json(f"{console_url}/api/state"))
                yield console_url, f"http://127.0.0.1:{metrics_port}/metrics"
            finally:
                process.terminate()
                process.communicate(timeout=TIMEOUT_S)


def wait_until(condition):
    deadline_s = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        assert time.monotonic() < deadline_s, f"the condition is still false after {TIMEOUT_S} s"
        time.sleep(0.1)
    return result


def fetch_text(url, form=None):
    body = json.dumps(form).encode() if form else None
    request = urllib.request.Request(url, body, {"Content-Type": "application/json", "X-Seedline": "1"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=TIMEOUT_S) as response:
        return response.read().decode()


def fetch_json(url, form=None):
    return json.loads(fetch_text(url, form))


def collect_key_paths(value, prefix):
    """Return the path of every key in a JSON value. All items of a list share the path `prefix[]`."""
    paths = set()
    if isinstance(value, list):
        for item in value:
            paths |= collect_key_paths(item, f"{prefix}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            paths.add(f"{prefix}.{key}")
            if key not in DATA_KEYED_OBJECTS:
                paths |= collect_key_paths(item, f"{prefix}.{key}")
    return paths


def collect_file_names(path):
    """Return the keys of a JSON file, the columns of a CSV file or database, or the entries and keys of a model."""
    if path.suffix == ".json":
        return collect_key_paths(json.loads(path.read_text()), path.name)
    if path.suffix == ".csv":
        return {f"{path.name}:{column}" for column in path.read_text("utf-8-sig").splitlines()[0].split(",")}
    if path.suffix == ".db":
        query = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
        with contextlib.closing(sqlite3.connect(path)) as database:
            columns = {f"{table}.{column}" for table, column in database.execute(query)}
            return columns | collect_key_paths(
                json.loads(*database.execute("SELECT json FROM memo").fetchone()), "memo"
            )
    with zipfile.ZipFile(path) as archive:
        names = {f"{path.name}/{entry}" for entry in archive.namelist()}
        for entry in archive.namelist():
            if entry.endswith(".json"):
                names |= collect_key_paths(json.loads(archive.read(entry)), f"{path.name}/{entry}")
        return names


def probe_outputs(command_lines, outputs, workspace, expected_statuses=(0,)):
    """Run `command_lines` and return the names in the files that `outputs` lists."""
    for command_line in command_lines:
        workspace.run_command(command_line, expected_statuses)
    return set().union(*(collect_file_names(workspace.directory / name) for name in outputs.split()))


def probe_options(command, workspace):
    """Return a command's options with their choices, and whether each of its arguments is required."""
    usage, _, sections = workspace.run_command(f"{command} --help").partition("\n\n")
    arguments = usage.partition("[OPTIONS]")[2].split()
    names = {f"argument {index}" + (" (optional)" if word[0] == "[" else "") for index, word in enumerate(arguments)}
    for line in sections.partition("Options:")[2].splitlines():
        if match := re.match(r"  (--\S+(?: / --\S+)?)(?: (\S+))?", line):
            flags = match[1].split(" / ")
            names.update(flags)
            if "|" in (match[2] or ""):
                names.update(f"{flags[0]} {choice}" for choice in re.findall(r"[\w-]+", match[2]) if choice != "list")
    return names


def collect_api_names(console_url, routes):
    return set().union(*(collect_key_paths(fetch_json(f"{console_url}/api/{route}"), route) for route in routes))


def collect_metric_names(text):
    """Return each metric's type, and each sample's name and labels. The values of free-text labels are dropped."""
    lines = (line for line in text.splitlines() if not line.startswith("# HELP"))
    names = (line if line.startswith("#") else line.rpartition(" ")[0] for line in lines)
    return {re.sub(r'\b(lot|recipe|runtime)="[^"]*"', r"\1", name) for name in names}


def query_control_socket(directory):
    descriptor = os.open(directory, os.O_PATH)  # a socket's path has at most 107 bytes
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(TIMEOUT_S)
            connection.connect(f"/proc/self/fd/{descriptor}/control.sock")
            connection.sendall(b'["status", null]\n')
            with connection.makefile("rb") as stream:
                return json.load(stream)
    finally:
        os.close(descriptor)


def probe_service(station, workspace):
    """Serve a station from its released records, and return the names in every network reply."""
    profile = f"{station}.yaml"
    with workspace.serve_machine(profile, f"{station}-recipe.yaml") as (console_url, metrics_url):
        reply = query_control_socket(workspace.directory / f"{station}-records")
        names = collect_key_paths(reply, "control.sock")
        names |= probe_outputs([f"control {profile} status --json status.json"], "status.json", workspace)
        names |= collect_metric_names(fetch_text(metrics_url))
        routes = ("state", "recipes", "lots", "report.json", "sensitivity", "service/steps", "service/reports")
        names |= collect_api_names(console_url, routes)
        for action in ("reset", "start") if reply["status"]["state"] == "Aborted" else ("start",):
            names |= collect_key_paths(fetch_json(f"{console_url}/api/command", {"action": action}), "command")

        def fetch_live_view():
            view = fetch_json(f"{console_url}/api/picture")
            return view if view["key"] else None

        names |= {f"picture.{key}" for key in wait_until(fetch_live_view)}
    return names


def _make_probe(outputs, *command_lines, expected_statuses=(0,)):
    return partial(probe_outputs, command_lines, outputs, expected_statuses=expected_statuses)


_DRAW_SEEDS = "draw seeds --count 12"
_DRAW_MAIZE = "draw maize --for fusion --count 6"
_DRAW_SPECKLE = "draw speckle --for speckle --count 24 --frames 32"
_PASS_OR_FAIL = (0, 1)  # the verdict of these commands depends on the computer

OUTPUT_PROBES = {
    "demo": _make_probe("demo.json", "demo --seconds 0.5 --json demo.json", expected_statuses=_PASS_OR_FAIL),
    "inspect": _make_probe(
        "wheat.json small.json viability.json heat.json dish.json",
        *(f"inspect {name}.model --json {name}.json" for name in ("wheat", "small", "viability", "heat", "dish")),
    ),
    "classify-evaluate": _make_probe(
        "classify.csv classify.json evaluate.json",
        _DRAW_SEEDS,
        "classify small.model seeds --csv classify.csv --json classify.json",
        "evaluate wheat.model seeds --json evaluate.json",
    ),
    "sort": _make_probe(
        "seeds.csv pulses.csv sort.json",
        "sort recording.yaml belt-recipe.yaml --seeds seeds.csv --pulses pulses.csv --json sort.json",
    ),
    "run-belt": _make_probe(
        "run.json short-records/records.db",
        "run short.yaml belt-recipe.yaml --json run.json",
        expected_statuses=_PASS_OR_FAIL,
    ),
    "run-tray": _make_probe("run.json", "run tray.yaml tray-recipe.yaml --json run.json"),
    "report-belt": _make_probe(
        "report.json report.csv lots.json",
        "report belt.yaml B1 --json report.json --csv report.csv",
        "lots belt.yaml --json lots.json",
    ),
    "report-tray": _make_probe("report.json report.csv", "report tray.yaml T1 --json report.json --csv report.csv"),
    "speckle": _make_probe(
        "speckle.csv speckle.json", "speckle speckle-stack.npy --csv speckle.csv --json speckle.json"
    ),
    "ultrasound": _make_probe(
        "traces.csv traces.json evaluate.json",
        _DRAW_MAIZE,
        "ultrasound maize/sound/0.csv --csv traces.csv --json traces.json",
        "evaluate heat.model maize --json evaluate.json",
    ),
    "germination": _make_probe(
        "count.csv count.json boxes.csv follow.json results/dishes.csv results/seeds.csv results/curve.csv gain.json",
        "draw series --for germination-test --count 1",
        "germination count dish.model series/dish-1/photo-6.jpg --csv count.csv --json count.json --boxes boxes.csv",
        "germination follow dish.model series --every 1d --out results --json follow.json",
        "germination gain results count.csv --yield 80 --json gain.json",
    ),
    "germination-label": _make_probe(
        "label.json", "germination label germination-results tray.yaml T1 --out labelled --first 1 --json label.json"
    ),
    "calibrate": _make_probe("rehearse.json", "calibrate rehearse --seed 1 --json rehearse.json"),
    "doctor": _make_probe(
        "doctor.json", "doctor belt.yaml belt-recipe.yaml --json doctor.json", expected_statuses=_PASS_OR_FAIL
    ),
    "bench-belt": _make_probe(
        "new-bench.json",
        "bench short.yaml belt-recipe.yaml --seconds 1 --json new-bench.json",
        "bench --compare bench.json new-bench.json",
        expected_statuses=_PASS_OR_FAIL,
    ),
    "bench-tray": _make_probe(
        "new-bench.json",
        "bench tray.yaml tray-recipe.yaml --seconds 1 --json new-bench.json",
        expected_statuses=_PASS_OR_FAIL,
    ),
    "soak": _make_probe(
        "soak.json", "soak short.yaml belt-recipe.yaml --seeds 1000 --json soak.json", expected_statuses=_PASS_OR_FAIL
    ),
    "serve-belt": partial(probe_service, "belt"),
    "serve-tray": partial(probe_service, "tray"),
}

TRAINING_PROBES = {
    "fusion": _make_probe(
        "new.model compare.json",
        _DRAW_MAIZE,
        "train maize --method fusion --out new.model --classifier svm --trials 2",
        "compare maize --method fusion --sensors traces --trials 2 --json compare.json",
    ),
    "speckle-training": _make_probe(
        "new.model compare.json",
        _DRAW_SPECKLE,
        "train speckle --method speckle --out new.model --folds 1 --effort 0.02",
        "compare speckle --method speckle --map wgd --frames 32 --folds 1 --effort 0.02 --json compare.json",
    ),
    "export": _make_probe(
        "new.model export.json",
        _DRAW_SEEDS,
        "export network.onnx seeds/vetch seeds/wheat --out new.model --mm-per-px 0.05 --json export.json",
    ),
    "quantize": _make_probe(
        "new.model quantize.json", _DRAW_SEEDS, "quantize small.model seeds --out new.model --json quantize.json"
    ),
}

COMMANDS = (
    *[
        "demo",
        "capture",
        "export",
        "quantize",
        "evaluate",
        "inspect",
        "classify",
        "sort",
        "run",
        "serve",
        "control",
        "safe",
        "report",
        "lots",
    ],
    *["speckle", "ultrasound", "doctor", "bench", "soak", "draw"],
    "engine build",
    *(f"train --method {method}" for method in ("compact", "hybrid", "vgg16", "speckle", "fusion")),
    *(f"compare --method {method}" for method in ("hybrid", "speckle", "fusion")),
    *(f"germination {name}" for name in ("train", "count", "follow", "label", "gain")),
    *(
        f"calibrate {name}"
        for name in ["all", "focus", "light", "scale", "belt", "valves", "timing", "mixture", "speckle"]
    ),
    *(f"calibrate {name}" for name in ("check", "rollback", "target", "fire", "rehearse")),
)
