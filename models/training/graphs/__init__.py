"""Export, editing and quantization of ONNX graphs."""
