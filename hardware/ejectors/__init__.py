"""Valve drivers, behind one `Ejector` interface."""
