"""One ONNX graph from a camera frame to its verdict."""
