"""Checking streaming exports."""
