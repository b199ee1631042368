"""MicroPython firmware of the timed valve controller."""
