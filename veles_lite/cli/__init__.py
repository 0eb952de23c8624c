"""The `veles-lite` command."""
