"""Checks of Python and its compiled libraries, including version conflicts between NumPy and OpenCV."""

import platform
import re
import sys
from collections.abc import Iterator
from importlib.metadata import distributions

from seedline.tools.doctor.context import CheckContext, CheckResult, HostSystem, ProbeResult

PIP_COMMAND = f"{sys.executable} -m pip"
_MIN_VERSIONS = {"numpy": (1, 25), "cv2": (4, 8), "numba": (0, 60), "onnxruntime": (1, 18)}
_TITLES = {"numpy": "NumPy", "cv2": "OpenCV", "numba": "Numba", "onnxruntime": "ONNX Runtime"}
_NUMPY_1_ABI_MESSAGES = ("_ARRAY_API not found", "compiled using NumPy 1.x", "numpy.core.multiarray failed to import")
_PIP_OPENCV_PACKAGES = "opencv-python opencv-python-headless opencv-contrib-python opencv-contrib-python-headless"


def check_python(_: CheckContext) -> Iterator[CheckResult]:
    """Report the versions of Seedline and Python."""
    release = next((distribution.version for distribution in distributions(name="seedline")), "A checkout")
    detail = f"{release} on Python {platform.python_version()}, {platform.machine()}, {sys.executable}"
    yield CheckResult("ok", "Seedline", detail)


def check_libraries(context: CheckContext) -> Iterator[CheckResult]:
    """Check that NumPy, OpenCV, Numba and ONNX Runtime can be imported and are recent enough."""
    host = context.host
    numpy_probe = probe_import(host, "numpy")
    for module, title in _TITLES.items():
        probe = probe_import(host, module)
        install_remedy = _format_install_remedy(host, module)
        if not probe.error and parse_version(probe.metadata["version"]) >= _MIN_VERSIONS[module]:
            yield CheckResult("ok", title, probe.metadata["version"])
        elif not probe.error:
            min_version = ".".join(map(str, _MIN_VERSIONS[module]))
            yield CheckResult(
                "fail", title, f"{probe.metadata['version']} is older than {min_version}.", install_remedy
            )
        elif numpy_probe.error and module != "numpy":
            yield CheckResult("note", title, "It cannot load until NumPy does.")
        elif _is_numpy_abi_mismatch(numpy_probe, probe):
            cause = f"It was built for NumPy 1.x, and cannot load under NumPy {numpy_probe.metadata['version']}."
            yield CheckResult("fail", title, cause, f"Run: {PIP_COMMAND} install 'numpy<2'")
        else:
            yield CheckResult("fail", title, f"It does not load: {probe.error}", install_remedy)


def check_gstreamer(context: CheckContext) -> Iterator[CheckResult]:
    """Check that OpenCV is built with GStreamer, if a camera in the profile or a Jetson needs it."""
    host = context.host
    opencv_probe = probe_import(context.host, "cv2")
    if opencv_probe.error:
        return
    if opencv_probe.metadata["gstreamer"]:
        yield CheckResult("ok", "GStreamer", "OpenCV is built with it.")
        return
    drivers = {camera.driver for camera in context.profile.cameras.values()} if context.profile else None
    if not (drivers & {"csi", "gstreamer"} if drivers else host.is_jetson):
        yield CheckResult(
            "note", "GStreamer", "OpenCV is built without it. Only the csi and gstreamer cameras need it."
        )
        return
    loaded_path = opencv_probe.metadata["file"]
    system_builds = [
        path for path in host.root.glob("usr/lib/python3*/dist-packages/cv2*") if str(path) not in loaded_path
    ]
    if system_builds:
        cause = (
            f"The OpenCV in {loaded_path} is built without GStreamer, "
            f"and shadows the system's build in {system_builds[0].parent}."
        )
        remedy = (
            f"Run: {PIP_COMMAND} uninstall {_PIP_OPENCV_PACKAGES}. "
            "The environment must be made with --system-site-packages."
        )
    else:
        cause = "OpenCV is built without GStreamer, so the csi and gstreamer cameras cannot open."
        remedy = "Use the system's OpenCV in place of pip's. See docs/jetson.md."
    yield CheckResult("fail", "GStreamer", cause, remedy)


def can_import_libraries(host: HostSystem) -> bool:
    """Return whether every compiled library can be imported."""
    return not any(probe_import(host, module).error for module in _TITLES)


def probe_import(host: HostSystem, module: str) -> ProbeResult:
    """Import `module` in a subprocess, and return its version and path as metadata."""
    code = f"import re, {module} as module\nmetadata = dict(version=module.__version__, file=module.__file__)"
    if module == "cv2":
        code += "\nmetadata['gstreamer'] = bool(re.search('GStreamer: +YES', module.getBuildInformation()))"
    return host.run_probe(code)


def parse_version(text: str) -> tuple[int, ...]:
    """Return the integers in a version string."""
    return tuple(map(int, re.findall(r"\d+", text)))


def _is_numpy_abi_mismatch(numpy_probe: ProbeResult, probe: ProbeResult) -> bool:
    is_numpy_2 = not numpy_probe.error and parse_version(numpy_probe.metadata["version"]) >= (2,)
    return is_numpy_2 and any(message in probe.stderr for message in _NUMPY_1_ABI_MESSAGES)


def _format_install_remedy(host: HostSystem, module: str) -> str:
    if host.is_jetson:  # a plain pip install would bring NumPy 2, or an OpenCV without GStreamer
        return "Run `sudo apt install nvidia-jetpack`, and then deploy/install-jetson.sh."
    return (
        f"Run: {PIP_COMMAND} install --upgrade --force-reinstall "
        f"{'opencv-python-headless' if module == 'cv2' else module}"
    )
