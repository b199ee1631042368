"""Tracking of seeds through images of the same dishes over several days."""
