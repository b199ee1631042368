"""Devices behind small interfaces: the clock, cameras, ejectors, I/O links and their simulators."""
