"""Inference on an export: transcription and word timestamps."""
