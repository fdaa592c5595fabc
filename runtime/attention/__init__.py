"""Inference on an attention bundle."""
