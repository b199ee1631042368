"""The sensors of a tray station, their devices, and their recorders of training data."""
