"""Model-generated labels, for a corpus that has none."""
