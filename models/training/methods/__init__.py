"""The training methods. `registry` lists those that share the signature of `train`."""
