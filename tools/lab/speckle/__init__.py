"""Offline analysis of speckle recordings, and summaries of speckle training."""
