"""Export to ONNX, from the recorded op list."""
