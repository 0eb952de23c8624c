"""Finding the operation that made a NaN or an infinity, by repeating a run on numpy."""
