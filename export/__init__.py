"""The export pipelines, from a checkpoint to validated files."""
