"""Measurements of speed and accuracy. Run them from the root, as in: python -m benchmarks.races"""
