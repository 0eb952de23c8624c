"""Trained networks: predicting and scoring."""
