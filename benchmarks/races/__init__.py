"""Races of veles-lite against the fastest peer that does the same job. docs/performance.md has the method."""
