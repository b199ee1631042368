"""Lot reports as HTML and terminal output, and the export of a lot's crops."""
