"""The install script, on a fake Jetson root directory whose programs only record their calls."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "deploy" / "install-jetson.sh"
METADATA = """\
Metadata-Version: 2.1
Name: seedline
Version: 1
Requires-Dist: numpy>=1.25
Requires-Dist: opencv-python-headless>=4.8
Requires-Dist: tomli; python_version < '3.11'
Requires-Dist: harvesters>=1.4.3; extra == 'genicam'
Requires-Dist: torch>=2.6; extra == 'train'
"""
RECORD_CALL_COMMAND = 'echo "${0##*/} $* ${CUDA_ROOT:+with $(command -v nvcc)}" >>"$SEEDLINE_ROOT/calls"'
FAKE_PYTHON_SCRIPT = f"""{RECORD_CALL_COMMAND}
case "$*" in
*"${{BROKEN:-nothing}}"*) exit 1 ;;
*"-m venv"*) mkdir -p "${{@: -1}}/bin" && touch "${{@: -1}}/pyvenv.cfg" && cp "$0" "${{@: -1}}/bin/python" ;;
"-I - "*) PYTHONPATH=$SEEDLINE_ROOT exec "{sys.executable}" - "$3" ;;
esac"""


@pytest.fixture
def root(tmp_path):
    programs = {
        "usr/bin/python3": FAKE_PYTHON_SCRIPT,
        "usr/bin/apt-get": RECORD_CALL_COMMAND,
        "usr/bin/usermod": RECORD_CALL_COMMAND,
        "usr/bin/id": "echo ${USER_ID:-0}",
        "usr/local/cuda/bin/nvcc": "",
    }
    files = {name: f"#!/usr/bin/env bash\n{body}\n" for name, body in programs.items()} | {
        "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 38968081\n",
        "seedline-1.dist-info/METADATA": METADATA,
        "usr/lib/python3/dist-packages/numpy-1.21.5.egg-info": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    return tmp_path


def run_installer(root, *options, **variables):
    variables |= {"SEEDLINE_ROOT": str(root), "PATH": f"{root}/usr/bin:{os.environ['PATH']}", "SUDO_USER": "pat"}
    return subprocess.run([SCRIPT, *options], env=variables, cwd=root, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("release", ["R36 (release), REVISION: 4.3", "R38 (release), REVISION: 2.1"])
def test_installer_keeps_system_opencv_and_pins_numpy(root, release):
    (root / "etc/nv_tegra_release").write_text(f"# {release}, GCID: 1")
    assert [run_installer(root).returncode for _ in range(2)] == [0, 0]
    prefix = root / "opt/seedline"
    calls = (root / "calls").read_text()
    assert f"venv --system-site-packages {prefix}" in calls
    assert (prefix / "requirements.txt").read_text() == "numpy>=1.25\ntomli; python_version < '3.11'\n"
    assert (prefix / "constraints.txt").read_text() == "numpy<2\n"
    assert f"--constraint {prefix}/constraints.txt pycuda>=2025.1.2 with {root}/usr/local/cuda/bin/nvcc" in calls
    assert "usermod --append --groups video,dialout pat" in calls
    assert (root / "usr/local/bin/seedline").readlink() == prefix / "bin/seedline"
    assert "latency_timer" in (root / "etc/udev/rules.d/60-seedline.rules").read_text()


def test_installer_applies_options_on_numpy_2(root):
    (root / "usr/lib/python3/dist-packages/numpy-2.2.4.dist-info").mkdir()
    assert run_installer(root, "--prefix", "my line", "--genicam").returncode == 0
    assert (root / "my line/requirements.txt").read_text().endswith("\nharvesters>=1.4.3\n")
    assert (root / "my line/constraints.txt").read_text() == ""


@pytest.mark.parametrize(
    ("release", "options", "variables", "expected_error"),
    [
        ("", [], {}, "not a Jetson"),
        ("# R36 (release), REVISION: 3.0", [], {}, "Install JetPack 6.1"),
        (None, [], {"USER_ID": "1000"}, "needs root"),
        (None, [], {"BROKEN": "find_spec('tensorrt')"}, "no tensorrt. Run: sudo apt install nvidia-jetpack"),
        (None, ["--prefix", "usr"], {}, "holds something else"),
        (None, ["--prefix"], {}, "needs a directory"),
        (None, ["--fast"], {}, "Unknown option"),
    ],
)
def test_installer_rejects_invalid_setup_before_any_change(root, release, options, variables, expected_error):
    if release is not None:
        (root / "etc/nv_tegra_release").write_text(release)
    (root / "calls").touch()
    run = run_installer(root, *options, **variables)
    assert run.returncode
    assert expected_error in run.stderr
    assert "apt-get" not in (root / "calls").read_text()


def test_installer_fails_if_libraries_cannot_be_imported(root):
    run = run_installer(root, BROKEN="import cv2")
    assert run.returncode == 1
    assert "seedline doctor" in run.stderr
