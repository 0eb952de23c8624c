"""The `veles-lite` command. It is the only part of the engine that may import units."""
