"""Fixed-shape streaming exports."""
