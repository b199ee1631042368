"""Training, export and quantization. This is the only package that imports torch, onnx or scikit-learn."""
