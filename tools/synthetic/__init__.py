"""Generators of the simulated data that `seedline draw` writes."""
