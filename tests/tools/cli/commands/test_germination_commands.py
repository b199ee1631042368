"""The germination commands on synthetic dishes, with a stub detector that returns the ground truth."""

import csv
import json
import os
import shutil
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from tray_harness import open_tray_harness
from typer.testing import CliRunner

from seedline.models.errors import InputError
from seedline.models.germination.annotations.loader import load_annotations
from seedline.models.germination.detection.boxes import Detections, concatenate_detections
from seedline.models.io.images import read_image
from seedline.tools.cli.commands import germination
from seedline.tools.synthetic.dishes import write_dish_time_series


@pytest.fixture(scope="module")
def synthetic_directory(tmp_path_factory):
    write_dish_time_series(directory := tmp_path_factory.mktemp("synthetic"), 2, np.random.default_rng(3), (480, 360))
    return directory


@pytest.fixture(scope="module")
def ground_truth(synthetic_directory):
    return {f"{image.path.parent.name}/{image.path.name}": image for image in load_annotations([synthetic_directory])}


@pytest.fixture
def run_command(synthetic_directory, ground_truth, tmp_path, monkeypatch):
    detections_by_pixels = {
        read_image(image.path).tobytes(): Detections(image.boxes, np.ones(50), image.germinated.astype(float))[
            np.arange(50)[::-1]
        ]
        for image in ground_truth.values()
    }
    detector = SimpleNamespace(
        detect_seeds=lambda pixels: detections_by_pixels.get(pixels.tobytes(), concatenate_detections([]))
    )
    monkeypatch.setattr(germination, "_open_detector", lambda *_: nullcontext(detector))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(synthetic_directory, "lot")
    return lambda command_line: CliRunner().invoke(germination.app, command_line.split(), catch_exceptions=False).output


def read_csv_rows(name):
    with Path(name).open(newline="") as file:
        return list(csv.DictReader(file))


def test_count_writes_one_row_per_image_and_marks_empty_dish(run_command, ground_truth):
    Image.new("L", (300, 200), 170).save("=empty.png")
    run_command(
        "count m lot/dish-1/photo-4.jpg =empty.png --csv counts.csv --annotate marked --boxes new/found.csv --seeds 49"
    )
    dish, empty_dish = read_csv_rows("counts.csv")
    germinated = ground_truth["dish-1/photo-4.jpg"].germinated.sum()
    assert (dish["file"], dish["seeds"], dish["germinated"]) == ("lot/dish-1/photo-4.jpg", "50", str(germinated))
    assert float(dish["percent_low"]) < float(dish["percent"]) == 2 * germinated < float(dish["percent_high"])
    assert dish["note"] == "49 were sown"
    assert (empty_dish["file"], empty_dish["seeds"], empty_dish["percent"], empty_dish["note"]) == (
        "'=empty.png",
        "0",
        "",
        "empty",
    )
    assert sorted(path.name for path in Path("marked").rglob("*.jpg")) == [
        "=empty.png.counted.jpg",
        "photo-4.counted.jpg",
    ]
    assert [image.germinated.sum() for image in load_annotations([Path("new/found.csv")])] == [germinated, 0]
    run_command("count m lot/dish-1/photo-4.jpg =empty.png --json counts.json")
    dish, empty_dish = json.loads(Path("counts.json").read_text())["photographs"]
    assert (dish["percent"], empty_dish["file"], empty_dish["percent"]) == (2 * germinated, "=empty.png", None)


def test_follow_reports_emergence_times_and_applies_corrections(run_command, ground_truth):
    run_command("follow m lot --out results --json results/figures.json")
    states = np.array([ground_truth[f"dish-2/photo-{index}.jpg"].germinated for index in range(1, 7)])
    expected = [["0", "24", "36", "48", "72", "96"][seed.argmax()] if seed.any() else "" for seed in states.T]
    assert [row["hours"] for row in read_csv_rows("results/seeds.csv") if row["dish"] == "dish-2"] == expected
    assert [int(row["germinated"]) for row in read_csv_rows("results/curve.csv")[6:]] == states.sum(axis=1).tolist()
    document = json.loads(Path("results/figures.json").read_text())
    assert (document["seeds"], document["dishes"]["dish-2"]["curve"][-1]["germinated"]) == (100, states[-1].sum())

    corrections_path = Path("results/corrections.csv")
    corrections_path.write_text(
        text := f"{corrections_path.read_text()}dish-2,{expected.index('') + 1},germinated,48\n"
    )
    run_command("follow m lot --out results")
    assert int(read_csv_rows("results/dishes.csv")[1]["germinated"]) == states[-1].sum() + 1
    assert "corrected by a person" in Path("results/report.html").read_text()
    assert corrections_path.read_text() == text

    os.utime("results/dishes.csv", (0, 0))
    with pytest.raises(InputError, match="corrections.csv: it is newer than the results"):
        run_command("gain results results")


