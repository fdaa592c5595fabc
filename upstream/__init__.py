"""The variants and their pinned sources."""
