"""The checks of `seedline doctor`: libraries, the host system, devices and links."""
