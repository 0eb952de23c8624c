"""Compiled models in the cache on disk, from which a warm start predicts without building a network."""
