"""The races, a file for each kind. Every module here is imported, which enters its races."""
