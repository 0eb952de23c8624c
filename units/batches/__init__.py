"""What passes between layers, and what all units that take a batch share."""
