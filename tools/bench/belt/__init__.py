"""The benchmark of a belt station."""
