"""Training on laser speckle activity maps."""
