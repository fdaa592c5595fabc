"""Token and word timestamps from cross-attention weights."""
