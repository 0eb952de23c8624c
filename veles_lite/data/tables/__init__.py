"""From a table to features: its cells, a survey of each column, what to make of each, and its encoding."""
