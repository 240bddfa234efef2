"""A network as mutable records, each of which writes ONNX nodes when a shape is asked for and at the build."""
