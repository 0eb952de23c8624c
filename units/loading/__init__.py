"""Serving a data set to a workflow, batch by batch."""
