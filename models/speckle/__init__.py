"""Laser speckle analysis: computes an activity map per seed from a sequence of frames."""
