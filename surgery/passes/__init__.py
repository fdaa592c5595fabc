"""Graph passes, by subject. Each docstring states the pass's invariant."""
