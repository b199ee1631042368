"""The networks that detect seeds in a dish, and their training."""
