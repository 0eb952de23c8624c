"""The cases that `veles-lite selftest` and the test suite share."""
