"""Export records, model cards and releases."""
