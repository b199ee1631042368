"""Reads the computer's power draw and temperature from sysfs."""

import contextlib
from pathlib import Path

HWMON_DIRECTORY = Path("/sys/class/hwmon")
THERMAL_DIRECTORY = Path("/sys/class/thermal")
_TOTAL_RAIL = "VDD_IN"  # on the Orin Nano and NX, it includes the other rails
_EXCLUDED_RAILS = ("VDDQ_VDD2_1V8AO", "NC")  # on the AGX Orin, the first is included in VIN_SYS_5V0


def read_power_w(hwmon_directory: Path = HWMON_DIRECTORY) -> float | None:
    """Return the power draw that a Jetson's INA3221 monitors report, or None if there are none."""
    power_by_rail_w = {}
    for label_path in hwmon_directory.glob("*/in[123]_label"):  # higher channels are shunt voltages
        with contextlib.suppress(OSError, ValueError):  # a disabled channel cannot be read
            if label_path.with_name("name").read_text().strip() == "ina3221":
                channel = label_path.name[2]
                voltage_mv = int(label_path.with_name(f"in{channel}_input").read_text())
                current_ma = int(label_path.with_name(f"curr{channel}_input").read_text())
                power_by_rail_w[label_path.read_text().strip()] = voltage_mv * current_ma / 1e6
    independent_w = [power_w for rail, power_w in power_by_rail_w.items() if rail not in _EXCLUDED_RAILS]
    return power_by_rail_w.get(_TOTAL_RAIL, sum(independent_w) if independent_w else None)


def read_max_temperature_c(thermal_directory: Path = THERMAL_DIRECTORY) -> float | None:
    """Return the temperature of the hottest thermal zone, or None if none can be read."""
    temperatures_c = []
    for zone in thermal_directory.glob("thermal_zone*"):
        with contextlib.suppress(OSError, ValueError, TypeError):  # a zone that is powered down cannot be read
            if not (zone / "type").read_text().lower().startswith("cv"):  # reading a `cv` zone can hang an Orin
                temperatures_c.append(int((zone / "temp").read_text()) / 1000)
    return max(temperatures_c, default=None)
