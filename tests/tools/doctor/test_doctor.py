import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from seedline.hardware.cameras.base import Frame
from seedline.tools.doctor import library_checks, link_checks, system_checks
from seedline.tools.doctor.context import CheckContext, HostSystem, ProbeResult
from seedline.tools.doctor.device_checks import measure_frame_rate
from seedline.tools.doctor.runner import run_checks

JETSON = {
    "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 38968081, BOARD: generic",
    "proc/device-tree/model": "NVIDIA Jetson Orin Nano\0",
    "etc/nvpmodel.conf": "# < POWER_MODEL ID=9 NAME=99W >\n< POWER_MODEL ID=0 NAME=15W >\n"
    "< POWER_MODEL ID=1 NAME=25W >\n< POWER_MODEL ID=2 NAME=MAXN_SUPER >",
    "var/lib/nvpmodel/status": "pmode:0002",
    "sys/devices/system/cpu/cpu0/cpufreq/scaling_min_freq": "1728000",
    "sys/devices/system/cpu/cpu0/cpufreq/scaling_max_freq": "1728000",
    "etc/group": "dialout:x:20:pat\nvideo:x:44:pat",
    "usr/lib/python3.10/dist-packages/cv2/__init__.py": "",
}
FTDI = {"dev/ttyUSB0": "", "sys/class/tty/ttyUSB0/device/latency_timer": "16\n"}
NO_GPU = ProbeResult({"problem": "TensorRT cannot be loaded. Install JetPack."})


def make_library_probe(version, **metadata):
    return ProbeResult({"version": version, "file": "/venv/cv2/__init__.py"} | metadata)


@pytest.fixture
def make_host(tmp_path):
    def build_host(files=(), **probes):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        probes = {
            "numpy": make_library_probe("1.26.4"),
            "cv2": make_library_probe("4.8.0", gstreamer=True),
            "numba": make_library_probe("0.60.0"),
            "onnxruntime": make_library_probe("1.23.2"),
            "gpu": ProbeResult({"tensorrt": "10.3.0", "pycuda": "2025.1.2", "gpu": "Orin", "problem": None}),
        } | probes

        def run_probe(code):
            return next(probe for name, probe in probes.items() if name in code.splitlines()[0])

        return HostSystem(tmp_path, run_probe, lambda _: True, user_id=1000, group_ids=(20, 44), priority_limit=90)

    return build_host


def collect_messages(status, host, profile=None, checks=None):
    context = CheckContext(host, profile)
    results = run_checks(context, checks) if checks else run_checks(context)
    return {result.title: f"{result.detail} {result.remedy}" for result in results if result.status == status}


def make_profile(driver="file", runtime="auto"):
    return SimpleNamespace(
        cameras={"camera": SimpleNamespace(driver=driver)}, inference=SimpleNamespace(runtime=runtime)
    )


def test_correctly_configured_jetson_has_no_failures_or_notes(make_host):
    assert collect_messages("fail", make_host(JETSON)) == collect_messages("note", make_host(JETSON)) == {}


def test_missing_optional_features_on_pc_are_notes(make_host):
    pc = make_host({"etc/group": JETSON["etc/group"]}, gpu=NO_GPU, cv2=make_library_probe("5.1.0", gstreamer=False))
    pc = replace(pc, group_ids=(), priority_limit=0)
    assert collect_messages("fail", pc) == {}
    assert set(collect_messages("note", pc)) == {
        "GStreamer",
        "Jetson",
        "GPU",
        "Group video",
        "Group dialout",
        "Real-time priority",
    }
    gpu_profile = make_profile("csi", "tensorrt")
    assert set(
        collect_messages("fail", pc, gpu_profile, [system_checks.check_gpu, library_checks.check_gstreamer])
    ) == {
        "GPU",
        "GStreamer",
    }


@pytest.mark.parametrize(
    ("files", "probes", "check", "expected_text"),
    [
        ({"var/lib/nvpmodel/status": "pmode:0000 fmode:quiet"}, {}, "Power mode", "sudo nvpmodel -m 2"),
        ({"etc/nv_tegra_release": "# R36 (release), REVISION: 3.0,"}, {}, "Jetson", "JetPack 6.1"),
        ({}, {"gpu": NO_GPU}, "GPU", "Install JetPack"),
        ({}, {"gpu": ProbeResult(error="it crashes Python")}, "GPU", "crashes Python"),
        ({}, {"cv2": make_library_probe("4.11.0", gstreamer=False)}, "GStreamer", "pip uninstall opencv-python"),
        ({}, {"cv2": make_library_probe("4.5.4", gstreamer=True)}, "OpenCV", "older than 4.8"),
    ],
)
def test_jetson_fault_fails_one_check_with_remedy(make_host, files, probes, check, expected_text):
    failures = collect_messages("fail", make_host(JETSON | files, **probes))
    assert list(failures) == [check]
    assert expected_text in failures[check]


def test_highest_power_budget_passes_and_scaling_clocks_give_note(make_host):
    changes = {"var/lib/nvpmodel/status": "pmode:0001", "sys/devices/system/cpu/cpu0/cpufreq/scaling_min_freq": "1"}
    assert collect_messages("fail", make_host(JETSON | changes)) == {}
    assert list(collect_messages("note", make_host(JETSON | changes))) == ["Clocks"]


