"""The PyTorch networks, training loops and checkpoints that several methods share."""
