#!/usr/bin/env bash
# Installs this checkout of Seedline on JetPack 6.1 or later, keeping the system's OpenCV and TensorRT.
# Run it again to upgrade.
set -euo pipefail

usage="Usage: sudo $0 [--prefix DIRECTORY] [--genicam]"
root=${SEEDLINE_ROOT:-} # tests substitute a directory for /
checkout=$(dirname "$(dirname "$(readlink -f "$0")")")
system_python=$root/usr/bin/python3 # JetPack's bindings exist for no other
cuda=$root/usr/local/cuda
prefix=$root/opt/seedline
extra=

fail() {
    echo "$1" >&2
    exit "${2:-1}"
}

read_options() {
    while (($#)); do
        case $1 in
        --prefix)
            [[ ${2:-} ]] || fail "--prefix needs a directory. $usage" 2
            prefix=$(realpath -m -- "$2")
            shift
            ;;
        --genicam) extra=genicam ;;
        -h | --help) echo "$usage" && exit ;;
        *) fail "Unknown option $1. $usage" 2 ;;
        esac
        shift
    done
    python=$prefix/bin/python
}

check_system() {
    local release pattern='R([0-9]+).*REVISION: ([0-9]+)'
    release=$(head -n 1 "$root/etc/nv_tegra_release" 2>/dev/null) || true
    [[ $release =~ $pattern ]] || fail "This is not a Jetson. On another computer, run: pip install $checkout"
    ((BASH_REMATCH[1] * 100 + BASH_REMATCH[2] >= 3604)) ||
        fail "Jetson Linux ${BASH_REMATCH[1]}.${BASH_REMATCH[2]} has no TensorRT 10. Install JetPack 6.1 or later."
    [[ $(id -u) == 0 ]] || fail "Installing needs root. $usage"
    [[ -x $cuda/bin/nvcc ]] || fail "$cuda/bin/nvcc is missing. Run: sudo apt install nvidia-jetpack"
    # Only looked for: a NumPy 2 from pip may keep them from loading here, and the environment cures that.
    for module in cv2 tensorrt; do
        "$system_python" -I -c "import importlib.util as u, sys; sys.exit(not u.find_spec('$module'))" ||
            fail "The system's Python has no $module. Run: sudo apt install nvidia-jetpack"
    done
    [[ -f $prefix/pyvenv.cfg || -z $(ls -A "$prefix" 2>/dev/null) ]] ||
        fail "$prefix holds something else. Name a new directory with --prefix." 2
}

make_environment() {
    apt-get update
    apt-get install --yes build-essential python3-dev python3-venv v4l-utils
    "$system_python" -I -m venv --system-site-packages "$prefix"
    # The system's cv2 is built against the system's NumPy, and a build for 1.x cannot load under 2.
    # The limit goes into the environment's own pip.conf, so that it binds later installs too.
    if compgen -G "$root/usr/lib/python3/dist-packages/numpy-2.*" >/dev/null; then
        : >"$prefix/constraints.txt"
    else
        echo "numpy<2" >"$prefix/constraints.txt"
    fi
    printf '[install]\nconstraint = file://%s/constraints.txt\n' "${prefix// /%20}" >"$prefix/pip.conf"
    pip install --upgrade pip
    pip uninstall --yes opencv-python opencv-python-headless opencv-contrib-python opencv-contrib-python-headless
}

# -I ignores what is in the caller's home directory, which pip would otherwise count as installed.
pip() {
    "$python" -I -m pip "$@"
}

install_packages() {
    pip install --no-deps --force-reinstall "$checkout"
    # pyproject.toml's dependencies, as the line above recorded them, less pip's OpenCV.
    "$python" -I - "$extra" >"$prefix/requirements.txt" <<'PYTHON'
import re
import sys
from importlib.metadata import requires

for line in requires("seedline"):
    extra = re.search(r"""(;| and) *extra == ['"](.+?)['"]""", line)
    if not line.startswith("opencv") and (not extra or extra[2] == sys.argv[1]):
        print(line.replace(extra[0], "") if extra else line)
PYTHON
    local options=(--no-warn-conflicts --constraint "$prefix/constraints.txt")
    pip install "${options[@]}" --requirement "$prefix/requirements.txt"
    # pycuda is compiled here, and finds CUDA through nvcc. Older releases do not build against CUDA 13.
    PATH=$cuda/bin:$PATH CUDA_ROOT=$cuda pip install "${options[@]}" "pycuda>=2025.1.2"
    "$python" -I -c "import cv2, numba, onnxruntime, pycuda, tensorrt" ||
        fail "A library does not load. For the cause and the cure, run: $prefix/bin/seedline doctor"
}

set_up_system() {
    mkdir -p "$root/usr/local/bin" "$root/etc/udev/rules.d"
    ln -sf "$prefix/bin/seedline" "$root/usr/local/bin/seedline"
    # FTDI adapters otherwise hold each reply for up to 16 ms.
    echo 'ACTION=="add", SUBSYSTEM=="usb-serial", DRIVER=="ftdi_sio", ATTR{latency_timer}="1"' \
        >"$root/etc/udev/rules.d/60-seedline.rules"
    if [[ ${SUDO_USER:-root} != root ]]; then
        usermod --append --groups video,dialout "$SUDO_USER"
    fi
}

umask 022 # the user who sorts is not the one who installs
read_options "$@"
check_system
make_environment
install_packages
set_up_system
echo "Seedline is in $prefix. Reboot, and then run: seedline doctor"
