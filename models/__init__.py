"""From measurement to verdict: segmentation, features, the model file, inference runtimes and training."""
