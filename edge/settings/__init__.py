"""Validated settings, loaded from the machine profile and the recipe."""
