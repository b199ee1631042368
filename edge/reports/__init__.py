"""The statistics of a lot report, and their JSON, CSV and text forms."""
