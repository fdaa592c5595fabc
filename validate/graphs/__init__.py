"""Inspection, diffing and splice verification of ONNX graphs."""
