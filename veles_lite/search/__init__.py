"""Tuning the parameters of a workflow function, with Optuna."""
