"""Loading of annotations in each label format and directory layout."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from seedline.models.errors import InputError
from seedline.models.germination.annotations.label_mapping import LabelMapping
from seedline.models.germination.annotations.loader import load_annotations
from seedline.tools.synthetic.dishes import write_labelled_dishes

BOXES = [[20, 10, 60, 30], [100, 50, 140, 90]]  # the first has germinated
YOLO = "0 0.2 0.2 0.2 0.2\n1 0.6 0.7 0.2 0.4\n"
NAMES = "names: ['Germinated', 'Not germinated']"
CSV = "image,label,xmin,ymin,xmax,ymax\na.jpg,germinated,20,10,60,30\na.jpg,ungerminated,100,50,140,90\n"
VOC = """<annotation><filename>renamed.jpg</filename><size><width>200</width><height>100</height></size>
<object><name>pg_el</name><bndbox><xmin>20</xmin><ymin>10</ymin><xmax>60</xmax><ymax>30</ymax></bndbox></object>
<object><name>pg_im</name><bndbox><xmin>100</xmin><ymin>50</ymin><xmax>140</xmax><ymax>90</ymax></bndbox></object>
</annotation>"""
COCO = json.dumps(
    {
        "images": [{"id": 7, "file_name": "C:\\lab\\A.JPG", "width": 200, "height": 100}],
        "categories": [{"id": 0, "name": "seeds"}, {"id": 1, "name": "sprouted"}, {"id": 2, "name": "non_germinated"}],
        "annotations": [
            {"id": 1, "image_id": 7, "category_id": 1, "bbox": [20, 10, 40, 20]},
            {"id": 2, "image_id": 7, "category_id": 2, "bbox": [100, 50, 40, 40]},
        ],
    }
).replace('{"id": 2, "image', '\n\n{"id": 2, "image')


@pytest.fixture(autouse=True)
def isolated_working_directory(tmp_path, monkeypatch):
    (tmp_path / "lab/work/set").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "lab/work/set")


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            Image.new("RGB", (200, 100)).save(name)
        else:
            Path(name).write_text(text)


@pytest.mark.parametrize(
    ("files", "paths"),
    [
        ({"a.jpg": None, "boxes.csv": CSV}, [".", "a.jpg", "boxes.csv"]),
        ({"images/a.png": None, "boxes.csv": "Trial 3\n\n" + CSV.upper().replace(",", ";")}, [".", "images"]),
        ({"a.jpg": None, "a.txt": YOLO, "classes.txt": "germinated\ndead\n", "notes.txt": "hello"}, [".", "a.txt"]),
        (
            {"valid/images/a.rf.1.jpg": None, "valid/labels/a.rf.1.txt": YOLO, "data.yaml": NAMES},
            [".", "data.yaml", "valid", "valid/images", "valid/labels", "valid/images/a.rf.1.jpg"],
        ),
        (
            {"images/train/a.jpg": None, "images/val/a.jpg": None, "labels/train/a.txt": YOLO, "labels/val/a.txt": ""}
            | {"seeds.yml": "names:\n  0: yes\n  1: no"},
            ["images/train", "labels/train"],
        ),
        ({"a.jpg": None, "a.txt": "0 .1 .1 .3 .1 .3 .3\n1 .6 .7 .2 .4 .99", "data.yaml": NAMES}, ["."]),
        ({"JPEGImages/a.jpg": None, "Annotations/a.xml": VOC}, [".", "JPEGImages", "Annotations/a.xml"]),
        ({"a.jpg": None, "a.xml": VOC, "boxes.csv": CSV, "counts.csv": "file,seeds\na.jpg,2"}, ["."]),
        (
            {"train/a.jpg": None, "val/a.jpg": None, "annotations/instances_train.json": COCO},
            [".", "train", "annotations"],
        ),
        ({"x/a.jpg": None, "b.csv": CSV.replace("a.jpg", "x/a.jpg") + "gone/a.jpg,dead,1,1,9,9"}, [".", "x", "b.csv"]),
        ({"train/a.jpg": None, "train/_annotations.coco.json": COCO, "other.json": "[1]"}, [".", "train"]),
        ({"a.jpg": None, "b.csv": "file,germinated,left,top,width,height\na,1,20,10,40,20\na,0,100,50,40,40"}, ["."]),
    ],
)
def test_every_format_and_layout_gives_the_same_boxes(files, paths):
    write_files(files)
    for path in paths:
        (image,) = load_annotations([Path(path)])
        assert image.boxes == pytest.approx(np.array(BOXES))
        assert image.germinated.tolist() == [True, False]
        assert "val/" not in str(image.path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("b.csv", CSV.replace("140", "240"), r"b.csv, line 3: .* outside a.jpg"),
        ("b.csv", CSV.replace("ungerm", "ungrem"), r"b.csv, line 3: the label 'ungreminated' is unknown"),
        ("b.csv", CSV.replace("60", "10"), r"b.csv, line 2: .* less than a pixel"),
        ("b.csv", CSV.replace("60", "nan"), r"b.csv, line 2"),
        ("b.csv", CSV.replace("20", '"1,020"'), r"b.csv, line 2: .* decimals or thousands"),
        ("b.csv", CSV + ",dead,1,1,9,9", r"b.csv, line 4: it names no image"),
        ("b.csv", CSV + "a.jpg,,,1,9,9", r"b.csv, line 4: xmin is ''"),
        ("a.txt", YOLO.replace("0.6", "1.6"), r"a.txt, line 2: .* outside"),
        ("a.txt", YOLO + "\n2 .5 .5 .1 .1", r"a.txt, line 4: the label '2' is unknown"),
        ("a.txt", "0 .5 .5", r"a.txt, line 1: a line needs"),
        ("a.xml", VOC.replace("90", "190"), r"a.xml, line 3: .* outside"),
        ("a.xml", VOC.replace("pg_el", "mould"), r"a.xml, line 2: the label 'mould'"),
        ("a.xml", VOC.replace("200", "400"), r"a.xml: it is for an image of 400x100"),
        ("a.xml", VOC[:-5], r"a.xml, line 4: the XML is damaged"),
        ("b.json", COCO.replace("[100", "[-100"), r"b.json, line 3, annotation 2: .* outside"),
        ("b.json", COCO[:-5], r"b.json, line 3: the JSON is damaged"),
        ("b.csv", CSV.replace("a.jpg", "b.jpg"), r"every labelled image is missing, such as b.jpg"),
        ("b.csv", "a,b\n1,2", r"no image with labels was found"),
    ],
)
def test_invalid_label_error_names_file_and_line(name, text, message):
    write_files({"a.jpg": None, "data.yaml": NAMES, name: text})
    with pytest.raises(InputError, match=message):
        load_annotations([Path()])


def test_class_index_without_name_requires_a_mapping():
    write_files({"a.jpg": None, "a.txt": YOLO + "2 .5 .5 1 1"})
    with pytest.raises(InputError, match="line 1: the label '0' is unknown"):
        load_annotations([Path()])
    (image,) = load_annotations([Path()], LabelMapping(germinated=["1"], ungerminated=["0"], ignored=["2"]))
    assert image.germinated.tolist() == [False, True]


def test_unlabelled_image_is_skipped_and_empty_dish_is_loaded():
    write_files({"a.jpg": None, "empty.jpg": None, "new.jpg": None, "boxes.csv": CSV + "empty.jpg,,,,,\n"})
    warnings = []
    images = load_annotations([Path()], warn=warnings.append)
    assert [(image.path.name, len(image.boxes)) for image in images] == [("a.jpg", 2), ("empty.jpg", 0)]
    assert "new.jpg" in warnings[0]


def test_conflicting_label_files_are_refused():
    write_files({"a.jpg": None, "a.xml": VOC.replace("pg_im", "pg_el"), "boxes.csv": CSV})
    with pytest.raises(InputError, match="boxes.csv: it disagrees with a.xml"):
        load_annotations([Path()])


def test_boxes_refer_to_image_after_exif_orientation():
    write_files({"a.txt": YOLO, "data.yaml": NAMES})
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (100, 200)).save("a.jpg", exif=exif)
    assert load_annotations([Path()])[0].boxes == pytest.approx(np.array(BOXES))


def test_synthetic_dish_labels_lie_on_seeds(rng):
    write_labelled_dishes(Path("synthetic"), 2, rng, (900, 600))
    for image in load_annotations([Path("synthetic")]):
        grey = np.asarray(Image.open(image.path).convert("L"))
        x, y = ((image.boxes[:, :2] + image.boxes[:, 2:]) / 2).astype(int).T
        assert len(x) == 50
        assert (grey[y, x] < 135).all()


def test_crowd_box_is_masked_and_not_counted():
    document = json.loads(COCO)
    warnings = []
    document["annotations"].append({"id": 3, "image_id": 7, "category_id": 0, "bbox": [90, 40, 90, 60], "iscrowd": 1})
    write_files({"a.json": json.dumps(document)})
    pixels = np.full((100, 200), 200, np.uint8)
    pixels[60:80, 110:170] = 20  # half in the second seed's box, and half in the crowd alone
    Image.fromarray(pixels).save("a.png")
    (image,) = load_annotations([Path()], warn=warnings.append)
    assert image.boxes.tolist() == BOXES and "annotation 3" in warnings[0]
    assert image.read_image()[70, [120, 160], 0].tolist() == [20, 200]
