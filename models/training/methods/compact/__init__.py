"""The default training method for seed images."""
