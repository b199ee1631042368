"""Bounding-box annotations of dishes, in the formats and directory layouts that labelling tools write."""
