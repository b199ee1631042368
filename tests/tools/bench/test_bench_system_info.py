"""System information and resource monitoring, on a fake /sys tree."""

from seedline.hardware.host.telemetry import read_power_w
from seedline.tools.bench.system_info import ResourceMonitor, read_system_info
from seedline.tools.doctor.context import HostSystem


def create_host(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return HostSystem(root)


def build_hwmon_files(index, *rails, name="ina3221"):
    prefix = f"sys/class/hwmon/hwmon{index}"
    files = {f"{prefix}/name": name, f"{prefix}/in7_label": "sum of shunt voltages", f"{prefix}/in7_input": 840}
    for channel, (label, voltage_mv, current_ma) in enumerate(rails, 1):
        files[f"{prefix}/in{channel}_label"] = label
        files[f"{prefix}/in{channel}_input"] = voltage_mv
        files[f"{prefix}/curr{channel}_input"] = current_ma
    return files


def measure_usage(host):
    with ResourceMonitor(host, 1) as monitor:
        pass
    return monitor.summarize_usage()


def test_power_counts_each_rail_once(tmp_path):
    files = build_hwmon_files(1, ("VDD_GPU_SOC", 20_000, 500), ("VDD_CPU_CV", 20_000, 200), ("VIN_SYS_5V0", 5000, 1000))
    files |= build_hwmon_files(2, ("NC", "", ""), ("VDDQ_VDD2_1V8AO", 5000, 200))
    files |= build_hwmon_files(3, ("12V", 12_000, 900), name="nct")
    create_host(tmp_path, files)
    assert read_power_w(tmp_path / "sys/class/hwmon") == 19


def test_jetson_reports_power_mode_temperature_and_power(tmp_path):
    zone = "sys/class/thermal/thermal_zone0"
    jetson = create_host(
        tmp_path,
        build_hwmon_files(1, ("VDD_IN", 5000, 1800), ("VDD_CPU_GPU_CV", 5000, 600), ("VDD_SOC", 5000, 400))
        | {f"{zone}/type": "gpu-thermal", f"{zone}/temp": 61_500, "proc/device-tree/model": "Orin Nano"}
        | {"etc/nv_tegra_release": "# R36 (release), REVISION: 4.3", "var/lib/nvpmodel/status": "pmode:0001"}
        | {"etc/nvpmodel.conf": "< POWER_MODEL ID=0 NAME=15W >\n< POWER_MODEL ID=1 NAME=25W >"},
    )
    usage = measure_usage(jetson)
    system = read_system_info(jetson)
    assert (usage.temperature_c.maximum, usage.power_w.mean, system.power_mode) == (61.5, 9, "25W")
    assert system.computer.startswith("Orin Nano, Jetson Linux 36.4.3")


def test_host_without_sensors_reports_only_memory(tmp_path):
    host = HostSystem(tmp_path)
    usage = measure_usage(host)
    assert (usage.temperature_c, usage.power_w, read_system_info(host).power_mode) == (None, None, None)
    assert usage.memory_mb.maximum > 10
