"""Exporting a model as one ONNX file, and verifying that file."""