def test_follow_refuses_correction_when_seed_number_has_changed(run_command):
    run_command("follow m lot/dish-2 --out results")
    Path("results/corrections.csv").write_text("seed,state\n1,dead")
    previous_text = Path("results/seeds.csv").read_text()
    Path("lot/dish-2/photo-1.jpg").unlink()
    with pytest.raises(InputError, match="corrections.csv, line 2: seed 1 of dish-2 is not the one"):
        run_command("follow m lot/dish-2 --out results")
    assert Path("results/seeds.csv").read_text() == previous_text


def test_empty_dish_has_no_percentage_and_its_name_is_escaped(run_command):
    Path("<b>").mkdir()
    for day in (1, 2):
        Image.new("L", (300, 200), 170).save(f"<b>/day{day}.png")
    run_command("follow m <b> --out results")
    assert [(row["seeds"], row["percent"]) for row in read_csv_rows("results/dishes.csv")] == [("0", "")]
    assert "&lt;b&gt; is empty" in Path("results/report.html").read_text()


def test_follow_refuses_non_empty_output_directory(run_command):
    with pytest.raises(InputError, match="lot: the directory is not empty"):
        run_command("follow m lot --out lot")


def test_gain_reports_newcombe_interval_and_unsorted_emergence(run_command):
    Path("accepted.csv").write_text("file,seeds,germinated\na,50,40\nb,20,16\nempty,0,0\nTotal,70,56\n")
    Path("rejected.csv").write_text("Seeds;Germinated\n80;48\n")
    assert "70 seeds in 2 dishes" in run_command("gain accepted.csv rejected.csv --yield 75% --json gain.json")
    gain = json.loads(Path("gain.json").read_text())
    assert gain["difference"] == pytest.approx({"share": 0.2, "low": 0.0524, "high": 0.3339}, abs=1e-4)
    assert (gain["unsorted"], gain["gain"]["share"], gain["germinable_lost"]) == pytest.approx((0.75, 0.05, 0.2))
    with pytest.raises(InputError, match="Write 85 for 85%"):
        run_command("gain accepted.csv rejected.csv --yield 0.75")


@pytest.fixture(scope="module")
def tray_lot(tmp_path_factory):
    """A profile's path, and the simulator's number of each accepted seed. A seed's speckle map holds its number."""
    directory = tmp_path_factory.mktemp("station")
    with open_tray_harness(directory / "tray-records", simulation={"empty_share": 0.02, "double_share": 0.02}) as tray:
        tray.run_for(600, until=lambda: len(tray.accepted) > 104)
        tray.stop_and_drain()
    (directory / "tray.yaml").write_text("version: 1")
    return directory / "tray.yaml", [seed.number for (seed,) in tray.accepted]


def test_label_assigns_each_map_the_state_of_the_seed_sown_in_its_order(run_command, ground_truth, tray_lot):
    machine, bin_numbers = tray_lot
    germinated = np.concatenate([ground_truth[f"dish-{dish}/photo-6.jpg"].germinated for dish in (1, 2)])

    def label_maps():
        run_command("follow m lot --out results")
        run_command(f"label results {machine} peas --out maps --first 3 --json labels.json")
        return sorted((np.load(path).item(), path.parent.name == "viable") for path in Path("maps").glob("*/*.npy"))

    assert label_maps() == sorted(zip(bin_numbers[2:], germinated, strict=False))
    assert json.loads(Path("labels.json").read_text())["viable"] == germinated.sum()
    germinated[50] ^= True
    Path("results/corrections.csv").write_text(f"dish,seed,state\ndish-2,1,{'yes' if germinated[50] else 'no'}")
    assert label_maps() == sorted(zip(bin_numbers[2:], germinated, strict=False))

    with pytest.raises(InputError, match=f"the dishes hold 100 seeds, but the lot's accept bin has {len(bin_numbers)}"):
        run_command(f"label results {machine} peas --out maps")
    Path("results/corrections.csv").write_text("dish,seed,state\ndish-1,14,not a seed")
    with pytest.raises(InputError, match="the rows of dish-1 have 10, 9, 10, 10, 10 seeds"):
        label_maps()
    assert "at a yield of" in run_command(f"gain results results --machine {machine}")
