"""`seedline speckle`: input formats, outputs and errors."""

import csv
import json
import shutil
import tracemalloc

import cv2
import numpy as np
import pytest
from PIL import Image
from speckle_harness import SpeckleHarness, compute_stack_map

from seedline.hardware.errors import RecordingError
from seedline.models.errors import InputError
from seedline.models.speckle.dataset import read_speckle_dataset
from seedline.models.speckle.map_types import MapKind
from seedline.models.speckle.regions import find_regions
from seedline.tools.cli.commands.speckle import ColourChannel, analyze_speckle


@pytest.fixture(scope="module")
def stack():
    return SpeckleHarness((1, 1, 0, 1, 1, 1)).record_frames(16)


def convert_to_colour(stack):
    return np.stack([stack // 9, stack // 5, stack], axis=-1)


def save_recording(frames, path):
    if path.suffix == ".npy":
        np.save(path, frames)
    elif path.suffix == ".tif":
        assert cv2.imwritemulti(str(path), list(frames))
    elif path.suffix == ".mkv":
        depth = cv2.CV_8U if frames.dtype == np.uint8 else cv2.CV_16U
        options = [cv2.VIDEOWRITER_PROP_DEPTH, depth, cv2.VIDEOWRITER_PROP_IS_COLOR, frames.ndim - 3]
        code = cv2.VideoWriter.fourcc(*"FFV1")
        size = frames.shape[2:0:-1]
        video = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, code, 30, size, options)
        for frame in frames:
            video.write(frame)
        video.release()
    else:
        path.mkdir()
        for number, frame in enumerate(frames, 1):
            cv2.imwrite(str(path / f"frame_{number}.png"), frame)
    return path


def run_map_command(path, **options):
    analyze_speckle(path, map_path=path.with_name("map.npy"), **options)
    return np.load(path.with_name("map.npy"))


@pytest.mark.parametrize("name", ["stack.npy", "stack.tif", "stack.mkv", "frames"])
def test_all_recording_formats_give_same_map(tmp_path, stack, name):
    expected = compute_stack_map(stack, MapKind.WGD)
    for variant, frames, scale in (
        ("grey", stack, 1),
        ("colour", convert_to_colour(stack), 1),
        ("16-bit", 16 * stack.astype(np.uint16), 16),
    ):
        np.testing.assert_allclose(
            run_map_command(save_recording(frames, tmp_path / f"{variant}-{name}")), scale * expected
        )


def test_channel_and_frames_options_select_input(tmp_path, stack):
    actual = run_map_command(
        save_recording(convert_to_colour(stack), tmp_path / "frames"),
        map_kind=MapKind.GD,
        channel=ColourChannel.GREEN,
        max_frames=9,
    )
    np.testing.assert_allclose(actual, compute_stack_map(stack[:9] // 5, MapKind.GD))


@pytest.mark.parametrize(
    "convert",
    [
        lambda frames: frames.astype(np.int64),
        lambda frames: frames.astype(">u2"),
        lambda frames: frames.astype(np.float16),
        np.asfortranarray,
        lambda frames: convert_to_colour(frames)[..., ::-1],
        lambda frames: convert_to_colour(frames).transpose(0, 3, 1, 2).copy(),
    ],
)
def test_map_is_independent_of_array_dtype_and_layout(tmp_path, stack, convert):
    np.testing.assert_allclose(
        run_map_command(save_recording(convert(stack), tmp_path / "stack.npy")), compute_stack_map(stack, MapKind.WGD)
    )


def test_unit_range_floats_give_same_seeds_in_input_scale(tmp_path, stack):
    tables = []
    for frames in (stack, stack / 255):
        analyze_speckle(save_recording(frames, tmp_path / "stack.npy"), csv_path=tmp_path / "seeds.csv")
        rows = csv.DictReader((tmp_path / "seeds.csv").read_text().splitlines())
        tables.append(np.array([[float(row[kind.value]) for kind in MapKind] for row in rows]))
    assert len(tables[0]) == 5
    np.testing.assert_allclose(tables[1] * (255, 255, 1, 1), tables[0], rtol=0.01)


@pytest.mark.parametrize(
    ("name", "divisors", "expected_message"),
    [("frames", (9, 1, 9), "--channel green"), ("stack.npy", (2, 2, 3), "If it is RGB")],
)
def test_warns_when_channel_may_be_wrong(tmp_path, stack, capsys, name, divisors, expected_message):
    run_map_command(save_recording(stack[..., None] // np.array(divisors, np.uint8), tmp_path / name))
    assert expected_message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["stack.npy", "frames"])
@pytest.mark.parametrize("kind", MapKind)
def test_peak_memory_does_not_grow_with_frame_count(tmp_path, rng, monkeypatch, kind, name):
    stack = rng.integers(0, 256, (96, 181, 203), np.uint8)
    path = save_recording(stack, tmp_path / name)
    expected = compute_stack_map(stack, kind)
    for constant_prefix in (
        "seedline.models.speckle.activity_maps._CHUNK",
        "seedline.models.speckle.activity_maps._STRIP",
        "seedline.tools.lab.speckle.stack_reader._MAPPED",
    ):
        monkeypatch.setattr(f"{constant_prefix}_BYTES", 100_000)
    np.testing.assert_allclose(run_map_command(path, map_kind=kind), expected)
    peaks = []
    for frames in (24, 96):
        tracemalloc.start()
        run_map_command(path, map_kind=kind, max_frames=frames)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < stack[24:].nbytes / 3


def test_command_writes_map_plot_csv_and_json(seedline, tmp_path, stack):
    save_recording(stack, tmp_path / "$x_1$.npy")
    seedline(
        "speckle",
        "$x_1$.npy",
        "--method",
        "Fujii",
        "--out",
        "m.npy",
        "--plot",
        "m.png",
        "--csv",
        "m.csv",
        "--json",
        "m.json",
    )
    values = np.load(tmp_path / "m.npy")
    np.testing.assert_allclose(values, compute_stack_map(stack, MapKind.FUJII))
    assert len(Image.open(tmp_path / "m.png").getcolors(1 << 20)) > 200
    rows = list(csv.DictReader((tmp_path / "m.csv").read_text().splitlines()))
    assert [(float(row["x_px"]) // 68, float(row["y_px"]) // 68) for row in rows] == [
        (0, 0),
        (1, 0),
        (0, 1),
        (1, 1),
        (2, 1),
    ]
    document = json.loads((tmp_path / "m.json").read_text())
    assert (document["map"], document["map_mean"]) == ("fujii", pytest.approx(values.mean()))
    assert [seed["gd"] for seed in document["seeds"]] == [float(row["gd"]) for row in rows]
    for row, region in zip(rows, find_regions(stack[0], 2.6), strict=True):
        seed_pixels = stack[(slice(None), *region.box)][:, region.mask]
        # A seed has its own WGD weights.
        assert float(row["wgd"]) == pytest.approx(compute_stack_map(seed_pixels, MapKind.WGD).mean(), rel=0.05)
        assert not row["fault"]


def test_invalid_recording_is_mapped_with_warning_but_not_stored(tmp_path, capsys):
    harness = SpeckleHarness()
    path = save_recording(harness.record_frames(40, harness.inject_impact), tmp_path / "stack.npy")
    assert run_map_command(path).any()
    assert "jumped at frame 22" in capsys.readouterr().err
    with pytest.raises(InputError, match="impact"):
        analyze_speckle(path, seed_directory=tmp_path / "viable", fps=30)
    assert not (tmp_path / "viable").exists()


def test_missing_and_repeated_frames_are_reported(tmp_path, stack, capsys):
    directory = save_recording(stack, tmp_path / "frames")
    (directory / "frame_10.png").unlink()
    shutil.copy(directory / "frame_3.png", directory / "frame_4.png")
    run_map_command(directory)
    stderr = capsys.readouterr().err
    assert "frame_11.png follows frame_9.png" in stderr
    assert "repeats at frame 4" in stderr


@pytest.mark.parametrize("level", [0, 90])
def test_constant_stack_gives_zero_map_and_no_seeds(tmp_path, level):
    path = save_recording(np.full((4, 40, 40), level, np.uint8), tmp_path / "stack.npy")
    assert not run_map_command(path, csv_path=tmp_path / "seeds.csv").any()
    assert len((tmp_path / "seeds.csv").read_text().splitlines()) == 1


@pytest.mark.parametrize(
    ("frames", "expected_message"),
    [
        (np.zeros((1, 9, 9), np.uint8), "one frame"),
        (np.zeros((9, 9), np.uint8), "shape"),
        (np.full((3, 9, 9), np.nan), "not levels"),
        (np.full((3, 9, 9), -1), "not levels"),
        (np.zeros((20_001, 2, 2), np.uint8), "--frames 20000"),
    ],
)
def test_invalid_stack_is_rejected_without_output(tmp_path, frames, expected_message):
    with pytest.raises(InputError, match=expected_message):
        run_map_command(save_recording(frames, tmp_path / "stack.npy"))
    assert [path.name for path in tmp_path.iterdir()] == ["stack.npy"]


def test_map_path_with_wrong_suffix_is_rejected(tmp_path, stack):
    with pytest.raises(InputError, match="--csv for a table"):
        analyze_speckle(save_recording(stack, tmp_path / "stack.npy"), map_path=tmp_path / "map.csv")


def test_truncated_tiff_is_rejected(tmp_path, stack):
    path = save_recording(stack, tmp_path / "stack.tif")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(RecordingError, match="or is not a TIFF"):
        run_map_command(path)


def test_stored_maps_are_independent_of_bit_depth_and_not_duplicated(tmp_path, stack):
    for _ in range(2):
        analyze_speckle(save_recording(stack, tmp_path / "a.npy"), seed_directory=tmp_path / "data/8-bit", fps=30)
    analyze_speckle(
        save_recording(16 * stack.astype(np.uint16), tmp_path / "b.npy"),
        seed_directory=tmp_path / "data/16-bit",
        fps=30,
    )
    dataset = read_speckle_dataset([tmp_path / "data"])
    assert (dataset.labels.tolist(), dataset.simulated) == ([0] * 5 + [1] * 5, False)
    means = [seed.maps[MapKind.GD, 16].mean() for seed in dataset.read_maps(MapKind.GD, 16)]
    assert means[:5] == pytest.approx(means[5:], rel=0.03)
