"""The TensorRT runtime: GPU discovery, and building, caching, verifying and executing engines."""
