"""Reads, walks, checks and writes ONNX models, for the importer and the tools alike."""
