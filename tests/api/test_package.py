"""The installed package: its public names, its lazy imports, and its wheel."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import seedline

ROOT = Path(__file__).parents[2]


def run_python(*arguments, **options):
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)  # noqa: PLW1510
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize("name", seedline.__all__)
def test_public_name_resolves_and_is_documented(name):
    assert getattr(seedline, name) is not None
    assert f"`{name}" in (ROOT / "docs/api.md").read_text()


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="sort_recordings"):
        _ = seedline.sort_recordings


def test_every_error_has_the_common_base():
    errors = [getattr(seedline, name) for name in seedline.__all__ if name.endswith("Error")]
    assert len(errors) == 6
    assert all(issubclass(error, seedline.SeedlineError) for error in errors)


def test_package_and_command_line_import_no_numpy():
    program = "import sys, seedline.tools.cli.main; print(sorted({'numpy', 'cv2', 'torch'} & sys.modules.keys()))"
    assert run_python("-c", program).strip() == "[]"


def test_api_example_runs_from_the_wheel_beside_packages_with_the_old_names(tmp_path):
    run_python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    (wheel_path,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel_path) as wheel:
        top_level = {name.partition("/")[0] for name in wheel.namelist()}
        assert {name for name in top_level if not name.endswith(".dist-info")} == {"seedline"}
        assert "seedline/py.typed" in wheel.namelist()
        wheel.extractall(tmp_path / "site")
    project = tmp_path / "project"
    for name in ("calibration", "edge", "hardware", "models", "tools"):
        (project / name).mkdir(parents=True)
        (project / name / "__init__.py").write_text("raise RuntimeError('the wrong package was imported')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(project), str(tmp_path / "site")])}
    location = run_python("-c", "import seedline; print(seedline.__file__)", cwd=project, env=environment)
    assert Path(location.strip()).is_relative_to(tmp_path / "site")
    output = run_python(ROOT / "examples/api_example.py", cwd=project, env=environment)
    assert "Object at (200, 150): unknown" in output
    assert "Live: " in output
    assert (project / "report.html").read_text().startswith("<!")
