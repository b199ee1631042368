"""Import of ONNX classifiers that were trained outside Seedline."""
