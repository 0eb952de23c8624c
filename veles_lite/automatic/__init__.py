"""From a user's data to a model, with no workflow to write."""
