"""Checking attention bundles."""
