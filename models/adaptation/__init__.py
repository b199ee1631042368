"""Adaptation of a model to one camera and one lot: the photometric correction, and the acceptance threshold."""
