"""Simulated tray station devices, which share one `TrayWorld`."""
