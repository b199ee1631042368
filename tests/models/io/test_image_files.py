import cv2
import numpy as np
import pytest
from belt_harness import render_seed_image
from PIL import Image

from seedline.models.errors import InputError
from seedline.models.io.images import list_class_images, list_images, read_image


def test_all_file_formats_decode_to_same_pixels(tmp_path, rng):
    pixels = render_seed_image("wheat", rng)
    image = Image.fromarray(pixels[..., ::-1])
    for name in ("a.PNG", "b.bmp", "c.TIF"):
        image.save(tmp_path / name)
    image.save(tmp_path / "hạt lúa.JPG", quality=98, subsampling=0)
    image.convert("RGBA").save(tmp_path / "alpha.png")
    image.convert("CMYK").save(tmp_path / "cmyk.tiff")
    for name in ("16 bits.png", "16 bits.tif"):
        cv2.imwrite(str(tmp_path / name), pixels.astype(np.uint16) * 257)
    cv2.imwrite(str(tmp_path / "12 bits.tif"), pixels.astype(np.uint16) * 16)
    (tmp_path / "loop").symlink_to(tmp_path)
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.jpeg", exif=exif, quality=98, subsampling=0)
    for system_file_name in ("Thumbs.db", ".DS_Store", "._a.PNG"):
        (tmp_path / system_file_name).write_bytes(b"\0")
    paths = list_images([tmp_path])
    assert len(paths) == 10
    for path in paths:
        assert np.abs(read_image(path) - pixels.astype(int)).mean() < 1.5, path


def test_grey_image_decodes_to_one_channel(tmp_path, rng):
    grey = render_seed_image("wheat", rng)[..., 2:]
    for name, pixels in [("a.png", grey), ("b.png", grey.astype(np.uint16) * 257), ("c.bmp", grey.repeat(3, axis=2))]:
        cv2.imwrite(str(tmp_path / name), pixels)
        assert np.array_equal(read_image(tmp_path / name), grey)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "bmp"])
@pytest.mark.parametrize("length_fraction", [0, 0.6])
def test_truncated_image_error_names_file(tmp_path, rng, suffix, length_fraction):
    data = cv2.imencode(f".{suffix}", render_seed_image("wheat", rng))[1].tobytes()
    (tmp_path / f"a.{suffix}").write_bytes(data[: int(length_fraction * len(data))])
    with pytest.raises(InputError, match=f"a.{suffix}: the file is damaged"):
        read_image(tmp_path / f"a.{suffix}")


def create_files(directory, names):
    for name in names.split():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def test_parent_directory_and_class_directories_list_same_classes(tmp_path):
    create_files(tmp_path, "a/10.png a/9.png a/monday/1.png b/1.png .git/1.png")
    classes = list_class_images([tmp_path])
    assert classes == list_class_images([tmp_path / "a", tmp_path / "b"])
    assert [path.name for path in classes["a"]] == ["9.png", "10.png", "1.png"]
    assert list(classes) == ["a", "b"]


@pytest.mark.parametrize(
    ("files", "directories", "expected"),
    [
        ("a/lot1/1.png a/lot2/1.png b/lot1/1.png", "a b", ["a", "b"]),
        ("A/x/1.png A/y/1.png A/cover.png B/X/1.png", "A B", ["x", "y"]),
        ("d/x/1.png d/y/1.png d/m.model.unfinished/0.checkpoint d/$RECYCLE.BIN/1.png", "d", ["x", "y"]),
    ],
)
def test_classes_are_inferred_from_common_directory_layouts(tmp_path, files, directories, expected):
    create_files(tmp_path, files)
    assert list(list_class_images(tmp_path / name for name in directories.split())) == expected


def test_train_and_test_directories_are_not_accepted_as_classes(tmp_path):
    create_files(tmp_path, "train/x/1.png test/x/1.png")
    with pytest.raises(InputError, match="look like parts of a data set"):
        list_class_images([tmp_path])
