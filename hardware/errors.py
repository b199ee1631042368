"""The errors of devices and recordings. Each message gives the location, the cause and the remedy."""

from seedline.errors import SeedlineError


class DeviceError(SeedlineError):
    """A device cannot be reached, or has failed."""


class RecordingError(SeedlineError):
    """A recording that is played in place of a camera is missing or damaged."""


def wrap_plugin_error(driver_name: str, error: Exception) -> DeviceError:
    """Return a one-line `DeviceError` for any exception that the driver plugin `driver_name` raised."""
    message = " ".join(str(error).split()).rstrip(".")
    if isinstance(error, DeviceError):
        return DeviceError(f"{driver_name}: {message}.")
    cause = f"{type(error).__name__}: {message}" if message else type(error).__name__
    return DeviceError(f"{driver_name} failed: {cause}. Check the device and its keys in the profile.")
