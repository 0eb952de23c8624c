"""Data sets, where they come from, and the unit that serves them in batches."""
