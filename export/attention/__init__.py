"""Attention bundles, exact and fast."""