def test_jetson_requires_video_group_and_capability_replaces_priority_limit(make_host):
    unprivileged_host = replace(
        make_host(JETSON | {"proc/self/status": "CapEff:\t0000000000800000"}), group_ids=(), priority_limit=0
    )
    assert "usermod -aG video" in collect_messages("fail", unprivileged_host)["Group video"]
    assert collect_messages("ok", unprivileged_host, checks=[system_checks.check_priority])


def test_slow_usb_adapter_fails_only_if_profile_uses_it(make_host, tmp_path):
    pc = make_host(FTDI)
    (tmp_path / "dev/serial/by-id").mkdir(parents=True)
    (tmp_path / "dev/serial/by-id/usb-FTDI").symlink_to("../../ttyUSB0")
    assert "16 ms" in collect_messages("note", pc)["USB serial ttyUSB0"]
    slow_result = link_checks.check_serial_port(pc, "/dev/serial/by-id/usb-FTDI")
    assert slow_result.status == "fail"
    assert "echo 1 | sudo tee /sys/class/tty/ttyUSB0/device/latency_timer" in slow_result.remedy
    assert "usb-FTDI" in link_checks.check_serial_port(pc, "/dev/ttyUSB1").remedy
    assert "dialout" in link_checks.check_serial_port(replace(pc, can_access=lambda _: False), "/dev/ttyUSB0").remedy
    corrected_host = make_host({"sys/class/tty/ttyUSB0/device/latency_timer": "1", "dev/ttyACM0": ""})
    assert {
        link_checks.check_serial_port(corrected_host, port).status for port in ("/dev/ttyUSB0", "/dev/ttyACM0")
    } == {"ok"}


def test_exception_in_check_does_not_skip_later_checks(make_host):
    def check_that_raises(context):
        raise KeyError

    assert [
        result.status
        for result in run_checks(CheckContext(make_host()), [check_that_raises, system_checks.check_board])
    ] == [
        "fail",
        "note",
    ]


@pytest.mark.parametrize(
    ("frame_numbers", "true_fps", "status", "expected_text"),
    [
        (range(300), 100, "ok", "100.0 frames a second, 0 lost"),
        ([n for n in range(300) if n != 7], 100, "note", "1 lost"),
        (range(0, 300, 2), 100, "fail", "50.0 frames a second, 100 lost"),
        (range(300), 90, "fail", "90.0 frames a second, 0 lost"),
    ],
)
def test_camera_frame_rate_is_compared_with_profile(frame_numbers, true_fps, status, expected_text):
    frames = (Frame(number, number / true_fps, None) for number in frame_numbers)
    result = measure_frame_rate(SimpleNamespace(incomplete_count=0, read=frames.__next__), 100, "64x64 grey")
    assert result.status == status
    assert expected_text in result.detail


def run_doctor(seedline, *arguments):
    process = seedline.start_process("doctor", *arguments, "--json", "doctor.json")
    _, errors = process.communicate(timeout=600)
    assert not errors
    report = json.loads((seedline.directory / "doctor.json").read_text())
    assert process.returncode == (0 if report["passed"] else 1)
    return {result["check"]: result for result in report["checks"]}


@pytest.fixture
def shadow_module(tmp_path, monkeypatch):
    """Shadow installed modules for the commands that start afterwards."""
    directory = tmp_path / "shadow"
    directory.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=":")
    return lambda module, code: (directory / f"{module}.py").write_text(code)


def test_doctor_command_checks_camera_and_model(seedline, write_config):
    checks = run_doctor(seedline, *write_config())
    assert checks["Camera"]["status"] == checks["Model"]["status"] == "ok"
    checks = run_doctor(seedline, *write_config(recipe={"accept": ["rye"]}, camera={"path": "absent.npy"}))
    assert checks["Camera"]["cure"] == "Check camera.path."
    assert "no class 'rye'" in checks["Model"]["detail"]
    assert "absent.yaml" in seedline.run_expecting_error("doctor", "absent.yaml")


def test_doctor_command_reports_import_errors_and_crashes(seedline, shadow_module, write_config):
    shadow_module("numpy", "__version__ = '2.2.6'")
    shadow_module("cv2", "import sys; print('_ARRAY_API not found', file=sys.stderr); raise ImportError('multiarray')")
    shadow_module("numba", "import os, signal; os.kill(os.getpid(), signal.SIGKILL)")
    shadow_module("onnxruntime", "raise ImportError('libcudnn.so.9: cannot open shared object file')")
    checks = run_doctor(seedline)
    assert "install 'numpy<2'" in checks["OpenCV"]["cure"]
    assert "crashes Python" in checks["Numba"]["detail"]
    assert "libcudnn" in checks["ONNX Runtime"]["detail"]


@pytest.mark.parametrize(("module", "title"), [("numpy", "NumPy"), ("cv2", "OpenCV")])
def test_broken_library_is_not_reported_as_camera_failure(seedline, shadow_module, write_config, module, title):
    shadow_module(module, "raise ImportError('broken')")
    checks = run_doctor(seedline, *write_config())
    assert checks[title]["status"] == "fail"
    assert not {"Camera", "Model"} & {name for name, result in checks.items() if result["status"] != "note"}
