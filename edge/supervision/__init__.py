"""Alarms, the PackML state machine, and safe handling of the line outputs."""
