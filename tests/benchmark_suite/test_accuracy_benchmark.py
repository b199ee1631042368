"""The accuracy part of `python -m benchmarks.headline`."""

import pytest
from belt_harness import RECIPE
from lab_fixtures import CLASSES, write_class_directories


@pytest.fixture(autouse=True)
def benchmarks_on_path(monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath)  # `benchmarks` is not part of the installed package


def test_split_holds_out_the_last_fifth_of_each_class(tmp_path):
    from benchmarks.accuracy import split_photographs

    training, test = split_photographs(write_class_directories(tmp_path / "photos", 10), tmp_path / "split")
    for class_name in CLASSES:
        assert {path.stem for path in (training / class_name).iterdir()} == set("01234567")
        assert {path.stem for path in (test / class_name).iterdir()} == set("89")


def test_accuracy_is_counted_in_the_bins(tmp_path):
    from benchmarks.accuracy import measure_class_accuracy, write_test_profile
    from benchmarks.line_profile import build_standard_line

    photographs = write_class_directories(tmp_path / "photos", 20, columns=5)
    profile_path = write_test_profile(build_standard_line(0.11), tmp_path / "machine.yaml", photographs, 0.05)
    result = measure_class_accuracy(profile_path, RECIPE, lot_count=2)
    assert result.seed_count == pytest.approx(2000, rel=0.15)
    assert result.off_type_removal > 0.95
    assert result.good_loss < 0.1
