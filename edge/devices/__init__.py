"""Factories that open the cameras, ejectors and I/O links that a profile names."""
