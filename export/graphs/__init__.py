"""Moonshine written as fused ONNX operators, for the fast bundles and the streaming SDK."""
