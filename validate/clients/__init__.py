"""Compatibility checks for third-party runtimes."""
