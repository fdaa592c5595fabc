"""Inference on a streaming export."""
