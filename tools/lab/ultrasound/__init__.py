"""Ultrasound trace analysis and fusion results for the command line."""
