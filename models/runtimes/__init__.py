"""Inference runtimes: ONNX Runtime on the CPU, and TensorRT on a GPU."""
