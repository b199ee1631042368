"""Seed detection in images of dishes, and the statistics of germination tests."""
